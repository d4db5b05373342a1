"""The steps of a cast that know its blocks and its mask."""

from typing import Any

import ml_dtypes
import numpy as np

from .._formats.schemes import Block
from .._spec import Array, DType
from .floats import magnitude_bits


def masked(xp: Any, x: Array, counts: Array) -> Array:
    """Zero each batch's rows from its count on."""
    live = xp.arange(x.shape[-2]) < counts[..., None]
    return xp.where(live[..., None], x, xp.zeros((), x.dtype))


def amax(xp: Any, x: Array, block: Block) -> Array:
    # On the bits, where NaN is the largest value: not every library's max keeps it.
    bits = magnitude_bits(x)
    if block is None:
        return bits.max(initial=0).view(np.float32)
    bits = _max_in_runs(xp, bits, block[1])
    if x.ndim > 1:
        bits = _max_in_runs(xp, bits.swapaxes(-1, -2), block[0]).swapaxes(-1, -2)
    return bits.view(np.float32)


def _max_in_runs(xp: Any, a: Array, run: int | None) -> Array:
    """The maximum of each `run` along the last axis. The last run may be short."""
    if run is None:
        return a.max(-1, keepdims=True, initial=0)
    count, ragged = divmod(a.shape[-1], run)
    whole = a[..., : count * run].reshape(*a.shape[:-1], count, run).max(-1)
    return xp.concatenate([whole, a[..., -ragged:].max(-1, keepdims=True)], axis=-1) if ragged else whole


def finite_amax(xp: Any, maxima: Array) -> Array:
    return amax(xp, xp.where(xp.isfinite(maxima), maxima, np.float32(0)), None)


def saturated(xp: Any, values: Array, dtype: DType) -> Array:
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    return xp.clip(values, -largest, largest).astype(dtype)


def spread(xp: Any, scales: Array, block: Block, shape: tuple[int, ...]) -> Array:
    """Each element's scale, in a shape that broadcasts."""
    for axis, side in zip((-1, -2)[: len(shape)], reversed(block or ()), strict=False):
        if side not in (1, None) and scales.shape[axis] > 1:
            crop = (..., slice(shape[axis])) + (slice(None),) * (-1 - axis)
            scales = xp.repeat(scales, side, axis)[crop]
    return scales
