"""Which rows belong to which expert, as array code. kernels/common/mask.cuh has the kernels' version."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._integers import ceil_div
from ..._spec import Array, Arrays, Shape, Specs
from ..cast.options import MASK

# Inputs. FIRST_ROW is where the groups begin, on a device that has only some of the experts.
GROUP_SIZES, FIRST_ROW = "group_sizes", "first_row"
RANGES = "ranges"  # (experts, 2) int32: the part of the summed axis that each takes. `slabs` makes them


def check(inputs: Specs | Arrays, a: Shape, b: Shape) -> None:
    """Of operands with these shapes."""
    if MASK.name in inputs:
        if GROUP_SIZES in inputs:
            raise ValueError("give masked_m or group_sizes, not both")
        MASK.check(inputs[MASK.name], a, stacked=False)
    if (sizes := inputs.get(GROUP_SIZES)) is not None:
        if sizes.dtype not in (np.int32, np.int64):
            raise TypeError(f"group_sizes must be int32 or int64, got {sizes.dtype}")
        if (len(a), len(b)) != (2, 3):
            raise ValueError(f"group_sizes needs a of (M, K) and b of (experts, K, N), got {a} and {b}")
        if sizes.shape != b[:1]:
            raise ValueError(f"group_sizes must have shape {b[:1]}, a size an expert, got {sizes.shape}")


def _bounds(xp: Any, inputs: Arrays, rows: Any) -> Array:
    """The row at which each group begins, and that at which the last ends."""
    sizes = xp.concatenate([xp.reshape(inputs.get(FIRST_ROW, xp.int32(0)), 1), inputs[GROUP_SIZES]])
    totals = xp.cumsum(xp.clip(sizes, 0, rows).astype(np.uint32))
    is_full = xp.cumsum(totals >= rows) > 0  # after which the totals may wrap around
    return xp.where(is_full, rows, totals.astype(np.int32))


def _owners(xp: Any, bounds: Array, count: int) -> Array:
    """The group of each of so many things. Those outside every group get the nearest."""
    return xp.searchsorted(bounds[1:-1], xp.arange(count), side="right")


def live_rows(xp: Any, inputs: Arrays, rows: int) -> Array:
    """As a column, or one for each batch."""
    row = xp.arange(rows)[:, None]
    if MASK.name in inputs:
        counts = inputs[MASK.name]
        return row.reshape(*(1 for _ in counts.shape), rows, 1) < counts[..., None, None]
    bounds = _bounds(xp, inputs, rows)
    return (bounds[0] <= row) & (row < bounds[-1])


def bias_of_rows(xp: Any, inputs: Arrays, bias: Array, rows: int) -> Array:
    """It broadcasts against the result, and is zero for rows that are not live."""
    if GROUP_SIZES in inputs and bias.ndim == 2:
        bias = bias[_owners(xp, _bounds(xp, inputs, rows), rows)] if len(bias) else bias.sum(0, keepdims=True)
    else:
        bias = bias[..., None, :]
    return (
        xp.where(live_rows(xp, inputs, rows), bias, 0) if inputs.keys() & {MASK.name, GROUP_SIZES} else bias
    )


def grouped_product(xp: Any, inputs: Arrays, a: Array, b: Array) -> Array:
    """Shapes cannot depend on the sizes, so each group is cut into blocks of the mean size."""
    rows, (experts, cols, _) = len(a), b.shape
    if not (rows and experts):
        return xp.zeros((rows, cols), a.dtype)
    height, bounds = ceil_div(rows, experts), _bounds(xp, inputs, rows)
    first_blocks = xp.cumsum(xp.concatenate([xp.zeros(1, np.int32), -(-xp.diff(bounds) // height)]))
    shifts = first_blocks * height - bounds  # from a group's rows to their places in the blocks
    count = min(2 * experts, rows)
    owners = _owners(xp, first_blocks, count)
    sources = xp.arange(count * height).reshape(count, height) - shifts[owners, None]
    sums = xp.matmul(a[xp.clip(sources, 0, rows - 1)], b[owners].mT).reshape(count * height, cols)
    places = xp.arange(rows) + shifts[_owners(xp, bounds, rows)]
    return xp.where(live_rows(xp, inputs, rows), sums[xp.clip(places, 0, count * height - 1)], 0)


def slabs(xp: Any, sizes: Array, rows: int, height: int) -> tuple[Array, Array]:
    """Gives each group one slab of rows or more. Returns the slabs' ranges of rows, and the RANGES.

    The rows in no group come last, in slabs that no range has.
    """
    bounds = xp.append(_bounds(xp, {GROUP_SIZES: sizes}, rows), rows)
    counts = xp.maximum(-(-xp.diff(bounds) // height), 1)
    firsts = xp.cumsum(xp.concatenate([xp.zeros(1, np.int32), counts]))
    slab = xp.arange(rows // height + len(counts))
    owners = (firsts[1:-1] <= slab[:, None]).sum(axis=1)  # XLA's search is a loop that waits for the host
    tops = bounds[owners] + (slab - firsts[owners]) * height
    sources = xp.stack([tops, xp.minimum(tops + height, bounds[owners + 1])], axis=1)
    return sources.astype(np.int32), (height * xp.stack([firsts[:-2], firsts[1:-1]], axis=1)).astype(np.int32)


def ranged_product(xp: Any, ranges: Array, a: Array, b: Array) -> Array:
    """Both are masked, so that a NaN stays in its own range."""
    place = xp.arange(a.shape[-1])
    is_own = (ranges[:, :1, None] <= place) & (place < ranges[:, 1:, None])
    return xp.matmul(xp.where(is_own, a, 0), xp.where(is_own, b, 0).mT)


def of_shard(xp: Any, inputs: Arrays, shape: Shape, place: Sequence[Any]) -> dict[str, Array]:
    """The groups as a device sees them, which has so many experts and rows, at this place among shards."""
    (experts, rows), (expert_shard, row_shard) = shape, place
    bounds = xp.maximum(_bounds(xp, inputs, (row_shard + 1) * rows) - row_shard * rows, 0)
    own = bounds[expert_shard * experts + xp.arange(experts + 1)].astype(np.int32)
    return {GROUP_SIZES: xp.diff(own), FIRST_ROW: own[0]}
