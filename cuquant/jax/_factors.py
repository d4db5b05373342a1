"""Where an array's axes lie in the array that it was transposed and reshaped from.

Each axis is a run of factors, the slowest first, and each factor is a part of one axis of the source. For a
source of (6, 8), ``source.T.reshape(2, 24)`` has the axes ``[(1, 4, 2)]`` and ``[(1, 1, 4), (0, 1, 6)]``.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from math import gcd, prod
from typing import NamedTuple, TypeAlias

from .._spec import Array, Shape


class Factor(NamedTuple):
    axis: int  # of the source
    stride: int  # within that axis
    size: int  # more than 1


Axis: TypeAlias = tuple[Factor, ...]  # one of length 1 has none
Axes: TypeAlias = tuple[Axis, ...]


def axes_of(shape: Shape) -> Axes:
    """Those of the source itself."""
    return tuple((Factor(axis, 1, size),) if size > 1 else () for axis, size in enumerate(shape))


def length(factors: Iterable[Factor]) -> int:
    return prod(factor.size for factor in factors)


def joined(axes: Iterable[Axis]) -> Axis:
    return tuple(chain.from_iterable(axes))


def in_source_order(factors: Iterable[Factor]) -> Axis:
    return tuple(sorted(factors, key=lambda factor: (factor.axis, -factor.stride)))


def reshaped(axes: Axes, shape: Shape) -> Axes | None:
    """None if a new axis would end where no factor can be cut, as from (6, 4) to (4, 6)."""
    left, result = _merged(joined(axes))[::-1], []
    for size in shape:
        axis = []
        while size > 1:
            factor = left.pop()
            taken = gcd(size, factor.size)
            if taken not in (size, factor.size):
                return None
            rest = factor.size // taken
            axis.append(Factor(factor.axis, factor.stride * rest, taken))
            if rest > 1:
                left.append(factor._replace(size=rest))
            size //= taken
        result.append(tuple(axis))
    return tuple(result)


def _merged(factors: Axis) -> list[Factor]:
    """Join neighbours that are neighbours in the source too."""
    merged: list[Factor] = []
    for factor in factors:
        if merged and merged[-1][:2] == (factor.axis, factor.stride * factor.size):
            factor = factor._replace(size=merged.pop().size * factor.size)
        merged.append(factor)
    return merged


class Whole(NamedTuple):
    """An axis that is moved as one, among factors."""

    number: int
    size: int


def regrouped(
    array: Array, parts: Sequence[Factor | Whole], axes: Sequence[Sequence[Factor | Whole]]
) -> Array:
    """Give an array these axes. It now has the same parts, in the order of `parts`."""
    order = [parts.index(part) for axis in axes for part in axis]
    split = array.reshape([part.size for part in parts])
    return split.transpose(order).reshape([prod(part.size for part in axis) for axis in axes])
