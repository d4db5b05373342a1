"""4-bit integers in words, where nibble k is bits 4k to 4k + 3. For any namespace."""

from typing import Any

import numpy as np

from ..._spec import Array


def unpacked(xp: Any, words: Array) -> Array:
    """A byte for each, along the last axis."""
    pairs = words.view(np.uint8)
    return xp.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*words.shape[:-1], -1)


def packed(nibbles: Array) -> Array:
    """Undo `unpacked`, on the host. Zeros fill the last word."""
    whole = np.pad(nibbles, [(0, 0), (0, -nibbles.shape[1] % 8)])
    return np.ascontiguousarray(whole[:, ::2] | whole[:, 1::2] << 4).view(np.int32)


def transposed(matrix: Array) -> Array:
    """In C order."""
    return matrix.T.ravel().reshape(matrix.shape[::-1])
