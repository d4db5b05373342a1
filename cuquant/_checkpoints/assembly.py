"""From a weight as its file has it to a `Quantized` or, where none can hold it, to its values."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._api.quantize import dequantize
from .._api.quantized import Quantized
from .._api.scales import as_float32
from .._formats.dtypes import E8M0
from .._formats.schemes import BLOCK_SIDES, Scheme, widest_side
from .._integers import align, ceil_div
from .._spec import Array, DType, Shape
from .formats.base import Scaling, Weight

_ROWS = max(BLOCK_SIDES)  # that a slab has a multiple of
_SLAB = 1 << 24  # values that are dequantized at a time


def whole(weight: Weight, xp: Any, dtype: DType) -> Quantized | Array:
    scaling = weight.scaling(xp)
    if _is_held(scaling, weight.shape):
        return next(_slabs(weight, scaling, xp, dtype, math.prod(weight.shape)))
    return xp.concatenate(list(_slabs(weight, scaling, xp, dtype, _SLAB)))


def slabs(weight: Weight, xp: Any, dtype: DType, size: int) -> Iterator[Array]:
    """Its values, about `size` at a time along the first axis, in whole blocks of any scheme."""
    for slab in _slabs(weight, weight.scaling(xp), xp, dtype, size):
        yield dequantize(slab) if isinstance(slab, Quantized) else slab


def _slabs(weight: Weight, scaling: Scaling, xp: Any, dtype: DType, size: int) -> Iterator[Quantized | Array]:
    step, height = (
        ceil_div(size, math.prod(weight.shape[1:])),
        1,
    )  # of the first axis: in a slab, and in a block
    if len(weight.shape) == 2:
        height = (scaling.block and scaling.block[0]) or 0
        step = align(step, math.lcm(_ROWS, height or 1))
    build = _quantized if _is_held(scaling, weight.shape) else _values
    for number, codes in enumerate(weight.codes(xp, step)):
        is_cut = height and step < weight.shape[0]
        own = _rows(scaling, number * step // height, step // height) if is_cut else scaling
        codes = codes ^ 0x88 if scaling.element == "int4" else codes
        slab = build(xp, codes, own, (len(codes), *weight.shape[1:]), dtype)
        yield _swapped(slab) if weight.transposed else slab


def _rows(scaling: Scaling, start: int, count: int) -> Scaling:
    rows, zeros = slice(start, start + count), scaling.zero_points
    return scaling._replace(scales=scaling.scales[rows], zero_points=None if zeros is None else zeros[rows])


def _swapped(slab: Quantized | Array) -> Quantized | Array:
    return slab.mT if isinstance(slab, Quantized) else slab.swapaxes(-1, -2)


def _side(side: int | None) -> int | None:
    """A scheme's, into which a file's blocks divide."""
    return side and widest_side(side)


def _is_held(scaling: Scaling, shape: Shape) -> bool:
    cols, groups = (scaling.block or (None, None))[1], scaling.groups
    in_order = groups is None or (groups == np.arange(shape[-1]) // (cols or shape[-1])).all()
    return in_order and _side(cols) != 1 and (scaling.zero_points is None or scaling.element == "uint4")


def _spread(array: Array, scaling: Scaling, shape: Shape, sides: tuple[int | None, int | None]) -> Array:
    """From one for each of the file's blocks to one for each of these, which are no larger."""
    rows, cols = scaling.block or (None, None)
    if rows and rows != sides[0]:
        array = array[..., np.arange(0, shape[-2], sides[0]) // rows, :]
    if sides[1] == 1 and scaling.groups is not None:
        return array[..., scaling.groups]
    return array[..., np.arange(0, shape[-1], sides[1]) // cols] if cols and cols != sides[1] else array


def _quantized(xp: Any, codes: Array, scaling: Scaling, shape: Shape, dtype: DType) -> Quantized:
    element, block, scales, zero_points, tensor_scale, _ = scaling
    if tensor_scale is not None:
        rule = "nvfp4"
    elif scales.dtype == E8M0 and block == (1, 32) and element != "int8":
        rule = "mx"
    elif element in ("int4", "uint4"):
        rule = scales.dtype.name
    else:  # the tuned products take float32, which holds any of the others
        rule, scales = "float32", as_float32(scales)
    if block:
        block = _side(block[0]), _side(block[1])
        scales, zero_points = (
            a if a is None else _spread(a, scaling, shape, block) for a in (scales, zero_points)
        )
    scheme = Scheme(element, block, rule)
    return Quantized(
        codes,
        scales,
        scheme,
        dtype=dtype,
        tensor_scale=tensor_scale,
        zero_points=zero_points,
        width=shape[-1],
    )


def _values(xp: Any, codes: Array, scaling: Scaling, shape: Shape, dtype: DType) -> Array:
    zero = xp.zeros((), np.uint8) if scaling.element == "uint4" else None
    bare = Scaling(scaling.element, None, xp.ones((), np.float32), zero)
    values = dequantize(_quantized(xp, codes, bare, shape, dtype), np.float32)
    if scaling.zero_points is not None:
        values = values - _spread(scaling.zero_points.astype(np.float32), scaling, shape, (1, 1))
    return (values * _spread(as_float32(scaling.scales), scaling, shape, (1, 1))).astype(dtype)
