"""Names of dtypes, to parametrize tests with."""

from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from .._spec import DType

int_dtypes = ["int8", "int16", "int32", "int64"]
uint_dtypes = ["uint8", "uint16", "uint32", "uint64"]
integral_dtypes = [*int_dtypes, *uint_dtypes]
float_dtypes = ["float16", "float32", "float64"]
dtypes = [*integral_dtypes, *float_dtypes]
dtypes_with_bfloat16 = [*dtypes, "bfloat16"]
float8_dtypes = ["float8_e4m3fn", "float8_e5m2"]
all_dtypes = ["bool", *int_dtypes, "uint8", *float_dtypes, "bfloat16"]

MAX_FINITE_FLOAT8E5 = 57344.0
MAX_FINITE_FLOAT8E4NV = 448.0
MAX_FINITE_FLOAT8E4B8 = 240.0

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

_TRITON_NAMES = {
    "int1": "bool",
    "float8e5": "float8_e5m2",
    "float8e4nv": "float8_e4m3fn",
    "float8e4b8": "float8_e4m3fnuz",
    "float8e5b16": "float8_e5m2fnuz",
}


def as_dtype(value: Any, name: str) -> DType:
    if isinstance(value, np.dtype | type):
        with suppress(TypeError):
            if (dtype := np.dtype(value)).kind != "O":
                return dtype
    elif isinstance(value, str) or "dtype" in type(value).__name__.lower():
        text = str(value).rpartition(".")[2]  # other libraries' dtypes print as "library.float32"
        with suppress(TypeError, ValueError, SyntaxError):
            return np.dtype(_TRITON_NAMES.get(text, text))
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be a dtype or its name, such as 'bfloat16' or 'float8_e4m3fn', got {value!r}")


def dtype_name(dtype: Any) -> str:
    """The name that NumPy and ml_dtypes give a dtype.

    Parameters
    ----------
    dtype : dtype or str
        Of NumPy, CuPy, JAX, PyTorch or another array library.

    Examples
    --------
    >>> cuquant.testing.dtype_name(np.float16)
    'float16'
    """
    return as_dtype(dtype, "dtype").name
