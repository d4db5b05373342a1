"""Joining `Quantized` arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import _backends
from .._backends.base import Addressable
from .._formats.layouts import LAYOUTS
from .._formats.schemes import element_of
from .._spec import Array
from . import scales
from .axes import checked_axis, to_last
from .fields import backend_of, check_shapes, is_stacked, per_matrix, stored_shape
from .quantized import Quantized


def concatenate(parts: Iterable[Quantized], axis: int = 0) -> Quantized:
    """Join quantized arrays along one of their axes, with no rounding.

    Parameters
    ----------
    parts : sequence of Quantized
        With one scheme, rotation, dtype and quantized axis. Each must start on a block's boundary. A scale
        that spans `axis` must be equal in all, and comparing it waits for a GPU.
    axis : int

    Returns
    -------
    Quantized
        In the first part's layout. Along a leading axis, each matrix keeps its own tensor scale.

    Examples
    --------
    >>> q, k = (cuquant.quantize(np.ones((rows, 128), np.float32)) for rows in (4, 2))
    >>> cuquant.concatenate([q, k]).shape
    (6, 128)
    """
    parts = _checked(parts)
    first, axis = parts[0], checked_axis(axis, parts[0].ndim)
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
        raise ValueError(f"parts must differ along axis {axis} only, got {[part.shape for part in parts]}")
    with backend_of(first).current():
        return _joined(parts, to_last(first.axis, first.ndim).index(axis) - first.ndim)


def stack(parts: Iterable[Quantized]) -> Quantized:
    """Join quantized arrays of one shape along a new first axis, with no rounding.

    Parameters
    ----------
    parts : sequence of Quantized
        With one scheme, rotation, dtype and quantized axis.

    Returns
    -------
    Quantized
        In the first part's layout. Each matrix keeps its own tensor or whole-array scale.

    Examples
    --------
    >>> experts = [cuquant.quantize(np.full((4, 16), size, np.float32), "fp8_tensor") for size in (448, 896)]
    >>> cuquant.stack(experts).scales
    array([1., 2.], dtype=float32)
    """
    parts = _checked(parts)
    if len({part.shape for part in parts}) > 1:
        raise ValueError(f"parts must have one shape, got {[part.shape for part in parts]}")
    with backend_of(parts[0]).current():
        return _joined([*map(_with_first_axis, parts)], -1 - parts[0].ndim)


def _checked(parts: Iterable[Quantized]) -> list[Quantized]:
    parts = [*parts]
    if not parts:
        raise ValueError("parts must not be empty")
    for part in parts:
        if not isinstance(part, Quantized):
            raise TypeError(f"parts must all be Quantized, got {type(part).__name__}")
        check_shapes(part)
    expected = _traits(parts[0])
    for part in parts[1:]:
        for name, found in _traits(part).items():
            if found != expected[name]:
                raise ValueError(f"parts must have one {name}, got {expected[name]} and {found}")
    return parts


def _traits(q: Quantized) -> dict[str, Any]:
    """What all the parts must have in common, by the names that messages use."""
    return {
        "scheme": q.scheme,
        "rotation": q.rotation,
        "dtype": q.dtype,
        "rank": q.ndim,
        "quantized axis": q.axis % q.ndim,
        "library and device": backend_of(q),
    }


def _with_first_axis(q: Quantized) -> Quantized:
    """`q` as a stack of one."""
    result, is_vector = q._twin(), q.ndim == 1
    result.codes, result.axis = q.codes[None], q.axis % q.ndim - q.ndim
    if q.scheme.block:
        # A vector's tiles are those of one row already.
        result.scales = q.scales if is_vector and LAYOUTS[q.layout].is_tiled else q.scales[None]
        result.zero_points = None if q.zero_points is None else q.zero_points[None]
        if is_vector:
            result.scheme = replace(q.scheme, block=(1, q.scheme.block[1]))
    if not is_vector:
        for name in scales.tensor_names(q.scheme):
            setattr(result, name, per_matrix(getattr(q, name), q.codes)[None])
    if q.masked_m is not None:
        result.masked_m = q.masked_m[None]
    return result


def _joined(parts: Sequence[Quantized], axis: int) -> Quantized:
    """Join along an axis of the codes, counted from the back."""
    first = parts[0]
    side = scales.block_sides(first)[axis]
    _check_boundaries(parts, axis, side or 1)
    result = first._twin()
    if any(part.masked_m is not None for part in parts):
        if axis >= -2:
            raise ValueError("masked arrays can be joined along their experts only: counts are of whole rows")
        result.masked_m = backend_of(first).xp.concatenate([_counts(part) for part in parts], axis + 2)
    _join_tensor_scales(parts, axis, result)
    result.codes = _concatenated([part.codes for part in parts], axis)
    result._odd = any(part._odd for part in parts)
    if first.scheme.block is None:
        return result

    def of_blocks(arrays: list[Array], noun: str) -> Array:
        return _concatenated(arrays, axis) if side else _common(arrays, f"block's {noun}")

    result.scales = scales.laid_out(of_blocks([scales.by_rows(part) for part in parts], "scale"), result)
    if first.zero_points is not None:
        result.zero_points = of_blocks([part.zero_points for part in parts], "zero point")
    return result


def _join_tensor_scales(parts: Sequence[Quantized], axis: int, result: Quantized) -> None:
    """Along a leading axis each matrix keeps its own. Along the others they must be equal."""
    names, joins_matrices = scales.tensor_names(result.scheme), axis < -2
    fields = {name: [getattr(part, name) for part in parts] for name in names}
    are_distinct = any(array is not arrays[0] for arrays in fields.values() for array in arrays)
    codes = [part.codes for part in parts]
    for name, arrays in fields.items():
        by_matrix = (joins_matrices and are_distinct) or any(map(is_stacked, arrays, codes))
        if by_matrix:
            arrays = [*map(per_matrix, arrays, codes)]
        if by_matrix and joins_matrices:
            setattr(result, name, _concatenated(arrays, axis + 2))
        else:
            setattr(
                result,
                name,
                _common(arrays, "tensor zero point" if name == "zero_points" else "tensor scale"),
            )


def _check_boundaries(parts: Sequence[Quantized], axis: int, side: int) -> None:
    per_byte = element_of(parts[0].scheme).per_byte if axis == -1 else 1
    start = 0
    for part in parts:
        size = stored_shape(part)[axis]
        if size and start % side:
            raise ValueError(f"a part must not start inside a block of {side}, got one at {start}")
        if size and start % per_byte:
            raise ValueError(f"a part must not start inside a byte of 4-bit codes, got one at {start}")
        start += size


def _counts(q: Quantized) -> Array:
    """Its `masked_m`, which without a mask counts every row."""
    if q.masked_m is not None:
        return q.masked_m
    return backend_of(q).xp.full(q.codes.shape[:-2], q.codes.shape[-2], np.int32)


def _concatenated(arrays: Sequence[Array], axis: int) -> Array:
    backend = _backends.backend_of(arrays[0], "parts")
    return backend.typed(backend.xp.concatenate([*map(scales.bits, arrays)], axis), arrays[0].dtype)


def _common(arrays: Sequence[Array], noun: str) -> Array:
    """The scales or zero points that all the parts have."""
    for other in arrays[1:]:
        scales.check_equal(arrays[0], other, f"the parts would share a {noun}")
    is_writable = isinstance(_backends.backend_of(arrays[0], "parts"), Addressable)
    return arrays[0].copy() if is_writable else arrays[0]
