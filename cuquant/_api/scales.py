"""A `Quantized`'s scales as plain arrays in rows, which can be sliced and joined, and back again."""

import numpy as np

from .. import _backends
from .._formats.dtypes import E8M0, FLOAT32
from .._formats.layouts import LAYOUTS
from .._formats.schemes import Scheme, element_of, rule_of, scales_shape, tensor_scale_name
from .._reference import layouts
from .._spec import Array
from .fields import Fields, backend_of, stored_shape

_MANTISSA_BITS = 23  # of float32


def block_sides(q: Fields) -> list[int | None]:
    """A block's side along each axis of the codes. A scale for the whole array counts as a matrix's."""
    sides = [*[1] * q.ndim, *(q.scheme.block or (None, None))]
    return sides[-q.ndim :]


def tensor_names(scheme: Scheme) -> tuple[str, ...]:
    """The fields that have one entry for the whole array or, in a stack, one for each matrix."""
    name = tensor_scale_name(scheme)
    if name is None:
        return ()
    return (name, "zero_points") if element_of(scheme).has_zero_point else (name,)


def bits(array: Array) -> Array:
    """A view as unsigned integers, since CuPy can neither join nor compare float8."""
    return array.view(f"u{array.dtype.itemsize}")


def check_equal(first: Array, other: Array, why: str) -> None:
    """Refuse scales that differ. This waits for a GPU."""
    try:
        equal = other is first or bool((bits(other) == bits(first)).all())
    except TypeError:  # JAX cannot tell, for values that it traces
        raise ValueError(f"{why}, which jit cannot compare") from None
    if not equal:
        raise ValueError(f"{why}, and theirs differ: quantize them anew")


def as_float32(scales: Array) -> Array:
    if scales.dtype != E8M0:
        return scales if scales.dtype == FLOAT32 else scales.astype(FLOAT32)
    exponents = bits(scales).astype(np.uint32)[..., None]
    # The exponents 0 and 255 stand for 2^-127 and NaN, and float32 spells both with its top mantissa bit.
    top_bits = (exponents % 255 == 0).astype(np.uint32)
    return (exponents << _MANTISSA_BITS | top_bits << _MANTISSA_BITS - 1).view(np.float32)[..., 0]


def by_rows(q: Fields) -> Array:
    """The blocks' scales as the "row" layout has them, but for their strides."""
    backend, dtype = backend_of(q), rule_of(q.scheme).dtype
    scales = layouts.by_rows(backend.xp, q.scales, q.layout, scales_shape(stored_shape(q), q.scheme.block))
    if scales is q.scales:
        return scales
    return as_float32(scales) if dtype == FLOAT32 else backend.typed(scales, dtype)


def laid_out(scales: Array, like: Fields) -> Array:
    """Undo `by_rows`, for the layout and the codes of `like`."""
    xp = _backends.backend_of(scales, "scales").xp
    return restrided(layouts.laid_out(xp, scales, like.layout), like)


def restrided(stored: Array, like: Fields) -> Array:
    """Scales in the layout of `like`, with the strides that `quantize` gives them."""
    backend = _backends.backend_of(stored, "scales")
    spec = LAYOUTS[like.layout].spec(stored_shape(like), like.scheme)
    return backend.relaid(backend.typed(stored, spec.dtype), spec)
