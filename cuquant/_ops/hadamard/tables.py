"""The bits of a transform's signs and matrix, in the order in which a kernel's threads read them."""

from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[Any]  # true or 1 for each minus sign
Words = NDArray[np.uint32]

WORD_BITS = 32
WORD_PAIRS = WORD_BITS // 2
STEP = 16  # the rows and columns of a matrix that one mma takes
QUAD = 4  # lanes, which share a row of an mma's `a` and a column of its `b`
QUADS = 8  # of a warp

_PAIR_SIGN_BITS = 15, 31  # of two 16-bit values in a word


class Signs(Enum):
    """When a rotation's signs apply. This is `Signs` in kernels/hadamard/register_level.cuh."""

    NONE = "None"
    BEFORE = "Before"  # the transform, in the first level
    AFTER = "After"  # it, in the last level

    @property
    def constant(self) -> str:
        """The name by which kernels know it."""
        return f"Signs::{self.value}"


def words_of_pairs(bits: Bits) -> Words:
    """Make a word of each row of (words, pairs, 2) bits.

    Shifted left by p, a word has the bits of pair p where two 16-bit values have their signs.
    """
    pairs = np.arange(bits.shape[1])
    places = np.array(_PAIR_SIGN_BITS) - pairs[:, None]
    shifted = bits.astype("<u4") << places.astype("<u4")
    return np.asarray(shifted.sum(axis=(1, 2)), "<u4")


def matrix_words(matrix: NDArray[np.int8], height: int, twist: int, columns: NDArray[Any]) -> Words:
    """Lay out a matrix of +-1 as the `a` of mmas, with a word for each share, step and lane.

    A share is `height` times 16 rows, and a step is 16 columns. Of each eight rows, lane 4g + t gets the one
    whose number is g with its three bits turned left by `twist`. Of a step, it gets the t-th four `columns`.
    """
    size = len(matrix)
    negative = np.pad(matrix < 0, [(0, -size % (STEP * height)), (0, -size % STEP)])
    steps = negative.shape[1] // STEP
    rows = [(g << twist | g >> (3 - twist)) % QUADS for g in range(QUADS)]
    bits = negative.reshape(-1, QUADS, steps, STEP)[:, rows][..., columns]

    # The axes are (share, mma, half of its rows, g, step, t, half of its columns, element).
    bits = bits.reshape(-1, height, 2, QUADS, steps, QUAD, 2, 2)
    # They become (share, step, g, t, mma, half of its columns, half of its rows, element).
    bits = bits.transpose(0, 4, 3, 5, 1, 6, 2, 7)
    return words_of_pairs(bits.reshape(-1, 4 * height, 2))
