"""Writes into some slots of an array, without touching the others."""

import sys
from typing import Any

import numpy as np

from .._integers import ceil_div
from .._spec import Array


def put(xp: Any, array: Array, rows: Array, live: Array, values: Array) -> Array:
    """`array[rows] = values`, where `live`. NumPy writes in place."""
    if xp is np:
        array[rows[live]] = values[live]
        return array
    if array.dtype.itemsize > 1 or array.dtype.kind in "iu":
        return array.at[xp.where(live, rows, len(array))].set(values, mode="drop")
    return _put_float8(xp, array, [rows], live, values[:, None])


def put_swizzled(xp: Any, stored: Array, rows: Array, live: Array, scales: Array) -> Array:
    """The same, into the rows of one matrix of swizzled scales. Each has a word in a run of tiles."""
    across = ceil_div(scales.shape[1], 4)
    padded = xp.pad(scales.view(np.uint8), [(0, 0), (0, -scales.shape[1] % 4)]).view(scales.dtype)
    words, tiles = padded.reshape(-1, across, 1, 4), stored.reshape(-1, 128, 4)
    first, place = rows // 128 * across, rows % 32 * 4 + rows // 32 % 4
    if xp is not np:
        return _put_float8(xp, tiles, [first, place], live, words).reshape(-1)
    tiles[first[live, None] + np.arange(across), place[live, None]] = words[live, :, 0]
    return stored


def _put_float8(xp: Any, array: Array, starts: list[Array], live: Array, windows: Array) -> Array:
    """On a CPU, XLA converts a whole array of float8 to scatter into it. This form it leaves in place."""
    lax, order, windows = sys.modules["jax"].lax, xp.argsort(~live), windows.view(np.uint8)
    starts = [*starts, *[xp.zeros_like(starts[0])] * (array.ndim - len(starts))]

    def put_one(turn: Array, array: Array) -> Array:
        corner = [start[order[turn]] for start in starts]
        return lax.dynamic_update_slice(array.view(np.uint8), windows[order[turn]], corner).view(array.dtype)

    return lax.fori_loop(0, live.sum(), put_one, array)
