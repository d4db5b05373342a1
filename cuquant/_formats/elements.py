"""The formats of codes."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from .._spec import DType
from .dtypes import E2M1, E4M3


class Element(NamedTuple):
    type: DType  # of one code. kernels/formats/elements.cuh has it under the same name
    max: float
    mantissa: int  # bits; the step stops shrinking below 2^emin. An integer is a float whose steps are all 1
    emin: int
    per_byte: int = 1  # the first in the low bits
    has_nan: bool = False
    is_integer: bool = False

    @property
    def dtype(self) -> DType:
        """Of an array of codes."""
        return self.type if self.per_byte == 1 else np.dtype(np.uint8)


ELEMENTS = {
    "e4m3": Element(E4M3, 448.0, 3, -6, has_nan=True),
    "e5m2": Element(np.dtype(ml_dtypes.float8_e5m2), 57344.0, 2, -14, has_nan=True),
    "int8": Element(np.dtype(np.int8), 127.0, 6, 6, is_integer=True),
    "e2m1": Element(E2M1, 6.0, 1, 0, per_byte=2),
}
