"""Has each device work on its own shard, wherever an operation's `Partitioning` allows that."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from operator import attrgetter
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from ..._ops import Computation, Operation, Partitioning
from ..._ops.base import Shard
from ..._spec import Array, Arrays, Shape, Spec, Specs
from ..base import Function

Run: TypeAlias = Callable[[Computation, Arrays], Sequence[Array]]  # on one device
MeshAxes: TypeAlias = list[tuple[str, ...]]  # the mesh axes along each dimension

_NO_MESH = jax.sharding.AbstractMesh((), ())


@contextmanager
def numpy_rules() -> Iterator[None]:
    """For our array code, whatever the caller has set for its own."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def specs_of(names: Sequence[str], arrays: Sequence[Any]) -> dict[str, Spec]:
    return {name: Spec.dense(a.shape, a.dtype) for name, a in zip(names, arrays, strict=True)}


def of_results(operation: Operation, names: Sequence[str], inputs: Sequence[Any]) -> list[NamedSharding]:
    """The shardings in the results' types, which name a mesh's explicit axes alone."""
    work = _Work(operation, specs_of(names, inputs))
    return work.shardings(work.kept_axes([a.sharding for a in inputs]), _mesh_of(inputs))[len(inputs) :]


def _mesh_of(inputs: Sequence[Any]) -> Any:
    """An input that was never placed has an empty one."""
    return next((a for a in inputs if not a.sharding.mesh.empty), inputs[0]).sharding.mesh


class _Work:
    """An operation on inputs of these shapes."""

    def __init__(self, operation: Operation, inputs: Specs) -> None:
        self.operation, self.inputs = operation, inputs
        self.partitioning: Partitioning = operation.partitioning(inputs)
        self.operands = [*inputs.items(), *operation.results(inputs).items()]
        # For each dimension: the first input that has it, the axis there, and its length.
        places = {
            dimension: (index, axis, spec.shape[axis])
            for index, (name, spec) in reversed([*enumerate(inputs.items())])
            for axis, dimension in enumerate(self.partitioning.axes[name])
        }
        self.dimensions = [places[dimension] for dimension in range(len(self.partitioning.multiples))]

    def kept_axes(self, shardings: Sequence[NamedSharding]) -> MeshAxes:
        """For each dimension, those of the inputs' mesh axes that the operation can keep."""
        mesh_axes: MeshAxes = []
        placed, axes = dict(zip(self.inputs, shardings, strict=True)), self.partitioning.axes
        for d, ((index, axis, size), multiple) in enumerate(
            zip(self.dimensions, self.partitioning.multiples, strict=True)
        ):
            names, mesh = _axes_along(shardings[index], axis), shardings[index].mesh
            for other in self.partitioning.also_sharded_by:
                if not names and d in axes[other]:
                    names, mesh = _axes_along(placed[other], axes[other].index(d)), placed[other].mesh
            names = tuple(name for name in names if not any(name in taken for taken in mesh_axes))
            while names and not (
                multiple and size and size % (multiple * prod(mesh.shape[n] for n in names)) == 0
            ):
                names = names[:-1]
            mesh_axes.append(names)
        return mesh_axes

    def shardings(self, mesh_axes: MeshAxes, mesh: Any) -> list[NamedSharding]:
        """Of the inputs, and then of the results."""
        axes = (self.partitioning.axes[name] for name, _ in self.operands)
        return [
            NamedSharding(mesh, PartitionSpec(*(None if d is None else mesh_axes[d] or None for d in a)))
            for a in axes
        ]

    def on_shard(self, run: Run, mesh_axes: MeshAxes | None, *arrays: Array) -> list[Array]:
        inputs = dict(zip(self.inputs, arrays, strict=True))
        if not mesh_axes:
            return list(run(self.operation, inputs))
        places = [jax.lax.axis_index(names) if names else None for names in mesh_axes]
        shard = Shard(jax.numpy, run, places, lambda part, d: jax.lax.psum(part, mesh_axes[d]))
        if localized := self.partitioning.localized:
            with numpy_rules():
                inputs |= localized(shard, inputs)
        if sharing := tuple(name for d in self.partitioning.spanned for name in mesh_axes[d]):
            first, second = self.partitioning.passes
            shared = (jax.lax.pmax(result, sharing) for result in run(first, inputs))
            return list(run(second, inputs | dict(zip(first.results(self.inputs), shared, strict=True))))
        if on_shard := self.partitioning.on_shard:
            with numpy_rules():
                return list(on_shard(shard, inputs))
        return list(run(self.operation, inputs))

    def rule(self) -> SdyShardingRule:
        """Which axes go together: each is the factor that counts its multiples, times one of its own."""
        counts = [
            size // multiple if multiple and size and size % multiple == 0 else 1
            for (*_, size), multiple in zip(self.dimensions, self.partitioning.multiples, strict=True)
        ]
        mappings = []
        sizes: dict[str, Any] = {}
        for index, (name, spec) in enumerate(self.operands):
            factors: list[Any] = []
            for axis, (size, d) in enumerate(zip(spec.shape, self.partitioning.axes[name], strict=True)):
                shared, own = f"a{d}", f"b{index}_{axis}"
                if d is None or counts[d] == 1 or size % counts[d] or not size:
                    factors.append(own)
                elif size == counts[d]:
                    factors.append(shared)
                else:
                    factors.append(CompoundFactor(shared, own))
                    sizes |= {shared: counts[d], own: size // counts[d]}
            mappings.append(ArrayMapping(*factors))
        plain = {factor for mapping in mappings for factor in mapping}
        sizes = {factor: size for factor, size in sizes.items() if factor not in plain}
        summed = sorted(self.partitioning.summed, key=self.dimensions.__getitem__)  # as they first appear
        return SdyShardingRule(
            tuple(mappings[: len(self.inputs)]),
            tuple(mappings[len(self.inputs) :]),
            reduction_factors=tuple(f"a{d}" for d in summed if counts[d] > 1),
            **sizes,
        )


def _axes_along(sharding: NamedSharding, axis: int) -> tuple[str, ...]:
    entry = sharding.spec[axis] if axis < len(sharding.spec) else None
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def lower(context: Any, values: Sequence[Any], operation: Operation, names: Sequence[str], run: Run) -> Any:
    work, mesh = _Work(operation, specs_of(names, context.avals_in)), _mesh_of(context.avals_in)

    def function(*inputs: Array) -> Sequence[Array]:
        if mesh.are_all_axes_manual:
            return work.on_shard(run, None, *inputs)
        if not mesh.explicit_axes and not mesh.manual_axes:
            return _partitioned(work, run)(*inputs)
        # custom_partitioning cannot work beside other kinds of axes, so any automatic ones are gathered.
        mesh_axes = work.kept_axes([a.sharding for a in context.avals_in])
        layouts = [sharding.spec for sharding in work.shardings(mesh_axes, mesh)]
        with jax.sharding.use_abstract_mesh(mesh):
            shards = jax.shard_map(
                partial(work.on_shard, run, mesh_axes),
                in_specs=tuple(layouts[: len(inputs)]),
                out_specs=layouts[len(inputs) :],
                axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
                check_vma=False,
            )
            results: Sequence[Array] = shards(*map(jax.sharding.reshard, inputs, layouts))
        return results

    # The types are settled. Checking how the values inside vary over a mesh would only refuse them.
    plain = [
        a.update(manual_axis_type=a.manual_axis_type.update(varying=frozenset())) for a in context.avals_in
    ]
    return mlir.lower_fun(function, multiple_results=True)(context.replace(avals_in=plain), *values)


def _partitioned(work: _Work, run: Run) -> Function:
    """For the axes that XLA shards by itself."""

    def partition(mesh: Any, inputs: Any, _: Any) -> tuple[Any, ...]:
        # GSPMD asks before every input has a sharding.
        whole = NamedSharding(mesh, PartitionSpec())
        placed = [_named(a.sharding or whole, a.ndim, mesh) for a in inputs]
        mesh, mesh_axes = placed[0].mesh, work.kept_axes(placed)
        shardings = work.shardings(mesh_axes, mesh)

        def on_shard(*arrays: Array) -> list[Array]:
            # XLA asks for this while it compiles, under whatever mesh the caller has set. An explicit one
            # would leave sharding constraints in a program that is partitioned already.
            with jax.sharding.use_abstract_mesh(_NO_MESH):
                return work.on_shard(run, mesh_axes, *arrays)

        return mesh, on_shard, shardings[len(inputs) :], tuple(shardings[: len(inputs)])

    whole = jax.jit(
        lambda *inputs: work.on_shard(run, None, *inputs)
    )  # jit hides constants, which are refused
    function: Any = custom_partitioning(whole)
    function.def_partition(
        partition,
        decode_shardings=False,
        infer_sharding_from_operands=lambda *question: partition(*question)[2],
        sharding_rule=work.rule(),
    )
    return function  # type: ignore[no-any-return]


def _named(sharding: Sharding, rank: int, mesh: Mesh) -> NamedSharding:
    """XLA may shard along part of a mesh axis, which JAX cannot name. On a mesh of primes it can."""
    devices = np.array(sorted(sharding.device_set, key=attrgetter("id"))) if mesh.empty else mesh.devices
    devices = devices.reshape([prime for size in devices.shape for prime in _primes(size)])
    windows = sharding.devices_indices_map((devices.size,) * rank)
    # A step along a mesh axis moves the window along one axis of the array at most. Long steps come first.
    steps = {f"p{i}": windows[devices.take([1], i).flat[0]] for i in range(devices.ndim)}
    names = [
        sorted(((w[a].start, name) for name, w in steps.items() if w[a].start), reverse=True)
        for a in range(rank)
    ]
    layout = PartitionSpec(*(tuple(name for _, name in along) or None for along in names))
    return NamedSharding(Mesh(devices, tuple(steps)), layout)


def _primes(number: int) -> list[int]:
    least = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [least, *_primes(number // least)] if least else []


def placed_as(array: Array, like: Any) -> Array:
    """With the sharding of the type `like`, as a derivative must be."""
    same = jax.typeof(array).sharding.spec == like.sharding.spec
    return array if same else jax.sharding.reshard(array, like.sharding)


def replicated(array: Array) -> Array:
    """Over the explicit mesh axes."""
    placed = jax.typeof(array).sharding
    return jax.sharding.reshard(array, placed.update(spec=PartitionSpec())) if any(placed.spec) else array


def sharded_axes(array: Array) -> Shape:
    """Those along explicit mesh axes."""
    return tuple(axis for axis, names in enumerate(jax.typeof(array).sharding.spec) if names)


def placed_beside(operand: Any, array: Array) -> Any:
    """Explicit mesh axes let two arrays combine only if they are sharded alike, or one is whole."""
    if not isinstance(operand, jax.Array):
        return operand
    return placed_as(operand, jax.typeof(array)) if operand.shape == array.shape else replicated(operand)


def mapped(function: Callable[[Arrays], Sequence[Array]], inputs: Arrays) -> list[Array]:
    """A loop over the first axis, which JAX refuses while that is sharded along an explicit mesh axis."""

    def first_along(axes: Any, array: Array) -> Array:
        first, *rest = jax.typeof(array).sharding.spec
        return (
            array
            if first == axes
            else jax.sharding.reshard(array, placed.update(spec=PartitionSpec(axes, *rest)))
        )

    placed = jax.typeof(next(iter(inputs.values()))).sharding
    results = jax.lax.map(function, {name: first_along(None, array) for name, array in inputs.items()})
    return [first_along(placed.spec[0], result) for result in results]
