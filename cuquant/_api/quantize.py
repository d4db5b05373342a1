"""The general interface: `quantize`, `dequantize` and their round trip."""

from collections.abc import Sequence
from typing import Any

from .. import _backends
from .._backends.foreign import keeps_type, takes_foreign
from .._formats.dtypes import float_dtype
from .._formats.gates import Gate
from .._formats.rotations import Rotation
from .._formats.schemes import Scheme
from .._ops import FakeQuantize
from .._ops.common.masks import MASK
from .._spec import Array
from . import casts
from .axes import check_out_dtype, inverse, run_and_move_back, to_last
from .fields import dequantizing
from .folded import Folded
from .quantized import Quantized
from .rotate import rotate


@takes_foreign
def quantize(
    x: Array,
    scheme: str | Scheme = "fp8",
    *,
    axis: int = -1,
    rotation: Rotation | None = None,
    layout: str = "row",
    activation: str | Gate | None = None,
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
    activation : Gate or {"silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"}, optional
        Quantize ``function(gate) * up``, of the two halves of the last axis unless a `Gate` interleaves them.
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
        Receives the result and is returned. It must have the same scheme and layout. It takes on the call's
        dtype, and its axis, rotation and mask too unless it shares its memory with another `Quantized`.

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
    call = casts.prepare(
        {"x": x} if masked_m is None else {"x": x, MASK.name: masked_m},
        scheme,
        axis=axis,
        rotation=rotation,
        layout=layout,
        activation=activation,
        tensor_scale=tensor_scale,
        stochastic_seed=stochastic_seed,
        search=search,
    )
    return casts.run(call, out)[0]


@takes_foreign
def dequantize(
    q: Quantized | Folded, dtype: Any = None, *, unrotate: bool = True, out: Array | None = None
) -> Array:
    """Multiply codes by their scales, and undo any rotation.

    Parameters
    ----------
    q : Quantized or Folded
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
    if isinstance(q, Folded):
        if out is not None:
            raise TypeError("out must be None for a Folded: use the result")
        return q._folding.unfold(dequantize(q.matrices, dtype, unrotate=unrotate))
    if not isinstance(q, Quantized):
        raise TypeError(f"q must be a Quantized, got {type(q).__name__}")
    dtype = q.dtype if dtype is None else float_dtype(dtype, "dtype")
    order = None if q.axis == -1 else inverse(to_last(q.axis, q.codes.ndim))
    operation, inputs = dequantizing(q, dtype, order, unrotate)
    if out is not None:
        check_out_dtype(out, dtype)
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

    def round_trip(x: Array, scale: float | Array | None) -> Sequence[Array]:
        call = casts.prepare(
            {"x": x},
            scheme,
            axis=axis,
            rotation=rotation,
            tensor_scale=scale,
            stochastic_seed=stochastic_seed,
            search=search,
        )
        fused = FakeQuantize(
            call.operation.cast, call.operation.order, rotation is not None and bool(unrotate)
        )
        if fused.is_one_kernel:
            return [run_and_move_back(fused, call.inputs, None)]
        return [dequantize(casts.run(call, None)[0])]

    def without_rounding(x: Array, _: object) -> Sequence[Array]:
        return [x if rotation is None or unrotate else rotate(x, rotation, axis=axis)]

    return backend.with_derivative(round_trip, without_rounding, x, tensor_scale)[0]
