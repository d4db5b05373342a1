"""CuPy arrays of float8. CuPy can label bytes with these dtypes, but cannot copy or convert them."""

from typing import Any

import cupy
import numpy as np

from .._spec import Array, DType


def is_float8(dtype: DType) -> bool:
    return dtype.type.__name__.startswith("float8")


_view = cupy.ndarray.view


def typed(array: Array, dtype: DType) -> Array:
    """A view of `array` as `dtype`, in the class that handles it."""
    return _view(array, dtype, Float8Array if is_float8(dtype) else cupy.ndarray)


def untyped(array: Array) -> Array:
    """A view of a float8 array's bytes. Any other array stays as it is."""
    return _view(array, np.uint8, cupy.ndarray) if is_float8(array.dtype) else array


def upload(host: np.ndarray[Any, Any]) -> Array:
    return typed(cupy.asarray(host.view(np.uint8) if is_float8(host.dtype) else host), host.dtype)


def _on_bytes(name: str) -> Any:
    """A method that only moves elements, so that it can work on their bytes."""

    def method(self: Array, *args: Any, **kwargs: Any) -> Array:
        return typed(getattr(untyped(self), name)(*args, **kwargs), self.dtype)

    method.__name__ = name
    return method


class Float8Array(cupy.ndarray):  # type: ignore[misc]
    """Indexing, copying and conversion work. For arithmetic, call `astype` first."""

    __getitem__ = _on_bytes("__getitem__")
    copy = _on_bytes("copy")
    flatten = _on_bytes("flatten")
    ravel = _on_bytes("ravel")
    reshape = _on_bytes("reshape")

    def __setitem__(self, index: Any, values: Any) -> None:
        if not isinstance(values, cupy.ndarray):
            values = upload(np.asarray(values, self.dtype))
        if values.dtype != self.dtype:
            raise TypeError(f"values must have dtype {self.dtype}, got {values.dtype}: quantize them first")
        untyped(self)[index] = untyped(values)

    def view(self, dtype: Any = None, type: Any = None) -> Array:
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        return typed(self, dtype) if type is None else _view(self, dtype, type)

    def get(self, stream: Any = None, order: str = "C", out: Any = None, blocking: bool = True) -> Any:
        if out is not None and out.dtype != self.dtype:
            raise TypeError(f"out must have dtype {self.dtype}, got {out.dtype}")
        host = untyped(self).get(stream, order, None if out is None else out.view(np.uint8), blocking)
        return host.view(self.dtype) if out is None else out

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True) -> Array:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return typed(untyped(self).astype(np.uint8, order, copy=copy), dtype)
        with np.errstate(all="ignore"), self.device:
            table = upload(np.arange(256, dtype=np.uint8).view(self.dtype).astype(np.float32).astype(dtype))
            values = untyped(table).take(untyped(self))
            return typed(values if order in "KAC" else values.copy(order), dtype)

    def __repr__(self) -> str:
        return repr(self.get())

    def __str__(self) -> str:
        return str(self.get())

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy()

    def __reduce__(self) -> Any:
        return upload, (self.get(),)
