"""The kinds of level, and their constants. The files of kernels/hadamard/ explain the terms."""

from math import lcm
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._formats.matrices import Transform
from ..._integers import ceil_div
from ..._spec import DType

Bits = NDArray[Any]


class RegisterLevel(NamedTuple):
    run: int
    radix: int  # how many runs, across which this level transforms
    stride: int
    within: tuple[int, int] = (1, 1)  # from and to which stride it transforms within a run
    matrix: bool = False  # or else Sylvester's

    @classmethod
    def contiguous(cls, values: int, start: int, stop: int) -> "RegisterLevel":
        return cls(values, 1, values, (start, stop))

    @property
    def values(self) -> int:
        return self.run * self.radix

    @property
    def done(self) -> int:
        """As a first level, it takes the butterflies with strides below this."""
        return self.within[1]

    def config(self, transform: Transform) -> dict[str, Any]:
        matrix = transform.core.tolist() if self.matrix else []
        rows = [hex(sum(1 << j for j, sign in enumerate(row) if sign < 0)) for row in matrix]
        config = {
            "RUN": self.run,
            "RADIX": self.radix,
            "STRIDE": self.stride,
            "Operand": None,
            "STAGED": False,
        }
        return config | {
            "FROM": self.within[0],
            "TO": self.within[1],
            "Matrix": f"SignMatrix<{', '.join(rows)}>",
        }

    def period(self, block: int) -> int:
        return lcm(block, self.radix * self.stride)

    def sign_words(self, flips: Bits) -> Bits:
        positions = np.arange(self.period(len(flips))).reshape(
            -1, self.radix, self.stride // self.run, self.run
        )
        groups = flips[positions % len(flips)].swapaxes(1, 2).reshape(-1, self.values)
        padded = np.pad(groups, [(0, 0), (0, -self.values % 32)])
        return _pairs(padded.reshape(-1, 16, 2)).reshape(len(groups), -1).T


class MmaLevel(NamedTuple):
    dtype: DType  # of the tensor cores' operands
    terms: int
    radix: int
    stride: int
    run: int
    height: int
    done: int  # it also takes the butterflies with strides below this

    @property
    def steps(self) -> int:
        return ceil_div(self.radix, 16)

    @property
    def shares(self) -> int:
        return ceil_div(self.steps, self.height)

    @property
    def twist(self) -> int:
        """Has neighbouring rows differ in the bit of the swizzle that their four lanes leave free."""
        return ((self.run == 8) + 6 - self.stride.bit_length()) % 3

    def jobs(self, positions: int) -> int:
        return ceil_div(positions // self.radix, 8 * self.run) * self.shares

    def config(self, transform: Transform) -> dict[str, Any]:
        fields = "terms", "radix", "stride", "run", "height", "twist", "done"
        return {"Operand": self.dtype, "STAGED": False} | {
            name.upper(): getattr(self, name) for name in fields
        }

    def period(self, block: int) -> int:
        return lcm(block, 8 * self.run * self.radix)

    def matrix_words(self, transform: Transform) -> Bits:
        return _matrix_words(transform.top(self.radix), self.height, self.twist, np.arange(16))

    def sign_words(self, flips: Bits) -> Bits:
        columns = np.arange(self.period(len(flips)) // self.radix) % self.stride
        bits = flips[(np.arange(16 * self.steps)[:, None] * self.stride + columns) % len(flips)]
        # (step, t, k half, element, swath, g, v) to (swath, step, lane, pair, element)
        bits = bits.reshape(self.steps, 4, 2, 2, -1, 8, self.run).transpose(4, 0, 5, 1, 6, 2, 3)
        return _pairs(bits.reshape(-1, 2 * self.run, 2))


class StagedMma(NamedTuple):
    dtype: DType
    radix: int
    stride: int
    spacing: int
    height: int
    threads: int

    @property
    def run(self) -> int:
        return 8

    @property
    def twist(self) -> int:
        """Has the four rows that are stored at once differ in the upper bits of the swizzle."""
        return (7 - self.stride.bit_length()) % 3

    def config(self, transform: Transform) -> dict[str, Any]:
        fields = "radix", "stride", "spacing", "height", "twist"
        return {"Operand": self.dtype, "STAGED": True} | {
            name.upper(): getattr(self, name) for name in fields
        }

    def period(self, block: int) -> int:
        return block

    def matrix_words(self, transform: Transform) -> Bits:
        as_ldmatrix = np.arange(16).reshape(2, 4, 2).swapaxes(0, 1).ravel()
        return _matrix_words(transform.top(self.radix), self.height, self.twist, as_ldmatrix)

    def sign_words(self, flips: Bits) -> Bits:
        # (word, chunk, thread, value) to (word, thread, pair, element)
        bits = np.pad(flips, (0, -len(flips) % (32 * self.threads))).reshape(-1, 4, self.threads, 8)
        return _pairs(bits.swapaxes(1, 2).reshape(-1, 16, 2))


def _matrix_words(matrix: Bits, height: int, twist: int, columns: Bits) -> Bits:
    """Of each 16 `columns`, lane 4g + t has the t-th four."""
    negative = np.pad(matrix < 0, [(0, -len(matrix) % (16 * height)), (0, -len(matrix) % 16)])
    steps, twisted = negative.shape[1] // 16, [(g << twist | g >> (3 - twist)) & 7 for g in range(8)]
    bits = negative.reshape(-1, 8, steps, 16)[:, twisted][..., columns]
    # (share, tile, row half, g, step, t, k half, element) to (share, step, lane, pair, element)
    bits = bits.reshape(-1, height, 2, 8, steps, 4, 2, 2).transpose(0, 4, 3, 5, 1, 6, 2, 7)
    return _pairs(bits.reshape(-1, 4 * height, 2))


def _pairs(bits: Bits) -> Bits:
    """Words in which a shift to the left brings each pair's bits to the signs of two 16-bit values."""
    places = np.array([15, 31]) - np.arange(bits.shape[1])[:, None]
    return np.asarray((bits.astype("<u4") << places.astype("<u4")).sum((1, 2)), "<u4")
