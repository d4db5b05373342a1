"""`axis=`: operations work along the last axis, so another is moved there and back."""

import operator
from typing import Any

from .. import _backends
from .._ops import Dequantize, FakeQuantize, Hadamard
from .._ops.base import check_rank
from .._spec import Array, Arrays, DType, Shape


def checked_axis(axis: Any, ndim: int, name: str = "axis") -> int:
    """Check an axis, and count it from the front."""
    try:
        index = operator.index(axis)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {axis!r}") from None
    if ndim == 0:
        raise ValueError(f"{name} needs an array with at least one axis, got shape ()")
    if not -ndim <= index < ndim:
        raise ValueError(f"{name} must be from {-ndim} to {ndim - 1} for an array of rank {ndim}, got {axis}")
    return index % ndim


def to_last(axis: int, ndim: int) -> Shape:
    """The transposition that moves `axis` to the end."""
    axis = checked_axis(axis, ndim)
    return (*range(axis), *range(axis + 1, ndim), axis)


def inverse(order: Shape) -> Shape:
    """The transposition that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def moved_last(array: Array, axis: int, name: str) -> tuple[Array, Shape | None]:
    """A view with `axis` last, and the transposition that undoes that, or None if it was last."""
    _backends.backend_of(array, name)
    check_rank(array, name)
    if checked_axis(axis, array.ndim) == array.ndim - 1:
        return array, None
    order = to_last(axis, array.ndim)
    return array.transpose(order), inverse(order)


def check_out_dtype(out: Array, dtype: DType) -> None:
    _backends.backend_of(out, "out")
    if out.dtype != dtype:
        raise TypeError(f"out must have dtype {dtype}, or dtype= must name its own, got {out.dtype}")


def run_and_move_back(
    operation: Dequantize | FakeQuantize | Hadamard, inputs: Arrays, out: Array | None
) -> Array:
    """Run an operation that has one result, and put that result's axes back in the operation's `order`."""
    order = operation.order
    if out is None:
        (y,) = _backends.run(operation, inputs)
        return y.transpose(order) if order else y
    if order:
        _backends.backend_of(out, "out")
        result = _backends.check(operation, inputs)["out"]
        shape = tuple(result.shape[axis] for axis in order)
        if out.shape != shape:
            raise ValueError(f"out must have shape {shape}, got {out.shape}")
    _backends.run(operation, inputs, {"out": out.transpose(inverse(order)) if order else out})
    return out
