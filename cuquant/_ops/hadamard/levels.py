"""The three kinds of level, and what a kernel is told about each."""

from math import lcm
from typing import Any, NamedTuple

import numpy as np

from ..._formats.dtypes import BFLOAT16
from ..._formats.matrices import Transform
from ..._integers import ceil_div, clamp, floor_log2, floor_pow2
from ..._launch import Gpu
from ..._spec import DType
from . import sizes
from .tables import QUAD, QUADS, STEP, WORD_BITS, WORD_PAIRS, Bits, Words, matrix_words, words_of_pairs

SMALL_ORDERS = (12, 20, 28, 40)  # that a thread can multiply by in its registers
USUAL_VALUES = 32  # that a thread holds in a level
MOST_VALUES = 64
SHARED_RUN = 4  # the float32 values that one access to shared memory moves
CHUNK = 8  # the 16-bit values in 16 bytes

_MOST_HEIGHT = 4  # a word of the table has the signs of so many mmas
_MOST_MMA_RUN = 8  # and of so many columns of the input
_FLOAT32_TERMS = 3  # the bfloat16 values whose sum stands for a float32


class RegisterLevel(NamedTuple):
    """A level that each thread takes in its own registers. See kernels/hadamard/register_level.cuh.

    The thread holds `radix` runs of `run` consecutive values, which begin `stride` apart, and transforms
    across them. Within each run it also takes the butterflies whose strides go from `from_stride` up to, but
    not including, `to_stride`.
    """

    run: int
    radix: int
    stride: int
    from_stride: int = 1
    to_stride: int = 1
    matrix: bool = False  # whether it multiplies across the runs by the order's matrix, not Sylvester's

    @property
    def values(self) -> int:
        """How many values a thread holds."""
        return self.run * self.radix

    @property
    def done(self) -> int:
        """As a first level, it takes all the butterflies whose strides are below this."""
        return self.to_stride

    def config(self, transform: Transform) -> dict[str, Any]:
        rows = transform.core.tolist() if self.matrix else []
        masks = ", ".join(hex(_negative_columns(row)) for row in rows)
        return {
            "RUN": self.run,
            "RADIX": self.radix,
            "STRIDE": self.stride,
            "Operand": None,
            "STAGED": False,
            "FROM": self.from_stride,
            "TO": self.to_stride,
            "Matrix": f"SignMatrix<{masks}>",
        }

    def sign_period(self, block: int) -> int:
        """Return after how many positions the words of the signs repeat."""
        return lcm(block, self.radix * self.stride)

    def sign_words(self, flips: Bits) -> Words:
        """Return a block's signs as (word, group), where a group is what a thread holds."""
        block = len(flips)
        bits = flips[np.arange(self.sign_period(block)) % block]
        interleaved = self.stride // self.run  # groups
        groups = bits.reshape(-1, self.radix, interleaved, self.run).swapaxes(1, 2).reshape(-1, self.values)
        padded = np.pad(groups, [(0, 0), (0, -self.values % WORD_BITS)])
        words = words_of_pairs(padded.reshape(-1, WORD_PAIRS, 2))
        return words.reshape(len(groups), -1).T


class MmaLevel(NamedTuple):
    """A first level on tensor cores, which reads global memory. See kernels/hadamard/mma_level.cuh.

    The positions form a matrix of `radix` rows, `stride` apart. A warp's job is one share of the rows of one
    swath of the columns.
    """

    dtype: DType  # of the tensor cores' operands
    terms: int  # how many of those add up to one value of the input
    radix: int
    stride: int
    run: int  # the consecutive values that a lane loads
    height: int  # of a share, in 16 rows
    done: int  # it also takes the butterflies whose strides are below this

    @property
    def steps(self) -> int:
        return ceil_div(self.radix, STEP)

    @property
    def shares(self) -> int:
        return ceil_div(self.steps, self.height)

    @property
    def swath(self) -> int:
        """How many columns a warp takes at once."""
        return QUADS * self.run

    @property
    def twist(self) -> int:
        """Neighbouring rows differ in the bit of the swizzle that their four lanes leave free."""
        return _twist(self.stride, swizzle_bit=1 if self.run == _MOST_MMA_RUN else 0)

    def jobs(self, positions: int) -> int:
        """Return how many jobs there are for warps among so many positions."""
        columns = positions // self.radix
        return ceil_div(columns, self.swath) * self.shares

    def config(self, transform: Transform) -> dict[str, Any]:
        return {
            "Operand": self.dtype,
            "STAGED": False,
            "TERMS": self.terms,
            "RADIX": self.radix,
            "STRIDE": self.stride,
            "RUN": self.run,
            "HEIGHT": self.height,
            "TWIST": self.twist,
            "DONE": self.done,
        }

    def matrix_words(self, transform: Transform) -> Words:
        return matrix_words(transform.top(self.radix), self.height, self.twist, columns=np.arange(STEP))

    def sign_period(self, block: int) -> int:
        """Return after how many positions the words of the signs repeat."""
        return lcm(block, self.swath * self.radix)

    def sign_words(self, flips: Bits) -> Words:
        """Return a block's signs as a word for each swath, step and lane."""
        block = len(flips)
        rows = np.arange(STEP * self.steps)
        columns = np.arange(self.sign_period(block) // self.radix) % self.stride
        bits = flips[(rows[:, None] * self.stride + columns) % block]

        # For lane 4g + t, the axes are (step, t, pair of its four rows, element, swath, g, column of a run).
        bits = bits.reshape(self.steps, QUAD, 2, 2, -1, QUADS, self.run)
        # They become (swath, step, g, t, column of a run, pair of rows, element).
        bits = bits.transpose(4, 0, 5, 1, 6, 2, 3)
        return words_of_pairs(bits.reshape(-1, 2 * self.run, 2))


class StagedMma(NamedTuple):
    """A first level on tensor cores, which reads shared memory. See kernels/hadamard/staged_mma.cuh.

    The tile is one block: a matrix of `radix` rows, `stride` apart.
    """

    dtype: DType
    radix: int
    stride: int
    spacing: int  # from one chunk of a swath to the next, in values
    height: int  # of a warp's share, in 16 rows
    threads: int

    @property
    def run(self) -> int:
        """How many consecutive values a thread loads."""
        return CHUNK

    @property
    def twist(self) -> int:
        """The four rows that are stored at once differ in the upper two bits of the swizzle."""
        return _twist(self.stride, swizzle_bit=1)

    def config(self, transform: Transform) -> dict[str, Any]:
        return {
            "Operand": self.dtype,
            "STAGED": True,
            "RADIX": self.radix,
            "STRIDE": self.stride,
            "SPACING": self.spacing,
            "HEIGHT": self.height,
            "TWIST": self.twist,
        }

    def matrix_words(self, transform: Transform) -> Words:
        # ldmatrix gives lane t of a quad rows 2t, 2t + 1, 2t + 8 and 2t + 9 of the input.
        columns = np.arange(STEP).reshape(2, QUAD, 2).swapaxes(0, 1).ravel()
        return matrix_words(transform.top(self.radix), self.height, self.twist, columns)

    def sign_period(self, block: int) -> int:
        """Return after how many positions the words of the signs repeat."""
        return block

    def sign_words(self, flips: Bits) -> Words:
        """Return a block's signs as (word, thread). A word serves four of a thread's chunks."""
        padded = np.pad(flips, (0, -len(flips) % (WORD_BITS * self.threads)))
        bits = padded.reshape(-1, WORD_BITS // CHUNK, self.threads, CHUNK)
        return words_of_pairs(bits.swapaxes(1, 2).reshape(-1, WORD_PAIRS, 2))


FirstLevel = RegisterLevel | MmaLevel | StagedMma

IDLE = RegisterLevel(run=SHARED_RUN, radix=1, stride=SHARED_RUN)  # a level with nothing to do


def contiguous(values: int, *, from_stride: int = 1, to_stride: int) -> RegisterLevel:
    """Return the level that takes a range of butterflies within so many consecutive values."""
    return RegisterLevel(run=values, radix=1, stride=values, from_stride=from_stride, to_stride=to_stride)


def across(*, radix: int, stride: int, longest_run: int, most_values: int = MOST_VALUES) -> RegisterLevel:
    """Return the level that takes a radix of Sylvester's, in runs as long as a thread has room for."""
    return RegisterLevel(run=min(longest_run, most_values // radix), radix=radix, stride=stride)


def top(*, radix: int, stride: int, longest_run: int) -> RegisterLevel:
    """Return the level that takes the widest strides that are left.

    A thread holds the usual number of values, or more where its runs would otherwise be too short to fill an
    access to shared memory.
    """
    run = clamp(USUAL_VALUES // radix, SHARED_RUN, longest_run)
    return across(radix=radix, stride=stride, longest_run=run)


def matrix_run(order: int) -> int:
    """Return how many columns a thread can multiply by a small matrix at once."""
    return 4 if order == 12 else 2


def on_tensor_cores(
    radix: int, stride: int, x: DType, gpu: Gpu, *, columns: int | None = None, butterflies: bool = True
) -> MmaLevel:
    """Return the level that multiplies by a matrix of order `radix`, with about 64 sums in each thread.

    A swath has no more than the `columns` that there are, if those are known. With `butterflies`, the level
    also takes those that lie within a lane's results.
    """
    dtype, terms = (x, 1) if x.itemsize == 2 else (BFLOAT16, _FLOAT32_TERMS)
    height = sizes.even_share(ceil_div(radix, STEP), _MOST_HEIGHT)

    run = _MOST_MMA_RUN if height <= _MOST_HEIGHT // 2 else _MOST_MMA_RUN // 2
    if terms > 1:
        run //= 2  # the terms take registers too
    run = min(run, stride)
    if columns is not None:
        run = min(run, max(floor_pow2(columns) // QUADS, 1))
    while QUADS * run * radix > sizes.capacity_in_cast(gpu):  # a swath's results must fit
        run //= 2

    done = min(2 * run, stride) if butterflies else 1  # a lane is left with two runs side by side
    return MmaLevel(dtype=dtype, terms=terms, radix=radix, stride=stride, run=run, height=height, done=done)


def _negative_columns(row: list[int]) -> int:
    """Return a mask whose bit j is set where column j is -1."""
    return sum(1 << column for column, sign in enumerate(row) if sign < 0)


def _twist(stride: int, swizzle_bit: int) -> int:
    """Return which of the three lowest bits of a row's number flips a bit of the swizzle.

    In kernels/hadamard/transform.cuh, bit p of a position flips bit (p - 5) % 3 of the swizzle.
    """
    lowest_row_bit = floor_log2(stride)  # as a bit of a position
    return (swizzle_bit + 5 - lowest_row_bit) % 3
