"""Multiplies plain matrices through cuBLASLt, where that is installed.

CuPy's own wrappers of cuBLAS refuse to run while a graph is captured. cuBLASLt takes its stream and its
workspace with each call, so it is captured as any launch is.
"""

import ctypes
import threading
import weakref
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

import cupy
from cuda import pathfinder

from .._launch import LibraryProduct, Matrix
from .._spec import VECTOR_BYTES

_OLDEST_VERSION = 120800  # the first that has kernels for Blackwell
_MOST_WORKSPACE_BYTES = 32 << 20  # as NVIDIA recommends

# The values of cuBLASLt's enumerations.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_IN_FLOAT32 = 68
_TRANSPOSE_A, _EPILOGUE, _BIAS_POINTER = 3, 7, 8  # attributes of a product
_TRANSPOSED, _ADD_BIAS = 1, 4  # values of the first two
_WORKSPACE_LIMIT, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)  # attributes of a preference
_REDUCE_IN_COMPUTE_TYPE = 2


class _Choice(ctypes.Structure):
    """A cublasLtMatmulHeuristicResult_t."""

    _fields_ = (("algorithm", c_uint64 * 8), ("workspace_bytes", c_size_t), ("unused", c_int32 * 6))


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    library.cublasLtGetStatusString.restype = ctypes.c_char_p
    return library


def version() -> int:
    """The installed version, as in 120800 for 12.8, or 0 if there is none."""
    try:
        return int(_library().cublasLtGetVersion())
    except (RuntimeError, OSError):
        return 0


def is_usable() -> bool:
    return version() >= _OLDEST_VERSION


def _call(function: str, *arguments: Any) -> None:
    library = _library()
    if status := getattr(library, f"cublasLt{function}")(*arguments):
        raise RuntimeError(f"cublasLt{function} failed: {library.cublasLtGetStatusString(status).decode()}")


@cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    with cupy.cuda.Device(device):
        _call("Create", byref(handle))
    return handle


class _Descriptor:
    """One of cuBLASLt's opaque objects. Its `kind` begins the names of its functions."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._kind = kind
        self._as_parameter_ = c_void_p()  # what ctypes passes for this object
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", self._as_parameter_)

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _transposed_layout(matrix: Matrix) -> _Descriptor:
    """cuBLAS stores a matrix by columns, so it sees the transpose of each of ours."""
    sizes = c_uint64(matrix.cols), c_uint64(matrix.rows), c_int64(matrix.pitch)
    return _Descriptor("MatrixLayout", _DATA_TYPES[matrix.dtype.name], *sizes)


class Multiplier:
    """The launcher of one product, which cuBLAS computes as ``out.T = b @ a.T``."""

    def __init__(self, product: LibraryProduct, device: int) -> None:
        self._product, self._handle = product, _handle(device)
        self._layouts = [_transposed_layout(matrix) for matrix in (product.b, product.a, product.out)]
        self._operation = _Descriptor("MatmulDesc", _COMPUTE_IN_FLOAT32, _DATA_TYPES["float32"])
        self._operation.set(_TRANSPOSE_A, c_int32(_TRANSPOSED))
        if product.bias:
            self._operation.set(_EPILOGUE, c_uint32(_ADD_BIAS))
            self._operation.set(_BIAS_POINTER, c_void_p(VECTOR_BYTES))  # as aligned as any that will come
        self._choice = self._choose()
        self._launching = threading.Lock()  # the operation holds the address of a call's bias

    def __call__(self, addresses: list[int], stream: Any) -> None:
        product, (b_layout, a_layout, out_layout) = self._product, self._layouts
        a, b, out = (c_void_p(addresses[matrix.slot]) for matrix in (product.a, product.b, product.out))
        workspace_bytes = self._choice.workspace_bytes
        workspace = cupy.cuda.alloc(workspace_bytes)
        with self._launching:
            if product.bias:
                self._operation.set(_BIAS_POINTER, c_void_p(addresses[product.bias.slot]))
            _call(
                "Matmul",
                *(self._handle, self._operation),
                *(byref(c_float(1)), b, b_layout, a, a_layout),
                *(byref(c_float(0)), out, out_layout),  # the old contents of out count for nothing
                *(out, out_layout),
                *(self._choice.algorithm, c_void_p(workspace.ptr), c_size_t(workspace_bytes)),
                c_void_p(stream.ptr),
            )

    def _choose(self) -> _Choice:
        """Ask for the fastest algorithm that adds the parts of a split sum in float32, in a fixed order."""
        preference = _Descriptor("MatmulPreference")
        preference.set(_WORKSPACE_LIMIT, c_uint64(_MOST_WORKSPACE_BYTES))
        preference.set(_REDUCTIONS, c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        for alignment in _ALIGNMENTS:
            preference.set(alignment, c_uint32(VECTOR_BYTES))
        choice, count = _Choice(), c_int32()
        layouts = *self._layouts, self._layouts[-1]
        question = self._handle, self._operation, *layouts, preference
        _call("MatmulAlgoGetHeuristic", *question, 1, byref(choice), byref(count))
        if not count.value:
            raise RuntimeError(f"cuBLAS {version()} has no algorithm for {self._product}")
        return choice
