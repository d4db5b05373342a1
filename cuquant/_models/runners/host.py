"""NumPy: the operations' references, on weights that BLAS can multiply as they are."""

import os
from typing import TypeVar

import numpy as np

from ..._api.quantize import dequantize
from ..._api.quantized import Quantized
from ..._formats.dtypes import FLOAT32
from ..._spec import Array
from ..batches import Buckets
from ..layers import Tensor
from .base import Runner, map_tensors

T = TypeVar("T")


class HostRunner(Runner):
    xp = np
    buckets = Buckets(most_tokens=512, are_exact=True)
    decoded_dtype = FLOAT32

    def __str__(self) -> str:
        return "NumPy"

    def free_bytes(self) -> int:
        """Give all the memory there is, since Linux counts as used a cache that it gives up on demand."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def adopt(self, part: T) -> T:
        """Decoding a matrix takes NumPy many times as long as multiplying a row by it, so it is done once."""
        return map_tensors(_decoded, part)


def _decoded(tensor: Tensor) -> Array:
    if isinstance(tensor, Quantized):
        return dequantize(tensor, FLOAT32)
    return np.ascontiguousarray(tensor, FLOAT32) if tensor.ndim > 1 else tensor
