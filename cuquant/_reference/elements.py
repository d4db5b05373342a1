"""Between float32 values and codes."""

import operator
from typing import Any

import numpy as np

from .._formats.elements import Element
from .._spec import Array
from .floats import magnitude_bits


def encode(
    xp: Any,
    values: Array,
    element: Element,
    draws: Array | None = None,
    zero_points: Array | None = None,
    singly: bool = False,
) -> Array:
    """Saturate, and round to nearest even or by 16 random bits each.

    `zero_points` broadcast. `singly` leaves each 4-bit code in a byte of its own.
    """
    lowest, highest = map(np.float32, element.bounds)
    values = xp.clip(values, lowest if zero_points is None else lowest - highest, highest)
    if draws is not None:
        values = _stochastic(xp, values, element, draws)
    if element.is_integer:
        values = xp.where(xp.isnan(values), highest if element.nan_saturates else np.float32(0), values)
        codes = xp.rint(values).astype(np.int8)
        if zero_points is not None:
            codes = xp.clip(codes + zero_points.view(np.int8), *element.bounds)
    else:
        codes = values.astype(element.type) if element.has_nan else _by_midpoints(xp, values, element)
    if element.per_byte == 1:
        return codes
    nibbles = codes.view(np.uint8) & 15
    return nibbles if singly else paired(xp, nibbles)


def paired(xp: Any, codes: Array) -> Array:
    """Put 4-bit codes two to a byte, the even one in the low half."""
    codes = xp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode(xp: Any, codes: Array, element: Element, width: int, zero_points: Array | None = None) -> Array:
    if element.per_byte == 2:
        halves = xp.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
        codes = halves[..., :width]
    return decode_singly(xp, codes, element, zero_points)


def decode_singly(xp: Any, codes: Array, element: Element, zero_points: Array | None = None) -> Array:
    """As `decode`, with a byte for each code."""
    if element.per_byte == 1:
        return codes.astype(np.float32)
    values = xp.asarray(_values(element))[codes]
    return values if zero_points is None else values - zero_points


def _values(element: Element) -> Array:
    """Of every code."""
    return np.arange(2 ** (8 // element.per_byte), dtype=np.uint8).view(element.type).astype(np.float32)


def _stochastic(xp: Any, values: Array, element: Element, draws: Array) -> Array:
    binade = xp.maximum(magnitude_bits(values) >> 23, 127 + element.emin)
    step = ((binade - element.mantissa) << 23).view(np.float32)
    steps = (xp.floor(abs(values) / step * 2**16) + draws.astype(np.float32)) * 2**-16
    return xp.copysign(xp.floor(steps) * step, values)


def _by_midpoints(xp: Any, values: Array, element: Element) -> Array:
    """A code counts the midpoints below its magnitude. NaN passes them all."""
    magnitudes, _ = np.split(_values(element), 2)
    codes = (xp.signbit(values) & ~xp.isnan(values)).astype(np.uint8) * np.uint8(len(magnitudes))
    for code, midpoint in enumerate((magnitudes[:-1] + magnitudes[1:]) / 2):
        below = operator.lt if code % 2 else operator.le  # a tie goes to the even code
        codes = codes + ~(below(values, midpoint) & below(-midpoint, values))
    return codes
