"""The partitioning rules, which the GPU's path shares, on 8 simulated devices."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cuquant
from cuquant import Scheme, dequantize, fake_quantize, quantize
from cuquant._formats.schemes import SCHEMES
from cuquant.testing import assert_close

from ..support import targets
from ..support.checks import assert_same_bits, normal
from .test_jax import assert_same_trees

ROWS, COLUMNS, BOTH = P(("a", "b")), P(None, ("a", "b")), P("a", "b")
MODES = {"auto": (AxisType.Auto,) * 2, "explicit": (AxisType.Explicit,) * 2}
MODES["mixed"] = AxisType.Explicit, AxisType.Auto


def mesh_of(mode):
    return jax.make_mesh((4, 2), ("a", "b"), MODES[mode], devices=jax.devices("cpu"))


@pytest.fixture(params=["auto", "explicit"])
def mesh(request):
    return mesh_of(request.param)


def run(function, mesh, *placed):
    """The result, and the kinds of traffic between devices that it took."""
    arguments = [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in placed]
    compiled = jax.jit(function).lower(*arguments).compile()
    traffic = re.findall(r"all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())
    return compiled(*arguments), set(traffic)


def there_and_back(x, *arguments, **options):
    q = quantize(x, *arguments, **options)
    return q, dequantize(q)


@pytest.mark.sampled("explicit")
@pytest.mark.parametrize("spec", [P(("b", "a")), COLUMNS, BOTH], ids=str)
@pytest.mark.parametrize(
    "scheme",
    [*SCHEMES.values(), Scheme(block=(None, 1)), Scheme("uint4", (1, None)), Scheme("uint4", None)],
    ids=str,
)
def test_each_device_casts_its_own_shard(mesh, scheme, spec):
    x, function = normal((1024, 1024)), partial(there_and_back, scheme=scheme)
    got, traffic = run(function, mesh, (x, spec))
    assert_same_trees(function(x), got)
    whole = [side is None or scheme.scale == "nvfp4" for side in scheme.block or (None, None)]
    spans = any(cut and spanned for cut, spanned in zip(spec, whole, strict=False))
    assert traffic == ({"all-reduce"} if spans else set())
    assert got[1].sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)


@pytest.mark.sampled("explicit", "mixed")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("spec", [ROWS, COLUMNS, BOTH], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        partial(there_and_back, scheme="fp8_block"),
        partial(there_and_back, scheme=Scheme(block=(1, 16), scale="pow2"), layout="packed", axis=0),
        partial(there_and_back, scheme="mxfp4", layout="swizzled", stochastic_seed=3),
        lambda x: cuquant.per_custom_dims_cast_to_fp8(x, [0]),
    ],
)
def test_a_cut_through_a_block_is_still_right(mode, function, spec):
    x = normal((256, 320))
    assert_same_trees(function(x), run(function, mesh_of(mode), (x, spec))[0])


@pytest.mark.parametrize("scheme", ["mxfp8", Scheme(block=(None, 1))], ids=str)
def test_cut_columns_draw_the_noise_of_whole_ones(mesh, scheme):
    x, function = (
        normal((4, 64 if scheme == "mxfp8" else 22)),
        partial(quantize, scheme=scheme, stochastic_seed=3),
    )
    got, traffic = run(function, mesh, (x, P(None, "b")))
    assert_same_trees(function(x), got)
    assert not traffic


def test_rows_need_no_traffic_for_noise_swizzling_or_a_rotation(mesh):
    x = normal((1024, 64))
    function = partial(there_and_back, scheme="mxfp8", layout="swizzled", stochastic_seed=3)
    got, traffic = run(function, mesh, (x, ROWS))
    assert_same_trees(function(x), got)
    function = partial(fake_quantize, scheme="mxfp8", rotation=cuquant.Rotation(16, 1))
    got, more = run(function, mesh, (x, BOTH))
    assert_same_bits(function(jnp.asarray(x)), got)
    assert not traffic | more


@pytest.mark.parametrize("scheme", ["fp8", "fp8_tensor"])
def test_the_kernels_run_on_each_shard(scheme):
    x, function = normal((64, 256)), partial(there_and_back, scheme=scheme)
    with targets.get("jaxcpu90").active():
        got, traffic = run(function, mesh_of("explicit"), (x, BOTH))
        assert_same_trees(function(x), got)
    assert traffic == ({"all-reduce"} if scheme == "fp8_tensor" else set())


def test_their_cpu_build_refuses_automatic_axes_where_jax_would_crash():
    with targets.get("jaxcpu90").active(), pytest.raises(NotImplementedError, match="automatic axes"):
        run(quantize, mesh_of("auto"), (normal((64, 256)), ROWS))


def test_a_nan_reaches_the_scale_of_every_shard(mesh):
    x = normal((64, 64))
    x[50, 3] = np.nan
    assert np.isnan(run(partial(fake_quantize, scheme="fp8_tensor"), mesh, (x, ROWS))[0]).all()


@pytest.mark.parametrize("scheme", ["fp8", "fp8_tensor"])
def test_experts_are_sharded_with_their_counts(mesh, scheme):
    x, counts = normal((8, 4, 256)), np.arange(8, dtype=np.int32) % 5

    def function(x, counts):
        return dequantize(quantize(x, scheme, masked_m=counts))

    got, traffic = run(function, mesh, (x, ROWS), (counts, ROWS))
    assert_same_bits(function(x, counts), got)
    assert traffic <= {"all-reduce"}


@pytest.mark.parametrize("spec", [ROWS, BOTH], ids=str)
def test_transforms_and_their_gradients(mesh, spec):
    x = normal((16, 160), np.float32)
    slope = jax.grad(lambda x: (fake_quantize(cuquant.hadamard_transform_20n(x, 0.1)) * x).sum())
    got, traffic = run(slope, mesh, (x, spec))
    assert_close(slope(jnp.asarray(x)), got, 1e-5, verbose=False)
    assert spec == BOTH or not traffic


@pytest.mark.parametrize("scheme", ["fp8_tensor", "nvfp4"])
def test_vmap_over_a_sharded_axis(mesh, scheme):
    x, function = normal((8, 4, 64)), jax.vmap(partial(fake_quantize, scheme=scheme))
    got, traffic = run(function, mesh, (x, ROWS))
    assert_same_bits(np.stack([fake_quantize(entry, scheme) for entry in x]), got)
    assert not traffic


@pytest.mark.parametrize("axes", [("a", "b"), ("a",)])
def test_shard_map(mesh, axes):
    x, scale = normal((64, 256), np.float32), np.array(0.01, np.float32)

    def local(x, scale):
        y = fake_quantize(cuquant.hadamard_transform(x, 1 / 16), "fp8_tensor", tensor_scale=scale)
        return y, jax.grad(lambda x: cuquant.hadamard_transform(fake_quantize(x)).sum())(x), quantize(x).codes

    function = jax.shard_map(
        local, mesh=mesh, in_specs=(P(axes), P()), out_specs=P(axes), axis_names=set(axes)
    )
    got, traffic = run(function, mesh, (x, P(axes)), (scale, P()))
    assert_same_trees(local(jnp.asarray(x), jnp.asarray(scale)), got)
    assert not traffic


def test_eager_calls_keep_the_sharding(mesh):
    x = jax.device_put(normal((64, 256)), NamedSharding(mesh, ROWS))
    assert quantize(x).scales.sharding.is_equivalent_to(x.sharding, 2)
    with jax.set_mesh(mesh):
        assert cuquant.hadamard_transform(x).sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"masked_m": np.full(8, 3)},
        {"scheme": "nvfp4", "tensor_scale": np.array(0.5, np.float32)},
        {"stochastic_seed": 1},
    ],
    ids=["mask", "scale", "seed"],
)
def test_gspmd_takes_operands_that_have_no_sharding_yet(options):
    def cast(x):
        return quantize(x, **{k: jnp.asarray(v) if hasattr(v, "shape") else v for k, v in options.items()})

    x, shardy = normal((8, 8, 128)), jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        q, _ = run(cast, mesh_of("auto"), (x, ROWS))
    finally:
        jax.config.update("jax_use_shardy_partitioner", shardy)
    assert_same_bits(dequantize(quantize(x, **options)), dequantize(q))
