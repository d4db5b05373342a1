"""Moves test data between the host and the GPU."""

import re
from typing import Any

import numpy as np

from .._backends.host import HOST
from .._spec import VECTOR_BYTES, Array, DType, Spec
from ._arguments import on_host
from ._dtypes import BFLOAT16, as_dtype
from ._target import is_interpreter

_POISON = 0xFF  # NaN in the usual float formats


def to_device(x: Array, device: str = "cuda", dst_type: Any = None) -> Array:
    """Copy an array to a GPU, as a CuPy array. Under the interpreter the copy is always a NumPy array.

    A NumPy view keeps its strides and its address modulo 16, unless its values are converted. The bytes
    between its elements are 0xff, so that a kernel that reads there meets NaN.

    Parameters
    ----------
    x : array
    device : str
        "cuda" for the current GPU, "cuda:1" for another, or "cpu" for NumPy.
    dst_type : dtype or str, optional
        A float8 dtype reinterprets the bytes of int8 or uint8 codes. Any other converts the values.

    Examples
    --------
    >>> columns = np.zeros((4, 64), np.float32)[:, 1:33]
    >>> cuquant.testing.to_device(columns).strides
    (256, 4)
    >>> print(cuquant.testing.to_device(np.array([56, 64], np.int8), dst_type="float8_e4m3fn"))
    [1 2]
    """
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:[0-9]+)?", device):
        error = ValueError if isinstance(device, str) else TypeError
        raise error(f"device must be 'cuda', 'cuda:<index>' or 'cpu', got {device!r}")
    host = on_host(x, "x")
    if dst_type is not None:
        host = _converted(host, as_dtype(dst_type, "dst_type"))
    if host.dtype.kind in "OSUMm":
        raise TypeError(f"x must hold numbers or booleans, got dtype {host.dtype}")

    spec = HOST.spec(host) if host.size else Spec.dense(host.shape, host.dtype)
    low, high = spec.extent
    offset = (spec.misalignment + low) % VECTOR_BYTES - low
    # Nothing follows the last element, so that a sanitizer sees an overrun of one byte.
    memory = _aligned_poison(offset + high)
    copy = np.ndarray(spec.shape, spec.dtype, memory, offset, spec.strides)
    copy[...] = host
    return copy if device == "cpu" or is_interpreter() else _upload(memory, offset, spec, device)


def to_numpy(x: Array) -> np.ndarray[Any, Any]:
    """Bring an array to the host, widening bfloat16 to float32. `cuquant.to_numpy` keeps every dtype.

    Examples
    --------
    >>> x = cuquant.testing.to_device(np.ones(2), dst_type="bfloat16")
    >>> cuquant.testing.to_numpy(x)
    array([1., 1.], dtype=float32)
    """
    host = on_host(x, "x")
    return host.astype(np.float32) if host.dtype == BFLOAT16 else host


def _converted(host: Array, dtype: DType) -> Array:
    if not dtype.name.startswith("float8"):
        return host.astype(dtype, copy=False)
    if host.dtype not in (np.int8, np.uint8, dtype):
        raise TypeError(
            f"x must be int8 or uint8 codes, which dst_type {dtype} reinterprets, got dtype {host.dtype}"
        )
    return host.view(dtype)


def _aligned_poison(size: int) -> Array:
    memory = np.full(size + VECTOR_BYTES, _POISON, np.uint8)
    return memory[-memory.ctypes.data % VECTOR_BYTES :][:size]


def _upload(memory: Array, offset: int, spec: Spec, device: str) -> Array:
    import cupy

    from .._backends import float8

    index = cupy.cuda.runtime.getDevice() if device == "cuda" else int(device.removeprefix("cuda:"))
    if index >= (count := cupy.cuda.runtime.getDeviceCount()):
        raise ValueError(f"device must be a visible GPU, 'cuda:0' to 'cuda:{count - 1}', got {device!r}")
    stored = np.uint8 if float8.is_float8(spec.dtype) else spec.dtype
    with cupy.cuda.Device(index):
        if spec.size:
            array = cupy.ndarray(spec.shape, stored, cupy.asarray(memory).data + offset, spec.strides)
        else:
            array = cupy.ndarray(spec.shape, stored)
        return float8.typed(array, spec.dtype)
