"""What a plan may ask of a launch, through an operation that only this file knows."""

from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from cuquant import _backends, to_numpy
from cuquant._launch import Part, Plan, reads, updates, writes
from cuquant._launch.source import KERNELS, source
from cuquant._launch.views import copy
from cuquant._ops import Operation, Partitioning
from cuquant._ops.base import Stack
from cuquant._spec import Spec
from cuquant.testing import KernelFault

from ..support import targets

CLUSTER, WIDTH = 4, 64
X, BASE = np.arange(2 * 16 * WIDTH, dtype=np.float32).reshape(2, 16, WIDTH) % 1001
EXPECTED = BASE + 0.5 * np.roll(X.reshape(-1, CLUSTER, WIDTH), -1, 1).reshape(X.shape)


@dataclass(frozen=True)
class Exchange(Operation):
    factor: float

    def results(self, inputs):
        return {"out": Spec.dense(inputs["x"].shape, inputs["x"].dtype)}

    def reference(self, xp, inputs):
        rolled = xp.roll(inputs["x"].reshape(-1, CLUSTER, WIDTH), -1, 1)
        return (inputs["base"] + self.factor * rolled.reshape(inputs["x"].shape),)

    def plan(self, plan, operands):
        x, out = operands["x"], operands["out"]
        copy(plan, operands["base"], out)
        plan.launch(
            str(Path(__file__).with_name("exchange")),
            {"CLUSTER": CLUSTER},
            {"x": reads(x.slot), "factor": self.factor, "y": updates(out.slot)},
            ctas=x.spec.size // WIDTH,
            threads=WIDTH,
            shared_bytes=4 * WIDTH,
            cluster=CLUSTER,
            arch_specific=True,
        )

    def partitioning(self, inputs):
        axes = (*range(len(inputs["x"].shape) - 1), None)
        return Partitioning((*[1] * len(axes[2:]), CLUSTER), dict.fromkeys(["x", "base", "out"], axes))

    def stack(self, inputs):
        return Stack(self, {name: spec.shape for name, spec in inputs.items()})


def exchange(x, base):
    return _backends.run(Exchange(0.5), {"x": x, "base": base})[0]


@pytest.mark.with_jax
def test_a_launch_takes_clusters_and_sm_90a_and_updates_in_place(kernels):
    if kernels.name.endswith("75") or ("gpu" in kernels.name and _backends.cuda_backend(0).gpu.arch != 90):
        pytest.skip("clusters and sm_90a need Hopper")
    base = kernels.put(BASE)
    np.testing.assert_array_equal(to_numpy(exchange(kernels.put(X), base)), EXPECTED)
    np.testing.assert_array_equal(to_numpy(base), BASE)


def test_jax_maps_and_shards_every_operand():
    with targets.get("jaxcpu90").active() as target:
        np.testing.assert_array_equal(
            jax.vmap(exchange, (None, 0))(target.put(X), target.put(BASE[None]))[0], EXPECTED
        )
    rows = NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:4], "rows"), PartitionSpec("rows"))
    y = jax.jit(exchange)(jax.device_put(X, rows), jax.device_put(BASE, rows))
    np.testing.assert_array_equal(y, EXPECTED)
    assert y.sharding.is_equivalent_to(rows, 2)


def test_the_two_jax_places_on_the_cpu_share_no_program():
    function, backend = jax.jit(exchange), targets.get("jaxcpu90").emulator
    for name in "jax", "jaxcpu90", "jax", "jaxcpu90":
        with (
            targets.get(name).active() as target,
            mock.patch.object(backend, "launch_on", wraps=backend.launch_on) as launch_on,
        ):
            np.testing.assert_array_equal(function(target.put(X), target.put(BASE)), EXPECTED)
        assert launch_on.called == (name == "jaxcpu90")


@pytest.mark.parametrize("barrier", ["before reading", "before ending"])
def test_the_cpu_build_misses_no_cluster_barrier(barrier):
    faulty = targets.emulated(
        targets.HOPPER, edit=lambda code: code.replace(f"sync_cluster();  // {barrier}", "")
    )
    with faulty.active(), pytest.raises(KernelFault, match="shared memory"):
        exchange(faulty.put(X), faulty.put(BASE))


def test_a_kernel_takes_only_the_buffers_that_its_arguments_name():
    plan = Plan(targets.HOPPER, 4)
    part = Part({"SIZE": 3, "Element": np.dtype(np.float32)}, {"data": reads(2), "strides": (1, -2)})
    plan.launch("common/copy", {}, {"to": writes(0), "row_mask": None, "x": part}, ctas=1, threads=32)
    (launch,) = plan.launches
    assert (launch.reads, launch.writes) == ((2,), (0,))
    assert np.frombuffer(launch.scalars, np.int64).tolist() == [1, -2]
    assert source(launch.kernel, [KERNELS]).endswith(
        """struct Config {
  static constexpr auto THREADS = 32;
  static constexpr auto MIN_CTAS = 0;
  using RowMask = void;
  struct X {
    static constexpr auto SIZE = 3;
    using Element = float32;
  };
};
ENTRY(copy, 2, const void* x_data, void* to) {
  Copy<Config> kernel = {};
  bind(kernel.to, to);
  bind(kernel.x.data, x_data);
  kernel.x.strides = {scalars.words[0], scalars.words[1]};
  kernel.run();
}
"""
    )


@dataclass(frozen=True)
class Swap(Operation):
    """Moves each "x" into its "cache", and gives what that held as a new result."""

    count: int

    def results(self, inputs):
        old = {f"old{i}": Spec.dense(X.shape, X.dtype) for i in range(self.count)}
        return old | {f"cache{i}": inputs[f"cache{i}"] for i in range(self.count)}

    def reference(self, xp, inputs):
        return *(inputs[f"cache{i}"].copy() for i in range(self.count)), *[inputs["x"]] * self.count

    def plan(self, plan, operands):
        for i in range(self.count):
            copy(plan, operands[f"cache{i}"], operands[f"old{i}"])
            copy(plan, operands["x"], operands[f"cache{i}"])

    def partitioning(self, inputs):
        return Partitioning((), dict.fromkeys([*inputs, *self.results(inputs)], (None,) * X.ndim))


@pytest.mark.parametrize("place", ["numpy", "cpu90", "gpu", *targets.JAX])
def test_an_operation_may_both_update_inputs_and_make_results(place):
    with targets.get(place).active() as target:
        caches = [target.put(BASE + i) for i in range(2)]
        inputs = {"cache0": caches[0], "x": target.put(X), "cache1": caches[1]}
        results = _backends.run(Swap(2), inputs)
        for expected, found in zip([BASE, BASE + 1, X, X], results, strict=True):
            np.testing.assert_array_equal(to_numpy(found), expected)
        assert "jax" in place or (results[2] is caches[0] and results[3] is caches[1])
