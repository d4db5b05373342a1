"""`Quantized.reshape`: a view with its axes regrouped, wherever every value keeps its scale."""

from math import prod
from typing import Any, TypeVar

import numpy as np

from .._backends.base import Addressable
from .._formats.layouts import LAYOUTS
from .._formats.schemes import scales_shape
from .._spec import Array, Shape
from . import scales, sharing
from .fields import Fields, backend_of, check_shapes, is_stacked, stored_shape

Q = TypeVar("Q", bound=Fields)


def reshaped(q: Q, shape: Any) -> Q:
    check_shapes(q)
    shape = np.broadcast_to(np.False_, q.shape).reshape(shape).shape  # NumPy checks it, and resolves any -1
    axis = _quantized_axis(q, shape)
    leading = shape[:axis] + shape[axis + 1 :]
    stored = *leading, shape[axis]
    if reason := _why_rows_stay(q):
        rows, new_rows = _rows_of(stored_shape(q)), _rows_of(stored)
        if new_rows != rows:
            raise ValueError(
                f"reshape must keep the axis of {rows} rows, {reason}, got {shape} for {q.shape}"
            )

    shapes = {"codes": (*leading, q.codes.shape[-1])}
    if q.scheme.block is not None:
        shapes["scales"] = LAYOUTS[q.layout].spec(stored, q.scheme).shape
        shapes["zero_points"] = scales_shape(stored, q.scheme.block)
    for name in scales.tensor_names(q.scheme):
        shapes[name] = _tensor_scale_shape(getattr(q, name), q.codes, stored)
    shapes["masked_m"] = stored[:-2]

    result = q._twin()
    result.axis = axis - len(shape)
    for name, new_shape in shapes.items():
        if (array := getattr(q, name)) is not None:
            setattr(result, name, _view(q, array, new_shape))
    return sharing.as_view(result, q)


def _quantized_axis(q: Fields, shape: Shape) -> int:
    """Where the quantized axis stands in the new shape."""
    old = q.axis % q.ndim
    sizes = prod(q.shape[:old]), q.shape[old], prod(q.shape[old + 1 :])
    for axis in reversed(range(len(shape))):
        if (prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])) == sizes:
            return axis
    raise ValueError(
        f"reshape must keep the quantized axis of {q.shape[old]} as it is, got {shape} for {q.shape}: "
        "dequantize first"
    )


def _rows_of(stored: Shape) -> int:
    return stored[-2] if len(stored) > 1 else 1


def _why_rows_stay(q: Fields) -> str | None:
    """What ties the rows of each matrix of codes together, if anything does."""
    if q.scheme.block is not None and q.scheme.block[0] != 1:
        return "which blocks span"
    if q.masked_m is not None:
        return "which masked_m counts"
    return "whose scales lie in tiles" if LAYOUTS[q.layout].is_tiled else None


def _tensor_scale_shape(scale: Array, codes: Array, stored: Shape) -> Shape:
    """In a stack, the new first axes that stand for those along which the scale differs."""
    if scale.size == 1 or not is_stacked(scale, codes):
        return ()
    for rank in range(1, len(stored) - 1):
        if prod(stored[:rank]) == scale.size:
            return stored[:rank]
    raise ValueError(
        f"reshape must keep apart the {scale.size} parts that have tensor scales of their own, each in "
        f"whole matrices, got codes of {stored} values"
    )


def _view(q: Fields, array: Array, shape: Shape) -> Array:
    view, backend = array.reshape(shape), backend_of(q)
    if isinstance(backend, Addressable) and array.size and backend.address(view) != backend.address(array):
        raise ValueError(
            f"reshape cannot view an array of shape {array.shape} and strides {array.strides} as {shape}: "
            "reshape a copy.deepcopy of it, with its scales in the 'row' layout"
        )
    return view
