"""The dtypes of values."""

from typing import Any

import ml_dtypes
import numpy as np

from .._spec import DType

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E2M1: DType = np.dtype(ml_dtypes.float4_e2m1fn)
ZERO_POINT: DType = np.dtype(np.uint8)

_COMPUTED_AS: dict[DType, DType] = {
    FLOAT16: FLOAT16,
    BFLOAT16: BFLOAT16,
    FLOAT32: FLOAT32,
    np.dtype(np.float64): FLOAT32,
}


def float_dtype(dtype: Any, name: str) -> DType:
    """The dtype of the results that an argument `name` of this dtype gives."""
    try:
        return _COMPUTED_AS.get(dtype) or _COMPUTED_AS[np.dtype(dtype).newbyteorder("=")]
    except (KeyError, TypeError):
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}") from None
