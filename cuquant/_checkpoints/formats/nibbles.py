"""Integers in words, where nibble k is bits 4k to 4k + 3. For any namespace."""

from typing import Any

import numpy as np

from ..._spec import Array

WORD_BITS = 32
SIGN_BITS = 0x88  # of a byte's two nibbles. Flipping them turns codes that count from -8 into signed ones


def unpacked(xp: Any, words: Array) -> Array:
    """Give each nibble a byte, along the last axis."""
    pairs = words.view(np.uint8)
    return xp.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*words.shape[:-1], -1)


def packed(nibbles: Array) -> Array:
    """Undo `unpacked`, on the host. Zeros fill the last word."""
    whole = np.pad(nibbles, [(0, 0), (0, -nibbles.shape[1] % 8)])
    return np.ascontiguousarray(whole[:, ::2] | whole[:, 1::2] << 4).view(np.int32)


def signed_bytes(data: Array) -> Array:
    """Turn bytes that count from -128 into int8."""
    return (data ^ 0x80).view(np.int8)


def transposed(matrix: Array) -> Array:
    """Transpose into C order."""
    return matrix.T.ravel().reshape(matrix.shape[::-1])
