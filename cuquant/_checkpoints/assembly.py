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
from .formats.nibbles import SIGN_BITS

_ROWS = max(BLOCK_SIDES)  # that a slab has a multiple of
_SLAB = 1 << 24  # values that are dequantized at a time


def whole(weight: Weight, xp: Any, dtype: DType) -> Quantized | Array:
    scaling = weight.scaling(xp)
    if _is_held(scaling, weight.shape):
        return next(_slabs(weight, scaling, xp, dtype, math.prod(weight.shape)))
    return xp.concatenate(list(_slabs(weight, scaling, xp, dtype, _SLAB)))


def slabs(weight: Weight, xp: Any, dtype: DType, size: int) -> Iterator[Array]:
    """Give its values, about `size` at a time along the first axis, in whole blocks of any scheme."""
    for slab in _slabs(weight, weight.scaling(xp), xp, dtype, size):
        yield dequantize(slab) if isinstance(slab, Quantized) else slab


def _slabs(weight: Weight, scaling: Scaling, xp: Any, dtype: DType, size: int) -> Iterator[Quantized | Array]:
    length, *rest = weight.shape
    step = ceil_div(size, math.prod(rest))
    height: int | None = 1  # of a block along the first axis, which None spans
    if len(weight.shape) == 2:
        height = scaling.block and scaling.block[0]
        # Some rows of a transposed matrix would be some of the model's columns, which are not in C order.
        step = align(length if weight.transposed else step, math.lcm(_ROWS, height or 1))
    build = _quantized if _is_held(scaling, weight.shape) else _values
    for number, codes in enumerate(weight.codes(xp, step)):
        own = scaling
        if height and step < length:
            own = _cut(scaling, slice(number * step // height, (number + 1) * step // height))
        if scaling.element == "int4":
            codes = codes ^ SIGN_BITS
        slab = build(xp, codes, own, (len(codes), *rest), dtype)
        yield _swapped(slab) if weight.transposed else slab


def _cut(scaling: Scaling, blocks: slice) -> Scaling:
    """Keep what belongs to some blocks along the first axis. A scalar belongs to all."""

    def cut(array: Array | None) -> Any:
        return array[blocks] if array is not None and array.ndim else array

    return scaling._replace(
        scales=cut(scaling.scales),
        zero_points=cut(scaling.zero_points),
        tensor_scale=cut(scaling.tensor_scale),
    )


def _swapped(slab: Quantized | Array) -> Quantized | Array:
    return slab.mT if isinstance(slab, Quantized) else slab.swapaxes(-1, -2)


def _side(side: int | None) -> int | None:
    """Find the widest side of a scheme's block into which a side of the file's divides."""
    return side and widest_side(side)


def _is_held(scaling: Scaling, shape: Shape) -> bool:
    """Tell whether a `Quantized` can hold this weight."""
    _, width = scaling.block or (None, None)
    usual_groups = np.arange(shape[-1]) // (width or shape[-1])
    is_in_order = scaling.groups is None or (scaling.groups == usual_groups).all()
    holds_zero_points = scaling.zero_points is None or scaling.element == "uint4"
    return is_in_order and holds_zero_points and _side(width) != 1 and scaling.column_factors is None


def _spread(array: Array, scaling: Scaling, shape: Shape, sides: tuple[int | None, int | None]) -> Array:
    """Go from one for each of the file's blocks to one for each of these, which are no larger."""
    rows, cols = scaling.block or (None, None)
    if rows and rows != sides[0]:
        array = array[..., np.arange(0, shape[-2], sides[0]) // rows, :]
    if sides[1] == 1 and scaling.groups is not None:
        return array[..., scaling.groups]
    if cols and cols != sides[1]:
        return array[..., np.arange(0, shape[-1], sides[1]) // cols]
    return array


def _quantized(xp: Any, codes: Array, scaling: Scaling, shape: Shape, dtype: DType) -> Quantized:
    element, block, scales, zero_points = scaling.element, scaling.block, scaling.scales, scaling.zero_points
    if scaling.tensor_scale is not None:
        rule = "nvfp4"
    elif scales.dtype == E8M0 and block == (1, 32) and element != "int8":
        rule = "mx"
    elif element in ("int4", "uint4"):
        rule = scales.dtype.name
    else:  # the tuned products take float32, which holds any of the others
        rule, scales = "float32", as_float32(scales)
    if block:
        block = _side(block[0]), _side(block[1])
        scales = _spread(scales, scaling, shape, block)
        if zero_points is not None:
            zero_points = _spread(zero_points, scaling, shape, block)
    return Quantized(
        codes,
        scales,
        Scheme(element, block, rule),
        dtype=dtype,
        tensor_scale=scaling.tensor_scale,
        zero_points=zero_points,
        width=shape[-1],
    )


def _values(xp: Any, codes: Array, scaling: Scaling, shape: Shape, dtype: DType) -> Array:
    """Dequantize step by step, in float32."""
    zero = xp.zeros((), np.uint8) if scaling.element == "uint4" else None
    unscaled = Scaling(scaling.element, None, xp.ones((), np.float32), zero)
    values = dequantize(_quantized(xp, codes, unscaled, shape, dtype), np.float32)
    if scaling.zero_points is not None:
        values = values - _spread(scaling.zero_points.astype(np.float32), scaling, shape, (1, 1))
    values = values * _spread(as_float32(scaling.scales), scaling, shape, (1, 1))
    if scaling.tensor_scale is not None:
        values = values * scaling.tensor_scale[..., None, None]
    if scaling.column_factors is not None:
        values = values * scaling.column_factors
    return values.astype(dtype)
