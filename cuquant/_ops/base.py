"""What a back end may ask of an operation. Operands go by the names that messages give them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from math import lcm
from typing import Any, NamedTuple, TypeAlias

from .._launch import Buffer, Gpu, Plan
from .._spec import Array, Arrays, Shape, Spec, Specs

Axes: TypeAlias = tuple[int | None, ...]
Buffers: TypeAlias = Mapping[str, Buffer]
Orders: TypeAlias = Mapping[str, Shape | None]


class Computation(ABC):
    """What it takes to run on one device. A subclass is a frozen dataclass, by which plans are cached."""

    def __init_subclass__(cls) -> None:
        cls.__hash__ = Computation.__hash__  # type: ignore[method-assign]  # or `dataclass` would replace it

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Every call looks its plan up, and would hash all the nested fields again."""
        instance: Any = self
        return hash(tuple(getattr(self, field.name) for field in fields(instance)))

    @abstractmethod
    def results(self, inputs: Specs) -> dict[str, Spec]:
        """Check the inputs and describe the results. A result with an input's name updates it in place."""

    @abstractmethod
    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        """Compute the results with array code."""

    @abstractmethod
    def plan(self, plan: Plan, operands: Buffers) -> None:
        """Add the launches that compute the results."""

    @property
    def in_place(self) -> Mapping[str, str]:
        """For each result that the caller may lay over an input, the name of that input."""
        return {}

    @property
    def constants(self) -> Collection[str]:
        """The inputs that its kernels may read before the previous kernel has ended."""
        return ()


class Shard(NamedTuple):
    """What one device knows of the others."""

    xp: Any
    run: Callable[[Computation, Arrays], Sequence[Array]]
    places: Sequence[Any]  # for each dimension, its number among the shards, or None if that is not sharded
    add: Callable[[Array, int], Array]  # over the shards along a dimension


class Partitioning(NamedTuple):
    """How the work divides among devices, along dimensions that are numbered as an einsum's are lettered.

    A dimension has the length and the sharding of the first input that has it.
    """

    multiples: Axes  # a shard's length is a multiple of its dimension's. With None it is never sharded
    axes: Mapping[str, Axes]  # for each axis of each input and result, its dimension, if it has one
    # Shards along these dimensions share scales. They take the maximum of the first pass's results over one
    # another, and give those to the second pass with the inputs.
    spanned: Shape = ()
    passes: tuple[Computation, ...] = ()
    also_sharded_by: tuple[str, ...] = ()  # inputs whose sharding counts where the first has none
    summed: Shape = ()  # dimensions along which the shards' results are added
    on_shard: Callable[[Shard, Arrays], Sequence[Array]] | None = None  # if that is not just the operation
    localized: Callable[[Shard, Arrays], Arrays] | None = None  # the inputs that depend on a shard's place


class Stack(NamedTuple):
    """Many calls as one: each input is reshaped or broadcast to its shape, and they are stacked."""

    operation: "Operation"
    shapes: Mapping[str, Shape]
    broadcast: Sequence[Sequence[str]] = ()  # groups of inputs that may be a stack of one, for every call


class Tracing(NamedTuple):
    """What an operation's derivatives are written with."""

    xp: Any
    run: Callable[["Operation", Arrays], Sequence[Array]]
    replicated: Callable[[Array], Array]  # whole on every device
    sharded_axes: Callable[[Array], Shape]  # those that the array's type says are sharded


class Operation(Computation):
    """A computation with what JAX's transformations ask. By default it has no derivative and no stack."""

    @property
    def orders(self) -> Orders:
        """The operands that are as fast in any order of their axes in memory, and theirs, slowest first.

        JAX's arrays have no strides to say so. None is C order.
        """
        return {}

    @abstractmethod
    def partitioning(self, inputs: Specs) -> Partitioning:
        """Say how the work may be sharded."""

    def stack(self, inputs: Specs) -> Stack | None:
        """Join many calls into one, or return None if they cannot share a launch."""
        return None

    def tangent_terms(self, tracing: Tracing, inputs: Arrays, tangents: Arrays) -> list[Array]:
        """The arrays whose sum is the tangent of the one result, given those of some inputs."""
        raise TypeError(
            "rounding has no derivative: use cuquant.fake_quantize, or jax.lax.stop_gradient on the input"
        )

    def cotangent(self, tracing: Tracing, inputs: Arrays, name: str, like: Any, dy: Array) -> Array:
        """Carry the result's cotangent `dy` back to a linear input, whose shape and dtype are `like`'s."""
        raise NotImplementedError


def check_rank(spec: Spec | Array, name: str) -> None:
    if not spec.shape:
        raise ValueError(f"{name} must have at least one axis, got shape ()")


def common_multiple(one: int | None, other: int | None) -> int | None:
    """Join two of a `Partitioning`'s multiples. None, for a dimension that must stay whole, prevails."""
    return lcm(one, other) if one and other else None


def by_rows(x: Spec, multiple: int | None) -> Partitioning:
    """For "x" and an "out" of its shape, whose rows do not depend on one another."""
    axes = tuple(range(len(x.shape)))
    multiples = (*[1] * (len(axes) - 1), multiple) if axes else ()
    return Partitioning(multiples, {"x": axes, "out": axes})


def planned(computation: Computation, gpu: Gpu, operands: Specs) -> Plan:
    plan = Plan(gpu, len(operands))
    computation.plan(plan, {name: Buffer(slot, operands[name]) for slot, name in enumerate(operands)})
    return plan
