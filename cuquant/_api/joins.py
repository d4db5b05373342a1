"""Joining `Quantized` arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from .. import _backends
from .._backends.base import Addressable, Backend
from .._formats.layouts import LAYOUTS
from .._formats.schemes import element_of
from .._spec import Array
from . import scales
from .axes import checked_axis, to_last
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
    backend = _backends.backend_of(first.codes, "codes")
    with backend.current():
        return _joined(backend, parts, to_last(first.axis, first.ndim).index(axis) - first.ndim)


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
    backend = _backends.backend_of(parts[0].codes, "codes")
    with backend.current():
        return _joined(backend, [*map(_with_first_axis, parts)], -1 - parts[0].ndim)


def _checked(parts: Iterable[Quantized]) -> list[Quantized]:
    parts = [*parts]
    if strays := [type(part).__name__ for part in parts if not isinstance(part, Quantized)]:
        raise TypeError(f"parts must all be Quantized, got {strays[0]}")
    if not parts:
        raise ValueError("parts must not be empty")
    for part in parts:
        scales.check_shapes(part)
    for facts in zip(*(_facts(part).items() for part in parts), strict=True):
        if other := next((fact for fact in facts if fact != facts[0]), None):
            raise ValueError(f"parts must have one {other[0]}, got {facts[0][1]} and {other[1]}")
    return parts


def _facts(q: Quantized) -> dict[str, Any]:
    place = _backends.backend_of(q.codes, "codes")
    facts = {"scheme": q.scheme, "rotation": q.rotation, "dtype": q.dtype, "rank": q.ndim}
    return facts | {"quantized axis": q.axis % q.ndim, "library and device": place}


def _with_first_axis(q: Quantized) -> Quantized:
    result, block = q.__copy__(), q.scheme.block
    result.codes, result.axis = q.codes[None], q.axis % q.ndim - q.ndim
    if block:
        result.scales = q.scales[None]
        result.zero_points = None if q.zero_points is None else q.zero_points[None]
        result.scheme = replace(q.scheme, block=(1, block[1])) if q.ndim == 1 else q.scheme
        if q.ndim == 1 and LAYOUTS[q.layout].is_tiled:  # a vector's tiles are those of one row
            result.scales = q.scales
    for name in scales.tensor_names(q.scheme) if q.ndim > 1 else ():
        setattr(result, name, scales.per_matrix(getattr(q, name), q.codes)[None])
    if q.masked_m is not None:
        result.masked_m = q.masked_m[None]
    return result


def _joined(backend: Backend, parts: Sequence[Quantized], axis: int) -> Quantized:
    """`axis` is one of the codes', counted from the back."""
    first, xp = parts[0], backend.xp
    side = scales.sides_of(first)[axis]
    _check_boundaries(parts, axis, side or 1)

    def join(arrays: Sequence[Array], axis: int) -> Array:
        return backend.typed(xp.concatenate([*map(scales.bits, arrays)], axis), arrays[0].dtype)

    result = first.__copy__()
    result._shares_blocks = result._shares_tensor_scale = False
    if any(part.masked_m is not None for part in parts):
        if axis >= -2:
            raise ValueError("masked arrays can be joined along their experts only: counts are of whole rows")
        result.masked_m = xp.concatenate([_counts(xp, part) for part in parts], axis + 2)
    names, codes = scales.tensor_names(first.scheme), [part.codes for part in parts]
    apart = axis < -2 and any(getattr(p, name) is not getattr(first, name) for p in parts for name in names)
    for name in names:
        each = [getattr(part, name) for part in parts]
        if stacked := apart or any(map(scales.is_stacked, each, codes)):
            each = [*map(scales.per_matrix, each, codes)]
        scale = join(each, axis + 2) if stacked and axis < -2 else _shared(backend, each, "tensor", name)
        setattr(result, name, scale)
    result.codes = join(codes, axis)
    result._odd = any(part._odd for part in parts)
    if first.scheme.block:
        each = [*map(scales.by_rows, parts)]
        by_rows = join(each, axis) if side else _shared(backend, each, "block's", "scales")
        result.scales = scales.laid_out(by_rows, LAYOUTS[first.layout], scales.shape_of(result), first.scheme)
        if first.zero_points is not None:
            each = [part.zero_points for part in parts]
            result.zero_points = (
                join(each, axis) if side else _shared(backend, each, "block's", "zero_points")
            )
    return result


def _check_boundaries(parts: Sequence[Quantized], axis: int, side: int) -> None:
    sizes, per_byte = [scales.shape_of(part)[axis] for part in parts], element_of(parts[0].scheme).per_byte
    for start in (start for start, size in zip(accumulate(sizes), sizes[1:], strict=False) if size):
        if start % side:
            raise ValueError(f"a part must not start inside a block of {side}, got one at {start}")
        if axis == -1 and start % per_byte:
            raise ValueError(f"a part must not start inside a byte of 4-bit codes, got one at {start}")


def _counts(xp: Any, q: Quantized) -> Array:
    return xp.full(q.codes.shape[:-2], q.codes.shape[-2], np.int32) if q.masked_m is None else q.masked_m


def _shared(backend: Backend, each: Sequence[Array], kind: str, name: str) -> Array:
    """The scales or zero points that all the parts have."""
    noun = "zero point" if name == "zero_points" else "scale"
    for other in each[1:]:
        scales.check_equal(each[0], other, f"the parts would share a {kind} {noun}")
    return each[0].copy() if isinstance(backend, Addressable) else each[0]
