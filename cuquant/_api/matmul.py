"""Matrix products of quantized and plain arrays."""

from typing import Any

from .._backends.foreign import keeps_type
from .._spec import Array
from . import products
from .quantized import Quantized


@keeps_type
def matmul(
    a: Quantized | Array,
    b: Quantized | Array,
    *,
    bias: Array | None = None,
    masked_m: Array | None = None,
    group_sizes: Array | None = None,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """Multiply what two operands stand for, by NumPy's rules for shapes. ``a @ b`` calls this.

    It is fastest where each `Quantized` is summed along its quantized axis, as in ``quantize(x) @ w.T``.

    Parameters
    ----------
    a, b : Quantized or array
        Of shapes ``(..., M, K)`` and ``(..., K, N)``, or ``(K,)``, on one device. A plain array is float16,
        bfloat16 or float32.
    bias : array, optional
        Of shape ``(N,)``, or with experts ``(experts, N)``. It is added in float32, before the one rounding.
    masked_m : array, optional
        For `a` of ``(experts, capacity, K)``, an int32 or int64 count of each expert's live rows; by default
        ``a.masked_m``, which it must not exceed. The result's other rows have unspecified contents.
    group_sizes : array, optional
        For `a` of ``(M, K)`` sorted by expert and `b` of ``(experts, K, N)``, each expert's count of rows, as
        int32 or int64. The result is ``(M, N)``, with zeros beyond their total. A negative size counts as 0,
        and groups end at row M.
    dtype : dtype, optional
        float16, bfloat16 or float32; by default ``a.dtype``. Results overflow to infinity.
    out : array, optional
        Receives the result and is returned. It must have the result's shape, dtype and device.

    Returns
    -------
    array
        Of shape ``(..., M, N)``, without the axis of an operand of rank 1.

    Examples
    --------
    >>> w = cuquant.quantize(np.array([[1, 2], [0, -4]], np.float32), "fp8_row")  # (out, in)
    >>> cuquant.quantize(np.array([[7, 1]], np.float32)) @ w.T
    array([[ 9., -4.]], dtype=float32)
    """
    return products.multiply(a, b, bias, masked_m, group_sizes, dtype, out)
