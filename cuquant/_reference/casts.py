"""The steps of a cast that know its blocks and its mask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from .._formats.schemes import Block, Scheme, element_of
from .._spec import Array, DType
from . import elements
from .floats import magnitude_bits
from .scale_rules import Scaling


def masked(xp: Any, x: Array, counts: Array) -> Array:
    """Zero each batch's rows from its count on."""
    live = xp.arange(x.shape[-2]) < counts[..., None]
    return xp.where(live[..., None], x, xp.zeros((), x.dtype))


def amax(xp: Any, x: Array, block: Block) -> Array:
    # On the bits, where NaN is the largest value: not every library's max keeps it.
    return by_blocks(xp, partial(xp.max, initial=0), magnitude_bits(x), block).view(np.float32)


def extents(xp: Any, x: Array, scheme: Scheme) -> Array:
    """Along a new first axis: each block's amax or, for a zero point, its reach above 0 and below."""
    if not element_of(scheme).has_zero_point:
        return amax(xp, x, scheme.block)[None]
    below, zero = x.astype(np.float32).view(np.int32) < 0, xp.zeros((), x.dtype)
    return xp.stack([amax(xp, xp.where(side, x, zero), scheme.block) for side in (~below, below)])


def by_blocks(xp: Any, reduce: Callable[..., Array], a: Array, block: Block) -> Array:
    """`reduce` is as `xp.sum`."""
    if block is None:
        return reduce(a)
    a = _in_runs(xp, reduce, a, block[1])
    return _in_runs(xp, reduce, a.swapaxes(-1, -2), block[0]).swapaxes(-1, -2) if a.ndim > 1 else a


def _in_runs(xp: Any, reduce: Callable[..., Array], a: Array, run: int | None) -> Array:
    """Of each `run` along the last axis. The last run may be short."""
    if run is None:
        return reduce(a, -1, keepdims=True)
    count, ragged = divmod(a.shape[-1], run)
    whole = reduce(a[..., : count * run].reshape(*a.shape[:-1], count, run), -1)
    return xp.concatenate([whole, reduce(a[..., -ragged:], -1, keepdims=True)], axis=-1) if ragged else whole


def finite_amax(xp: Any, maxima: Array, rank: int) -> Array:
    """Of `extents`, over so many last axes."""
    return xp.where(xp.isfinite(maxima), maxima, np.float32(0)).max(tuple(range(-rank, 0)), initial=0)


def saturated(xp: Any, values: Array, dtype: DType) -> Array:
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    return xp.clip(values, -largest, largest).astype(dtype)


def spread(xp: Any, scales: Array | None, block: Block, shape: tuple[int, ...]) -> Array:
    """Each element's scale or zero point, if there are any, in a shape that broadcasts."""
    if scales is None:
        return None
    for axis, side in zip((-1, -2)[: len(shape)], reversed(block or ()), strict=False):
        if side not in (1, None) and scales.shape[axis] > 1:
            crop = (..., slice(shape[axis])) + (slice(None),) * (-1 - axis)
            scales = xp.repeat(scales, side, axis)[crop]
    return scales


def encode(xp: Any, x: Array, scheme: Scheme, scaling: Scaling, draws: Array | None = None) -> Array:
    """Round `x` to its codes, under scales that have been chosen."""
    each = partial(spread, xp, block=scheme.block, shape=x.shape)
    # These arrays have no names, so that each is freed as soon as it has been used.
    return elements.encode(
        xp, x * each(scaling.inverses), element_of(scheme), draws, each(scaling.zero_points)
    )


def in_slabs(xp: Any, x: Array, bounds: Array, height: int) -> Array:
    """For each range of a matrix's rows: those rows, and then zeros up to `height`."""
    rows = bounds[:, :1] + xp.arange(height, dtype=np.int32)
    is_live = (rows < bounds[:, 1:]).reshape(-1, 1)
    return xp.where(is_live, x[xp.minimum(rows, len(x) - 1).reshape(-1)], xp.zeros((), x.dtype))
