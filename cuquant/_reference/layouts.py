"""The layouts that change what an array of scales holds, and not only its strides."""

from typing import Any

import numpy as np

from .._formats.dtypes import E8M0
from .._integers import ceil_div
from .._spec import Array, Shape
from .floats import magnitude_bits


def laid_out(xp: Any, scales: Array, layout: str) -> Array:
    if layout == "packed":  # four exponent bytes to a word, the first lowest
        exponents = (
            scales.view(np.uint8).astype(np.uint32) if scales.dtype == E8M0 else magnitude_bits(scales) >> 23
        )
        exponents = xp.pad(exponents, [(0, 0)] * (scales.ndim - 1) + [(0, -scales.shape[-1] % 4)])
        return xp.asarray(sum(exponents[..., byte::4] << 8 * byte for byte in range(4))).view(np.int32)
    if layout == "swizzled":
        *batch, rows, cols = (raw := xp.atleast_2d(scales.view(np.uint8))).shape
        raw = xp.pad(raw, [(0, 0)] * len(batch) + [(0, -rows % 128), (0, -cols % 4)])
        tiles = raw.reshape(*batch, ceil_div(rows, 128), 4, 32, ceil_div(cols, 4), 4).swapaxes(-4, -2)
        return tiles.reshape(*batch, raw.shape[-2] * raw.shape[-1]).view(scales.dtype)
    return scales


def by_rows(xp: Any, stored: Array, layout: str, shape: Shape) -> Array:
    """Undo `laid_out`, for scales of this shape."""
    if layout == "packed":
        exponents = xp.stack([stored >> 8 * byte & 255 for byte in range(4)], axis=-1).astype(np.uint8)
        return exponents.reshape(*shape[:-1], 4 * stored.shape[-1])[..., : shape[-1]].view(E8M0)
    if layout == "swizzled":
        batch, (rows, cols) = shape[:-2], (1, *shape)[-2:]
        down, across = ceil_div(rows, 128), ceil_div(cols, 4)
        tiles = stored.view(np.uint8).reshape(*batch, down, across, 32, 4, 4).swapaxes(-4, -2)
        return (
            tiles.reshape(*batch, 128 * down, 4 * across)[..., :rows, :cols].reshape(shape).view(stored.dtype)
        )
    return stored
