"""RMSNorm, alone or fused with the cast that follows it."""

from collections.abc import Sequence
from typing import Any

from .. import _backends
from .._backends.foreign import keeps_type
from .._checks import checked_number
from .._formats.rotations import Rotation
from .._formats.schemes import Scheme
from .._ops import RmsNorm
from .._ops.base import check_rank
from .._ops.cast.norm import SUM, Norm
from .._ops.cast.options import RESIDUAL, WEIGHT
from .._spec import Array, Arrays
from . import casts


@keeps_type
def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Array | None = None,
    scheme: str | Scheme | None = None,
    rotation: Rotation | None = None,
    layout: str = "row",
    tensor_scale: float | Array | None = None,
    out: Any = None,
) -> Any:
    """Add a residual, normalize the last axis, rotate it and quantize it, in one pass over memory.

    With ``h = x + residual``, the norm is ``h * rsqrt(mean(h**2) + eps) * (weight + offset)``. It is computed
    in float32, and both it and `h` are rounded to the dtype of `x`.

    Parameters
    ----------
    x : array
        float16, bfloat16 or float32. float64 is treated as float32.
    weight : array, optional
        A vector as long as the last axis, of any of those dtypes. With None there is no last factor.
    eps : float
    offset : float
        Gemma's is 1.
    residual : array, optional
        With the shape and dtype of `x`.
    scheme : str or Scheme, optional
        Quantize the result. With None it is an array, and in JAX it has derivatives.
    rotation, layout, tensor_scale
        As in `quantize`. They need a scheme.
    out : optional
        Shaped as the result, which it receives. The place for `h` may be `residual` itself.

    Returns
    -------
    array or Quantized, or with a residual the pair of that and `h`

    Examples
    --------
    >>> x = np.array([[1, -1, 1, 5]], np.float32)
    >>> q, h = cuquant.rms_norm(x, residual=np.array([[1, -1, 1, -3]], np.float32), scheme="fp8")
    >>> print(cuquant.dequantize(q).round(3), h)
    [[ 1. -1.  1.  1.]] [[ 2. -2.  2.  2.]]
    """
    norm = Norm(checked_number(eps, "eps"), checked_number(offset, "offset"))
    if norm.eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    inputs = _inputs(x, weight, residual)
    backend = _backends.common_backend(inputs)
    check_rank(x, "x")
    if weight is not None and weight.shape != x.shape[-1:]:
        raise ValueError(f"weight must have shape {x.shape[-1:]}, as long as a row of x, got {weight.shape}")
    norm_out, sum_outs = _outs(out, residual is not None)

    results: Sequence[Any]
    if scheme is not None:
        call = casts.prepare(
            inputs, scheme, norm=norm, rotation=rotation, layout=layout, tensor_scale=tensor_scale
        )
        q, sums = casts.run(call, norm_out, sum_outs)
        results = q, *sums
    elif rotation is not None or tensor_scale is not None or type(layout) is not str or layout != "row":
        raise ValueError("rotation, layout and tensor_scale are options of a cast, and need a scheme")
    else:
        outs = {} if out is None else {"out": norm_out, **sum_outs}
        results = backend.with_derivative(
            lambda *arrays: _backends.run(RmsNorm(norm), _inputs(*arrays), outs),
            lambda *arrays: norm.reference(backend.xp, _inputs(*arrays)),
            x,
            weight,
            residual,
        )
    return results[0] if residual is None else tuple(results)


def _inputs(x: Array, weight: Array | None, residual: Array | None) -> dict[str, Array]:
    optional = {WEIGHT.name: weight, RESIDUAL.name: residual}
    return {"x": x} | {name: array for name, array in optional.items() if array is not None}


def _outs(out: Any, has_residual: bool) -> tuple[Any, Arrays]:
    """Take `out` apart, into the place for the norm and any place for the sum, by its operand's name."""
    if out is None or not has_residual:
        return out, {}
    if not isinstance(out, tuple) or len(out) != 2 or any(each is None for each in out):
        raise TypeError("out must be a tuple of two with a residual: for the norm, and for the sum")
    return out[0], {SUM: out[1]}
