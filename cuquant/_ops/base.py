"""What a back end may ask of an operation. Operands go by the names that messages give them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._launch import Buffer, Gpu, Plan
from .._spec import Array, Arrays, Shape, Spec, Specs

Axes: TypeAlias = tuple[int | None, ...]
Buffers: TypeAlias = Mapping[str, Buffer]
Orders: TypeAlias = Mapping[str, Shape | None]


class Shard(NamedTuple):
    """What one device knows of the others."""

    xp: Any
    run: Callable[["Computation", Arrays], Sequence[Array]]
    places: Sequence[Any]  # for each dimension, its number among the shards, or None if that is not cut
    add: Callable[[Array, int], Array]  # over the shards along a dimension


class Partitioning(NamedTuple):
    """How the work divides among devices, along dimensions that are numbered as an einsum's are lettered.

    A dimension has the length and the cuts of the first input that has it.
    """

    multiples: Axes  # a shard's length is a multiple of its dimension's. None: it is never cut
    axes: Mapping[str, Axes]  # for each axis of each input and output, its dimension, if it has one
    # Shards along these dimensions share scales. They take the maximum of the first pass's results over one
    # another, and give those to the second pass with the inputs.
    spanned: Shape = ()
    passes: tuple["Computation", ...] = ()
    also_cut_by: tuple[str, ...] = ()  # inputs whose cuts count where the first has none
    summed: Shape = ()  # dimensions along which the shards' results are added
    on_shard: Callable[[Shard, Arrays], Sequence[Array]] | None = None  # if that is not just the operation
    localized: Callable[[Shard, Arrays], Arrays] | None = None  # the inputs that depend on a shard's place


class Stack(NamedTuple):
    """Many calls as one: each input is reshaped or broadcast to its shape, and they are stacked."""

    operation: "Operation"
    shapes: Mapping[str, Shape]
    broadcast: Sequence[Sequence[str]] = ()  # groups of inputs that may be a stack of one, for every call


class Computation(Hashable, Protocol):
    """What it takes to run on one device."""

    def results(self, inputs: Specs) -> dict[str, Spec]:
        """Check the inputs and describe the outputs. Those named as the last inputs update them in place."""

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        """Compute the outputs with array code."""

    def plan(self, plan: Plan, operands: Buffers) -> None:
        """Add the launches that compute the outputs."""


class Operation(Computation, Protocol):
    """With what JAX's transformations ask.

    One that can write over its inputs also has `in_place`: for each such output's name, the input's.
    """

    @property
    def orders(self) -> Orders:
        """The operands that are as fast in any order of their axes in memory, and theirs, slowest first.

        JAX's arrays have no strides to say so. None is C order.
        """

    @property
    def transpose(self) -> "Operation | None":
        """The transposed map, if this one is linear."""

    def partitioning(self, inputs: Specs) -> Partitioning: ...

    def stack(self, inputs: Specs) -> Stack | None:
        """None if the calls cannot share a launch."""


def check_rank(spec: Spec | Array, name: str) -> None:
    if not spec.shape:
        raise ValueError(f"{name} must have at least one axis, got shape ()")


def by_rows(x: Spec, multiple: int | None) -> Partitioning:
    """For "x" and an "out" of its shape, whose rows do not depend on one another."""
    axes = tuple(range(len(x.shape)))
    return Partitioning((*(1 for _ in axes), multiple)[1:], {"x": axes, "out": axes})


def planned(computation: Computation, gpu: Gpu, operands: Specs) -> Plan:
    plan = Plan(gpu, len(operands))
    computation.plan(plan, {name: Buffer(slot, operands[name]) for slot, name in enumerate(operands)})
    return plan
