"""A quantized array of zeros, such as an empty KV cache."""

import operator
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import ml_dtypes
import numpy as np

from .. import _backends
from .._backends.base import Backend
from .._backends.moves import name_of
from .._formats.dtypes import ZERO_POINT
from .._formats.layouts import checked_layout
from .._formats.rotations import Rotation
from .._formats.schemes import Scheme, as_scheme, codes_shape, element_of, tensor_scale_name
from .._ops.cast.options import TENSOR_SCALE
from .._spec import Array, DType, Shape
from .quantized import Quantized

_MIDDLE_CODE = 8  # of uint4


def zeros(
    shape: int | Sequence[int],
    scheme: str | Scheme,
    *,
    dtype: Any = ml_dtypes.bfloat16,
    rotation: Rotation | None = None,
    layout: str = "row",
    tensor_scale: float | None = None,
    namespace: Any = np,
) -> Quantized:
    """Make a `Quantized` of zeros, with no plain array made first.

    Parameters
    ----------
    shape : int or sequence of int
        Its last axis is the quantized one.
    scheme : str or Scheme
    dtype : dtype
        The default of `dequantize`: float16, bfloat16 or float32.
    rotation, layout
        As in `quantize`. `write_rows` uses both.
    tensor_scale : float, optional
        For NVFP4, or a scheme with one scale for the whole array; by default 1. Writes never change it.
    namespace : {numpy, cupy, jax.numpy}
        The library whose arrays it has.

    Examples
    --------
    >>> cuquant.zeros((1024, 8, 128), "fp8_row").nbytes
    1081344
    """
    shape, scheme, name = _checked_shape(shape), as_scheme(scheme), name_of(namespace)
    scales = checked_layout(layout, scheme).spec(shape, scheme)
    element, scale_name = element_of(scheme), tensor_scale_name(scheme)
    if tensor_scale is not None:
        TENSOR_SCALE.check_scheme(scheme)
        if not isinstance(tensor_scale, Real):
            raise TypeError(f"tensor_scale must be a number or None, got {tensor_scale!r}")
        TENSOR_SCALE.check_number(float(tensor_scale), scheme)

    backend = _backends.backend_of(namespace.empty(0), name)
    with backend.current():
        # A whole array's zero point never changes, so it must leave room for values of both signs.
        zero_code = _MIDDLE_CODE if element.has_zero_point and scheme.block is None else 0
        arrays = {"codes": _codes(backend, shape, scheme, zero_code)}
        if element.has_zero_point:
            arrays["zero_points"] = namespace.full(scales.shape, zero_code, ZERO_POINT)
        if scheme.block is not None:
            arrays["scales"] = backend.relaid(_zero_bits(backend, scales.shape, scales.dtype), scales)
        if scale_name is not None:
            scale_dtype = scales.dtype if scheme.block is None else np.dtype(np.float32)
            bits = np.array(tensor_scale or 1, scale_dtype).view(f"u{scale_dtype.itemsize}")
            arrays[scale_name] = backend.typed(namespace.full((), bits[()], bits.dtype), scale_dtype)
    return Quantized(**arrays, scheme=scheme, dtype=dtype, layout=layout, rotation=rotation, width=shape[-1])


def _zero_bits(backend: Backend, shape: Shape, dtype: DType) -> Array:
    return backend.typed(backend.xp.zeros(shape, f"u{dtype.itemsize}"), dtype)


def _codes(backend: Backend, shape: Shape, scheme: Scheme, zero_code: int) -> Array:
    stored = codes_shape(shape, scheme)
    if not zero_code:
        return _zero_bits(backend, stored, element_of(scheme).dtype)
    has_second_code = 2 * backend.xp.arange(stored[-1]) + 1 < shape[-1]
    row = (zero_code | has_second_code * (zero_code << 4)).astype(np.uint8)
    return backend.xp.broadcast_to(row, stored).copy()


def _checked_shape(shape: Any) -> Shape:
    try:
        lengths = tuple(map(operator.index, (shape,) if isinstance(shape, Integral) else shape))
    except TypeError:
        raise TypeError(f"shape must be an integer or a sequence of integers, got {shape!r}") from None
    if not lengths or min(lengths) < 0:
        raise ValueError(f"shape must have at least one axis, and no negative length, got {shape!r}")
    return lengths
