"""Products for mixtures of experts. kernels/common/mask.cuh has the kernels' version of the groups."""

from typing import Any

import numpy as np

from .._integers import ceil_div
from .._spec import Array


def bounds_of(xp: Any, sizes: Array, rows: Any, first_row: Array | None = None) -> Array:
    """The row at which each group begins, and then that at which the last one ends."""
    start = xp.reshape(xp.int32(0) if first_row is None else first_row, 1)
    totals = xp.cumsum(xp.clip(xp.concatenate([start, sizes]), 0, rows).astype(np.uint32))
    is_full = xp.cumsum(totals >= rows) > 0  # after which the totals may wrap around
    return xp.where(is_full, rows, totals.astype(np.int32))


def owners(xp: Any, bounds: Array, count: int) -> Array:
    """The group of each of so many things. Those outside every group get the nearest."""
    return xp.searchsorted(bounds[1:-1], xp.arange(count), side="right")


def in_a_group(xp: Any, bounds: Array, rows: int) -> Array:
    """A column that says which rows belong to any group."""
    row = xp.arange(rows)[:, None]
    return (bounds[0] <= row) & (row < bounds[-1])


def grouped_product(xp: Any, bounds: Array, a: Array, b: Array) -> Array:
    """Multiply each group of the rows of `a` by its own matrix of `b`, transposed.

    Shapes cannot depend on the sizes, so each group is divided into pieces of the mean size.
    """
    rows, (experts, cols, _) = len(a), b.shape
    if not (rows and experts):
        return xp.zeros((rows, cols), a.dtype)
    height, pieces = ceil_div(rows, experts), min(2 * experts, rows)
    first_pieces = _starts(xp, ceil_div(xp.diff(bounds), height))
    shifts = first_pieces * height - bounds  # from a group's rows to their places in the pieces
    expert = owners(xp, first_pieces, pieces)
    sources = xp.arange(pieces * height).reshape(pieces, height) - shifts[expert, None]
    sums = xp.matmul(a[xp.clip(sources, 0, rows - 1)], b[expert].mT).reshape(pieces * height, cols)
    places = xp.arange(rows) + shifts[owners(xp, bounds, rows)]
    return xp.where(in_a_group(xp, bounds, rows), sums[xp.clip(places, 0, pieces * height - 1)], 0)


def ranged_product(xp: Any, ranges: Array, a: Array, b: Array) -> Array:
    """Multiply `a` by `b` transposed over each range of their columns."""
    place = xp.arange(a.shape[-1])
    is_own = (ranges[:, :1, None] <= place) & (place < ranges[:, 1:, None])
    # Both are masked, so that a NaN stays in its own range.
    return xp.matmul(xp.where(is_own, a, 0), xp.where(is_own, b, 0).mT)


def slabs(xp: Any, sizes: Array, rows: int, height: int) -> tuple[Array, Array]:
    """Give each group one slab of rows or more.

    Return the range of rows that each slab holds, and the range that each group takes once the slabs lie end
    to end. The rows in no group come last, in slabs that no group takes.
    """
    bounds = xp.append(bounds_of(xp, sizes, rows), rows)
    counts = xp.maximum(ceil_div(xp.diff(bounds), height), 1)
    firsts = _starts(xp, counts)
    slab = xp.arange(rows // height + len(counts))
    group = (firsts[1:-1] <= slab[:, None]).sum(axis=1)  # XLA's search is a loop that waits for the host
    tops = bounds[group] + (slab - firsts[group]) * height
    sources = xp.stack([tops, xp.minimum(tops + height, bounds[group + 1])], axis=1)
    ranges = height * xp.stack([firsts[:-2], firsts[1:-1]], axis=1)
    return sources.astype(np.int32), ranges.astype(np.int32)


def _starts(xp: Any, counts: Array) -> Array:
    return xp.cumsum(xp.concatenate([xp.zeros(1, np.int32), counts]))
