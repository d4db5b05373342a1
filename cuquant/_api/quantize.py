"""The general interface: `quantize`, `dequantize` and their round trip."""

from numbers import Real
from typing import Any

import numpy as np

from .. import _backends
from .._backends.dlpack import keeps_type, takes_dlpack
from .._checks import check_choice, checked_seed
from .._formats.dtypes import float_dtype
from .._formats.elements import ELEMENTS
from .._formats.gates import ACTIVATIONS
from .._formats.layouts import checked_layout
from .._formats.rotations import Rotation, resolved
from .._formats.schemes import SCHEMES, Scheme, as_scheme, factors_of
from .._ops import Quantize
from .._ops.cast.options import COUNTERS, MASK, SEED, TENSOR_SCALE
from .._spec import Array, Shape
from .axes import inverse, moved_last, run_and_move_back, to_last
from .quantized import Quantized, dequantizing
from .rotate import rotate

_NAMED = {name: Quantize(scheme) for name, scheme in SCHEMES.items()}


@takes_dlpack
def quantize(
    x: Array,
    scheme: str | Scheme = "fp8",
    *,
    axis: int = -1,
    rotation: Rotation | None = None,
    layout: str = "row",
    activation: str | None = None,
    masked_m: Array | None = None,
    tensor_scale: float | Array | None = None,
    stochastic_seed: int | Array | None = None,
    search: bool = False,
    out: Quantized | None = None,
) -> Quantized:
    """Quantize an array to low-precision codes, with one scale for each block.

    Parameters
    ----------
    x : array
        float16, bfloat16 or float32. float64 is treated as float32.
    scheme : str or Scheme
        A name in `SCHEMES`: "fp8", "int8", "fp8_block", "fp8_row", "int8_row", "fp8_tensor", "mxfp8",
        "mxfp8_up", "mxfp4", "nvfp4", "int4" or "uint4".
    axis : int
        The axis that blocks run along. The result is that of ``moveaxis(x, axis, -1)``.
    rotation : Rotation, optional
        Rotate that axis first, after any activation. The rotated values are not rounded.
    layout : {"row", "column", "packed", "swizzled"}
        Of the scales: in C order; by columns padded to 4 rows; for powers of two, four exponent bytes to an
        int32, by columns; or, for MX and NVFP4, in the tiles that Blackwell's tensor cores read.
    activation : {None, "silu_and_mul"}
        Quantize ``silu(gate) * up``, the two halves of the last axis.
    masked_m : array, optional
        int32 or int64, on the device of `x`, which is ``(experts, capacity, width)``. Only the first
        ``masked_m[e]`` rows of expert ``e`` count; the results for the others are unspecified.
    tensor_scale : float or array, optional
        Replaces the computed scale of NVFP4 or of a whole-array block, which saves a pass. Values beyond it
        saturate. An array must be float32, with one element, on the device of `x`.
    stochastic_seed : int, array or JAX key, optional
        Round up or down at random, without bias. An array holds one integer, on the device of `x`.
    search : bool
        For 4-bit schemes: try a fixed list of scales for each block, and keep the one with the least squared
        error. No block gets worse, and the result is read as any other.
    out : Quantized, optional
        Receives the result and is returned. It must have the same scheme and layout, and takes on the rest.

    Returns
    -------
    Quantized
        On the device of `x`. A block that holds NaN or infinity has a NaN scale, unless `tensor_scale`
        is its only scale.

    Examples
    --------
    >>> q = cuquant.quantize(np.array([[0.5, -7.0, 3.3]], np.float32), "fp8")
    >>> print(q.codes.dtype, q.codes, q.scales)
    float8_e4m3fn [[32 -448 208]] [[0.015625]]
    """
    operation = (isinstance(scheme, str) and _NAMED.get(scheme)) or Quantize(as_scheme(scheme))
    scheme = operation.scheme
    if type(axis) is not int or axis != -1:
        (x, order), axis = moved_last(x, axis, "x"), int(axis)
        operation = operation._replace(order=order)
    inputs = {"x": x}
    if type(layout) is not str or layout != "row":
        operation = operation._replace(layout=checked_layout(layout, scheme))
    if activation is not None:
        check_choice("activation, unless it is None,", activation, ACTIVATIONS)
        operation = operation._replace(gate=ACTIVATIONS[activation])
    if masked_m is not None:
        inputs[MASK.name] = masked_m
    if tensor_scale is not None:
        operation = _with_scale(operation, inputs, tensor_scale)
    if rotation is not None:
        rotation, transform = resolved(rotation, _shape(operation, x)[-1])
        operation = operation._replace(transform=transform)
    if stochastic_seed is not None:
        operation = _with_seed(operation, inputs, stochastic_seed)
    if search is not False:
        operation = _with_search(operation, search, tensor_scale)

    if out is None:
        # Quantized() would check again what run() has just made.
        out = Quantized.__new__(Quantized)
        out.codes, out.scales, *more = _backends.run(operation, inputs)
        if more and ELEMENTS[scheme.element].has_zero_point:
            (out.zero_points,) = more
        elif more:
            (out.tensor_scale,) = more
    elif not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, got {type(out).__name__}")
    elif out.scheme != scheme:
        raise ValueError(f"out must have the scheme {scheme}, got {out.scheme}")
    elif out.layout != layout:
        raise ValueError(
            f"out must have the layout {layout!r}, or layout= must name its own, got {out.layout!r}"
        )
    elif out._shares_blocks or (out._shares_tensor_scale and not _is_own(tensor_scale, out)):
        raise ValueError(
            "out shares scales or codes with the array that it was cut or laid out from, which a write would "
            "spoil: write to that array with write_rows, or to a copy.deepcopy of this one"
        )
    else:
        outs = {"out.codes": out.codes, "out.scales": out.scales}
        if out.tensor_scale is not None:
            outs["out.tensor_scale"] = _as_scalar(out.tensor_scale)
        if out.zero_points is not None:
            outs["out.zero_points"] = out.zero_points
        _backends.run(operation, inputs, outs)
    out.scheme, out.axis, out.dtype = scheme, axis, float_dtype(x.dtype, "x")
    out.layout, out.masked_m, out.rotation = layout, masked_m, rotation
    if ELEMENTS[scheme.element].per_byte > 1:
        out._odd = bool(x.shape[-1] & (2 if activation else 1))
    return out


@takes_dlpack
def dequantize(q: Quantized, dtype: Any = None, *, unrotate: bool = True, out: Array | None = None) -> Array:
    """Multiply codes by their scales, and undo any rotation.

    Parameters
    ----------
    q : Quantized
    dtype : dtype, optional
        float16, bfloat16 or float32; by default ``q.dtype``. Results saturate at its largest finite value.
    unrotate : bool
        With False the result stays rotated, for a product with weights that are rotated too.
    out : array, optional
        Receives the result and is returned. It must have the result's shape, dtype and device.

    Returns
    -------
    array
        Of shape ``q.shape``, on the device of `q`. Rows beyond ``q.masked_m`` are zero.

    Examples
    --------
    >>> cuquant.dequantize(cuquant.quantize(np.array([0.5, -7.0, 3.3], np.float32)))
    array([ 0.5 , -7.  ,  3.25], dtype=float32)
    """
    if not isinstance(q, Quantized):
        raise TypeError(f"q must be a Quantized, got {type(q).__name__}")
    dtype = q.dtype if dtype is None else float_dtype(dtype, "dtype")
    order = None if q.axis == -1 else inverse(to_last(q.axis, q.codes.ndim))
    operation, inputs = dequantizing(q, dtype, order, unrotate)
    if out is not None and _backends.backend_of(out, "out") and out.dtype != dtype:
        raise TypeError(f"out must have dtype {dtype}, or dtype= must name its own, got {out.dtype}")
    return run_and_move_back(operation, inputs, out)


@keeps_type
def fake_quantize(
    x: Array,
    scheme: str | Scheme = "fp8",
    *,
    axis: int = -1,
    rotation: Rotation | None = None,
    unrotate: bool = True,
    tensor_scale: float | Array | None = None,
    stochastic_seed: int | Array | None = None,
    search: bool = False,
) -> Array:
    """Quantize and dequantize. In JAX, its derivative treats rounding and saturation as the identity.

    `unrotate` is as in `dequantize`, and the other arguments as in `quantize`. It has no `layout`,
    `activation`, `masked_m` or `out`.

    Returns
    -------
    array
        With the shape, dtype and device of `x`.

    Examples
    --------
    >>> cuquant.fake_quantize(np.array([0.5, -7.0, 3.3], np.float32))
    array([ 0.5 , -7.  ,  3.25], dtype=float32)
    """
    backend = _backends.backend_of(x, "x")

    def round_trip(x: Array, scale: float | Array | None) -> Array:
        q = quantize(
            x,
            scheme,
            axis=axis,
            rotation=rotation,
            tensor_scale=scale,
            stochastic_seed=stochastic_seed,
            search=search,
        )
        backend.keep_for_graphs(q)
        return dequantize(q, unrotate=unrotate)

    def slope(x: Array) -> Array:
        return x if rotation is None or unrotate else rotate(x, rotation, axis=axis)

    return backend.straight_through(round_trip, slope, x, tensor_scale)


def _is_own(scale: Any, q: Quantized) -> bool:
    return scale is (q.scales if q.tensor_scale is None else q.tensor_scale)


def _as_scalar(array: Array) -> Array:
    """A view without axes, if there is one element."""
    return array.reshape(()) if array.ndim and array.size == 1 else array


def _shape(operation: Quantize, x: Array) -> Shape:
    _backends.backend_of(x, "x")
    return operation.shape_for(x)


def _with_search(operation: Quantize, search: bool, tensor_scale: float | Array | None) -> Quantize:
    if not isinstance(search, bool | np.bool_):
        raise TypeError(f"search must be True or False, got {search!r}")
    if not search:
        return operation
    factors = factors_of(operation.scheme)
    if tensor_scale is not None and operation.scheme.block is None:
        raise ValueError(
            "search=True has no scale to choose where tensor_scale is the only one: leave one out"
        )
    return operation._replace(search=factors)


def _with_seed(operation: Quantize, inputs: dict[str, Array], seed: int | Array) -> Quantize:
    """A number goes into the operation, and an array among its inputs."""
    backend = _backends.backend_of(inputs["x"], "x")
    if isinstance(seed, np.generic) or not hasattr(seed, "dtype"):
        seed = checked_seed(seed, SEED.name, "an integer, an array of one, a JAX key")
    elif (other := _backends.backend_of(seed, SEED.name)) is not backend:
        raise ValueError(f"stochastic_seed must be where x is, in {backend}, got an array in {other}")
    if (counters := backend.counters(seed, operation.shape_for(inputs["x"]))) is not None:
        inputs[COUNTERS.name] = counters
    elif isinstance(seed, int):
        return operation._replace(seed=seed)
    else:
        inputs[SEED.name] = seed
    return operation


def _with_scale(operation: Quantize, inputs: dict[str, Array], scale: float | Array) -> Quantize:
    """As `_with_seed`."""
    TENSOR_SCALE.check_scheme(operation.scheme)
    if isinstance(scale, Real):
        TENSOR_SCALE.check_number(float(scale), operation.scheme)
        return operation._replace(scale=float(scale))
    if not hasattr(scale, "dtype"):
        raise TypeError(f"tensor_scale must be a number or a float32 array, got {scale!r}")
    inputs[TENSOR_SCALE.name] = scale
    return operation
