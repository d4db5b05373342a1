"""Matrix products of quantized and plain arrays."""

from typing import Any

import numpy as np

from .. import _backends
from .._backends.base import Backend
from .._backends.foreign import keeps_type
from .._formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, float_dtype
from .._ops import Dequantize, Matmul
from .._ops.cast.dequantize import ZERO_POINTS
from .._ops.cast.options import MASK
from .._ops.matmul import experts
from .._ops.matmul.experts import GROUP_SIZES, RANGES
from .._spec import Array, DType, Shape
from .axes import inverse, run_and_move_back, to_last
from .quantized import Quantized, dequantizing
from .rotate import rotate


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
    if isinstance(a, Quantized) and a.masked_m is not None and group_sizes is not None:
        raise ValueError("group_sizes needs an a with no masked_m, whose dead rows were never written")
    if masked_m is None and isinstance(a, Quantized) and a.axis % a.ndim == a.ndim - 1:
        masked_m = a.masked_m
    counts = {name: x for name, x in ((MASK.name, masked_m), (GROUP_SIZES, group_sizes)) if x is not None}
    backend = _checked_backend(a=a, b=b, bias=bias, **counts, out=out)
    a_shape, b_shape = a.shape, b.shape
    shape = _result_shape(a_shape, b_shape)
    if counts:
        experts.check(counts, a_shape, b_shape)
        shape = shape if group_sizes is None else shape[1:]
    working, dtype = _working_dtype(a, b), float_dtype(a.dtype if dtype is None else dtype, "dtype")
    if bias is not None:
        float_dtype(bias.dtype, "bias")
        cols = b_shape[-1:] if len(b_shape) > 1 else (1,)
        batches = [(), *(batch for x in counts.values() for batch in (b_shape[:-2], x.shape))]
        if bias.shape not in (wanted := dict.fromkeys((*batch, *cols) for batch in batches)):
            shapes = " or ".join(map(str, wanted))
            raise ValueError(f"bias must have shape {shapes}, a value for each column, got {bias.shape}")
    if out is not None and out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}")
    if out is not None and out.dtype != dtype:
        raise TypeError(f"out must have dtype {dtype}, or dtype= must name its own, got {out.dtype}")

    left, right = _summed_last(a, b, working)
    if left is not a or right is not b:
        backend.keep_for_graphs(left, right)
    inputs: dict[str, Array] = {}
    operation = Matmul(_reader("a", left, inputs), _reader("b", right, inputs), working, dtype)
    inputs |= counts
    if bias is not None:
        inputs["bias"] = bias
    ranks = len(a_shape), len(b_shape)
    if out is not None:
        _backends.run(operation, inputs, {"out": _with_vector_axes(out, ranks, None)})
        return out
    return _with_vector_axes(_backends.run(operation, inputs)[0], ranks, 0)


def matmul_in_ranges(a: Quantized | Array, b: Quantized | Array, ranges: Array, dtype: DType) -> Array:
    """``a[:, i:j] @ b[i:j]`` for each range. Those are not empty, and hold whole blocks and steps."""
    working, inputs = _working_dtype(a, b), dict[str, Array]()
    left, right = _summed_last(a, b, working)
    operation = Matmul(_reader("a", left, inputs), _reader("b", right, inputs), working, dtype)
    return _backends.run(operation, inputs | {RANGES: ranges})[0]


def _checked_backend(**operands: Any) -> Backend:
    given = {name: x for name, x in operands.items() if x is not None or name in ("a", "b")}
    given |= {name: given[name].codes for name in "ab" if isinstance(given[name], Quantized)}
    return _backends.common_backend(given)


def _result_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ValueError(f"a and b must each have at least one axis, got shapes {a} and {b}")
    if a[-1] != b[-2:][0]:
        raise ValueError(
            f"a's last axis must match the one that b sums, got {a[-1]} and {b[-2:][0]}: {a} @ {b}"
        )
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
    except ValueError:
        raise ValueError(f"the leading axes of a and b must broadcast, got shapes {a} and {b}") from None
    return *batch, *a[-2:-1], *b[1:][-1:]


def _working_dtype(a: Quantized | Array, b: Quantized | Array) -> DType:
    plain = [float_dtype(x.dtype, name) for name, x in (("a", a), ("b", b)) if not isinstance(x, Quantized)]
    if len(plain) == 2:  # neither may be rounded
        return plain[0] if plain[0] == plain[1] else FLOAT32
    return FLOAT16 if FLOAT16 in plain else BFLOAT16


def _summed_last(a: Quantized | Array, b: Quantized | Array, working: DType) -> tuple[Any, Any]:
    """Each with the summed axis last in its array or codes, and both in the same rotation."""
    if not isinstance(b, Quantized):
        b = b.swapaxes(-1, -2) if b.ndim > 1 else b
    elif b.axis % b.ndim != max(b.ndim - 2, 0) or b.masked_m is not None:
        b = _dequantized(b, working, transposed=True)
    rotation = b.rotation if isinstance(b, Quantized) else None
    if isinstance(a, Quantized) and (a.axis % a.ndim != a.ndim - 1 or a.rotation != rotation):
        a = _dequantized(a, FLOAT32 if rotation else working, transposed=False)
    if rotation and not isinstance(a, Quantized):
        _backends.backend_of(a, "a").keep_for_graphs(a)
        a = rotate(a, rotation)
    return a, b


def _dequantized(q: Quantized, dtype: DType, *, transposed: bool) -> Array:
    order = inverse(to_last(q.axis, q.ndim))
    if transposed:
        order = order[:-2] + order[-2:][::-1]
    return run_and_move_back(*dequantizing(q, dtype, order, unrotate=True), None)


def _reader(name: str, x: Quantized | Array, inputs: dict[str, Array]) -> Dequantize | None:
    """Adds the operand's arrays to `inputs`, a vector as one row."""
    if not isinstance(x, Quantized):
        inputs[name] = x if x.ndim > 1 else x[None]
        return None
    reader, arrays = dequantizing(x, FLOAT32)
    per_row = (
        {"codes", "scales", ZERO_POINTS} if reader.scheme.block and not reader.layout.is_tiled else {"codes"}
    )
    for key, array in arrays.items():
        if key != MASK.name:  # the product has its own
            inputs[f"{name}.{key}"] = array[None] if x.ndim == 1 and key in per_row else array
    return reader


def _with_vector_axes(y: Array, ranks: tuple[int, int], index: int | None) -> Array:
    """Adds with None, or drops with 0, the result's axis for each operand of rank 1."""
    return y[..., *(index if rank == 1 else slice(None) for rank in ranks)] if 1 in ranks else y
