"""The formats of codes."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from .._spec import DType
from .dtypes import E2M1, E4M3
from .search import Factors


class Element(NamedTuple):
    type: DType  # of one code. kernels/formats/elements.cuh has it under the same name, or as `kernel_type`
    max: float  # what a block's largest magnitude is scaled to or, with a zero point, its whole range
    mantissa: int  # bits; the step stops shrinking below 2^emin. An integer is a float whose steps are all 1
    emin: int
    per_byte: int = 1  # the first in the low bits
    has_nan: bool = False
    is_integer: bool = False
    nan_saturates: bool = False  # to an integer's highest code. Otherwise it becomes 0
    has_zero_point: bool = False  # for each block: the code that stands for 0
    codes: tuple[int, int] | None = None  # the lowest and the highest, unless they are -max and max
    rules: tuple[str, ...] = ()  # the only scale rules that it takes
    search: Factors | None = None  # more would gain under 0.05 dB, on normal values and on weights
    kernel_type: str | None = None  # where CUDA has taken the dtype's name

    @property
    def dtype(self) -> DType:
        """Of an array of codes."""
        return self.type if self.per_byte == 1 else np.dtype(np.uint8)

    @property
    def bounds(self) -> tuple[float, float]:
        """Where codes saturate."""
        return self.codes or (-self.max, self.max)

    @property
    def sides(self) -> int:
        """How many magnitudes decide a block's scale: the largest, or the largest above 0 and below."""
        return 1 + self.has_zero_point


def _four_bit_integer(dtype: type, max: float, search: Factors, has_zero_point: bool = False) -> Element:
    limits = ml_dtypes.iinfo(dtype)
    return Element(
        np.dtype(dtype),
        max,
        mantissa=3,
        emin=3,
        per_byte=2,
        is_integer=True,
        nan_saturates=True,
        has_zero_point=has_zero_point,
        codes=(limits.min, limits.max),
        rules=("bfloat16", "float16", "float32"),
        search=search,
        kernel_type=f"{np.dtype(dtype)}x2",
    )


ELEMENTS = {
    "e4m3": Element(E4M3, 448.0, 3, -6, has_nan=True),
    "e5m2": Element(np.dtype(ml_dtypes.float8_e5m2), 57344.0, 2, -14, has_nan=True),
    "int8": Element(np.dtype(np.int8), 127.0, 6, 6, is_integer=True),
    "e2m1": Element(E2M1, 6.0, 1, 0, per_byte=2, search=Factors(55 / 64, 5 / 64, 12)),
    "int4": _four_bit_integer(ml_dtypes.int4, 7.5, Factors(49 / 64, 2 / 64, 11)),
    "uint4": _four_bit_integer(ml_dtypes.uint4, 15.0, Factors(51 / 64, 2 / 64, 8), has_zero_point=True),
}
