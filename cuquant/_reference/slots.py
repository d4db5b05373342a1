"""Writes into some slots of an array, in a time that does not depend on how many it has."""

import sys
from typing import Any

import numpy as np

from .._integers import ceil_div
from .._spec import Array


def put(xp: Any, array: Array, rows: Array, live: Array, values: Array) -> Array:
    """`array[rows] = values`, where `live`. NumPy writes in place."""
    return _put(xp, array, {0: rows}, live, values)


def put_swizzled(xp: Any, stored: Array, rows: Array, live: Array, scales: Array) -> Array:
    """The same, into the rows of one matrix of swizzled scales."""
    across = ceil_div(scales.shape[1], 4)
    padded = xp.pad(scales.view(np.uint8), [(0, 0), (0, -scales.shape[1] % 4)]).view(scales.dtype)
    index = {0: rows // 128, 2: rows % 32, 3: rows // 32 % 4}
    tiles = _put(xp, stored.reshape(-1, across, 32, 4, 4), index, live, padded.reshape(-1, across, 4))
    return stored if xp is np else tiles.reshape(-1)


def _put(xp: Any, array: Array, index: dict[int, Array], live: Array, values: Array) -> Array:
    axes = range(array.ndim)
    if xp is np:
        array[tuple(index[axis][live] if axis in index else slice(None) for axis in axes)] = values[live]
        return array
    if array.dtype.itemsize > 1:
        return array.at[xp.where(live, index[0], len(array))].set(values, mode="drop")

    # On a CPU, XLA converts a whole array of float8 to scatter into it. This form it leaves in place.
    lax, order = sys.modules["jax"].lax, xp.argsort(~live)
    values = xp.expand_dims(values.view(np.uint8), [1 + axis for axis in index])

    def put_one(turn: Array, array: Array) -> Array:
        starts = [index[axis][order[turn]] if axis in index else index[0].dtype.type(0) for axis in axes]
        return lax.dynamic_update_slice(array.view(np.uint8), values[order[turn]], starts).view(array.dtype)

    return lax.fori_loop(0, live.sum(), put_one, array)
