"""Hadamard transforms."""

from math import prod
from typing import Any

import numpy as np

from .._formats.matrices import Transform
from .._integers import align, floor_log2
from .._spec import Array, DType

_SLAB = 1 << 18  # elements transformed at a time: bounds the temporaries, and keeps them in cache


def hadamard(xp: Any, x: Array, transform: Transform, scale: float, dtype: DType) -> Array:
    """Pad the last axis to whole blocks, multiply each by scale * transform, and crop it."""
    if x.size == 0:
        return x.astype(dtype)
    order, width, transposed, seed = transform
    cols, padded, core = x.shape[-1], align(x.shape[-1], width), transform.core.astype(np.float32)
    signs = np.float32(1) if seed is None else 1 - 2 * transform.flips().astype(np.float32)

    def slab(rows: Array) -> Array:
        y = xp.pad(rows.astype(np.float32), ((0, 0), (0, padded - cols))).reshape(-1, width)
        y = y if transposed else y * signs
        y = _sylvester(xp, y.reshape(len(y), order // len(core), len(core), width // order))
        y = _sylvester(xp, (core @ y).swapaxes(1, -1)).swapaxes(1, -1).reshape(-1, width)
        y = y * signs if transposed else y
        return (y.reshape(len(rows), padded)[:, :cols] * np.float32(scale)).astype(dtype)

    rows = x.reshape(prod(x.shape[:-1]), cols)
    step = max(_SLAB // padded, 1) if xp is np else len(rows)
    return xp.concatenate([slab(rows[i : i + step]) for i in range(0, len(rows), step)]).reshape(x.shape)


def _sylvester(xp: Any, x: Array) -> Array:
    for _ in range(floor_log2(x.shape[-1])):
        even, odd = x[..., 0::2], x[..., 1::2]
        x = xp.concatenate([even + odd, even - odd], axis=-1)
    return x
