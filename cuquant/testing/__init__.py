"""Checks, data and test decorators for anyone who tests a GPU kernel.

`strategies`, `requires_gpu` and `requires_tma` load on first use, since they need Hypothesis or pytest.
Import them by name: `import *` leaves them out.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ._compare import assert_all_close_or_tiny_diff, assert_close, assert_equal
from ._dtypes import (
    MAX_FINITE_FLOAT8E4B8,
    MAX_FINITE_FLOAT8E4NV,
    MAX_FINITE_FLOAT8E5,
    all_dtypes,
    dtype_name,
    dtypes,
    dtypes_with_bfloat16,
    float8_dtypes,
    float_dtypes,
    int_dtypes,
    integral_dtypes,
    uint_dtypes,
)
from ._emulator.faults import KernelFault
from ._experts import create_per_token_group_quant_test_data
from ._quantized import assert_quantized_equal
from ._random import numpy_random
from ._raw import RawKernel, RawModule
from ._sanitizer import ComputeSanitizerTool, compute_sanitizer
from ._scale import compute_actual_scale
from ._target import get_arch, get_current_target, is_cuda, is_hip, is_interpreter, supports_tma
from ._transfer import to_device, to_numpy

# So that a test ported from Triton changes only its import.
to_triton = to_device
torch_dtype_name = dtype_name
torch_dtypes = all_dtypes
torch_float8_dtypes = float8_dtypes

if TYPE_CHECKING:
    from . import strategies as strategies
    from ._marks import requires_gpu as requires_gpu
    from ._marks import requires_tma as requires_tma
else:

    def __getattr__(name: str) -> object:
        if name == "strategies":
            return import_module(".strategies", __name__)
        if name in ("requires_gpu", "requires_tma"):
            return getattr(import_module("._marks", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# Without the lazy names, so that `import *` needs neither package.
__all__ = [
    "MAX_FINITE_FLOAT8E4B8",
    "MAX_FINITE_FLOAT8E4NV",
    "MAX_FINITE_FLOAT8E5",
    "ComputeSanitizerTool",
    "KernelFault",
    "RawKernel",
    "RawModule",
    "all_dtypes",
    "assert_all_close_or_tiny_diff",
    "assert_close",
    "assert_equal",
    "assert_quantized_equal",
    "compute_actual_scale",
    "compute_sanitizer",
    "create_per_token_group_quant_test_data",
    "dtype_name",
    "dtypes",
    "dtypes_with_bfloat16",
    "float8_dtypes",
    "float_dtypes",
    "get_arch",
    "get_current_target",
    "int_dtypes",
    "integral_dtypes",
    "is_cuda",
    "is_hip",
    "is_interpreter",
    "numpy_random",
    "supports_tma",
    "to_device",
    "to_numpy",
    "to_triton",
    "torch_dtype_name",
    "torch_dtypes",
    "torch_float8_dtypes",
    "uint_dtypes",
]
