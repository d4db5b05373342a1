"""From each block's largest magnitude to its scale, and to what multiplies its values."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from .._formats.dtypes import BFLOAT16, E4M3, E8M0, FLOAT16, ZERO_POINT
from .._formats.schemes import Scheme, element_of, rule_of, spans_matrix
from .._spec import Array, DType
from .floats import as_is, ceil_to_pow2, divide, magnitude_bits

Scales: TypeAlias = tuple[Array, Array]  # and their inverses

_ONE, _NAN, _SMALLEST_NORMAL = np.float32(1), np.float32(np.nan), np.float32(2**-126)
_MIDDLE_CODE = np.uint8(8)  # of uint4


class _Blocks(NamedTuple):
    amax: Array
    finite: Array
    largest_code: float
    ideal: Array  # the scale that takes amax, or a floor under it, to the largest code
    tensor_scale: Array | None


def _plain(xp: Any, blocks: _Blocks, scales: Array) -> Scales:
    scales = xp.where(blocks.finite, scales, _NAN)
    return scales, divide(xp, _ONE, scales)


def _float32(xp: Any, blocks: _Blocks) -> Scales:
    return _plain(xp, blocks, xp.maximum(blocks.ideal, _SMALLEST_NORMAL))


def _rounded(dtype: DType, least: float, xp: Any, blocks: _Blocks) -> Scales:
    scales = xp.clip(blocks.ideal, np.float32(least), np.float32(ml_dtypes.finfo(dtype).max))
    scales = as_is(xp, xp.where(blocks.finite, scales, _NAN).astype(dtype))
    return scales, divide(xp, _ONE, scales.astype(np.float32))


def _pow2(xp: Any, blocks: _Blocks) -> Scales:
    return _plain(xp, blocks, ceil_to_pow2(xp, xp.maximum(blocks.ideal, _SMALLEST_NORMAL)))


def _from_exponents(xp: Any, blocks: _Blocks, exponents: Array) -> Scales:
    inverses = xp.where(blocks.finite, ((254 - exponents) << 23).view(np.float32), _NAN)
    return xp.where(blocks.finite, exponents, 255).astype(np.uint8).view(E8M0), inverses


def _mx(xp: Any, blocks: _Blocks) -> Scales:
    emax = int(math.log2(blocks.largest_code))
    return _from_exponents(xp, blocks, xp.maximum(magnitude_bits(blocks.amax) >> 23, emax) - emax)


def _mx_up(xp: Any, blocks: _Blocks) -> Scales:
    exponents = magnitude_bits(ceil_to_pow2(xp, blocks.ideal)) >> 23
    return _from_exponents(xp, blocks, xp.where(blocks.ideal > np.float32(2**-127), exponents, 0))


def _nvfp4(xp: Any, blocks: _Blocks) -> Scales:
    scales = xp.clip(divide(xp, blocks.ideal, blocks.tensor_scale), np.float32(2**-6), np.float32(448))
    scales = as_is(xp, xp.where(blocks.finite, scales, _NAN).astype(E4M3))
    return scales, divide(xp, divide(xp, _ONE, blocks.tensor_scale), scales.astype(np.float32))


_RULES: dict[str, Callable[[Any, _Blocks], Scales]] = {
    "float32": _float32,
    "bfloat16": partial(_rounded, BFLOAT16, 2**-126),
    "float16": partial(_rounded, FLOAT16, 2**-24),
    "pow2": _pow2,
    "mx": _mx,
    "mx_up": _mx_up,
    "nvfp4": _nvfp4,
}


class Scaling(NamedTuple):
    """What was chosen for each block, and any scale above all of those."""

    scales: Array
    inverses: Array  # what the values are multiplied by
    zero_points: Array | None = None
    tensor_scale: Array | None = None


def scaling_for(xp: Any, extents: Array, scheme: Scheme, floor: float, tensor_scale: Array | None) -> Scaling:
    """Choose each block's scale from its `casts.extents`."""
    element, finite = element_of(scheme), xp.isfinite(extents).all(0)
    shares = xp.maximum(extents, np.float32(floor)) * np.float32(1 / element.max)
    ideal = xp.maximum(shares, np.float32(0)).sum(0)  # the maximum keeps XLA from fusing a multiply-add
    scales, inverses = _RULES[scheme.scale](xp, _Blocks(extents[0], finite, element.max, ideal, tensor_scale))
    zero_points = None
    if element.has_zero_point:
        steps_below_zero = xp.clip(xp.rint(extents[1] * inverses), *element.bounds)
        zero_points = xp.where(finite, steps_below_zero, 0).astype(ZERO_POINT)
    scaling = Scaling(scales, inverses, zero_points, tensor_scale)
    if spans_matrix(scheme.block) and floor == 0:
        return _unit_for_zeros(xp, scaling, (magnitude_bits(extents) == 0).all(0))
    return scaling


def _unit_for_zeros(xp: Any, scaling: Scaling, is_zero: Array) -> Scaling:
    """A cache is made of zeros and keeps its scale, so that must suit other values."""
    scales, inverses, zero_points, _ = scaling
    return Scaling(
        xp.where(is_zero, _ONE.astype(scales.dtype), scales),
        xp.where(is_zero, _ONE, inverses),
        None if zero_points is None else xp.where(is_zero, _MIDDLE_CODE, zero_points),
    )


def tensor_scale_for(xp: Any, amax: Array, scheme: Scheme) -> Array:
    """The scale that takes the largest magnitude to the largest code times the largest block scale."""
    rule = rule_of(scheme)
    largest = element_of(scheme).max * float(ml_dtypes.finfo(rule.dtype).max)
    scale = xp.maximum(amax * np.float32(1 / largest), np.float32(2.0**rule.least_exponent))
    return xp.where(magnitude_bits(amax) == 0, _ONE, scale)  # as in `_unit_for_zeros`


def valid_or_nan(xp: Any, scale: Array) -> Array:
    """A given scale that cannot be refused, because it lies on a device, shows as NaN if it is bad."""
    bits = scale.view(np.int32)  # XLA would flush a subnormal before it compares
    return xp.where((bits > 0) & xp.isfinite(scale), scale, _NAN)
