"""What `matmul` and `@` do: check the arguments, and bring both operands to one form."""

from functools import lru_cache
from typing import Any

import numpy as np

from .. import _backends
from .._formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, float_dtype
from .._ops import Dequantize, Matmul
from .._ops.cast.options import ZERO_POINTS
from .._ops.matmul.groupings import DENSE, GROUPED, MASKED, RANGED, Grouping
from .._spec import Array, DType, Shape
from . import sharing
from .axes import check_out_dtype, inverse, run_and_move_back, to_last
from .fields import Fields, dequantizing
from .rotate import rotate

_operation = lru_cache(maxsize=1024)(Matmul)  # a call then finds its plan by the operation's identity


def multiply(
    a: Fields | Array,
    b: Fields | Array,
    bias: Array | None = None,
    masked_m: Array | None = None,
    group_sizes: Array | None = None,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    grouping, counts = _grouping(a, masked_m, group_sizes)
    others = {"bias": bias, grouping.counts: counts, "out": out}
    operands = {"a": array_of(a), "b": array_of(b)}
    _backends.common_backend(operands | {name: x for name, x in others.items() if x is not None})

    a_shape, b_shape = a.shape, b.shape
    shape = _result_shape(a_shape, b_shape)
    if counts is not None:
        grouping.check(counts, a_shape, b_shape)
    if grouping is GROUPED:  # the experts' rows follow one another
        shape = shape[1:]
    working = _working_dtype(a, b)
    dtype = float_dtype(a.dtype if dtype is None else dtype, "dtype")
    if bias is not None:
        _check_bias(bias, b_shape, counts)
    if out is not None:
        if out.shape != shape:
            raise ValueError(f"out must have shape {shape}, got {out.shape}")
        check_out_dtype(out, dtype)

    operation, inputs = _product(a, b, working, dtype, grouping, counts)
    if bias is not None:
        inputs["bias"] = bias
    ranks = len(a_shape), len(b_shape)
    if out is None:
        (result,) = _backends.run(operation, inputs)
        return _at_vector_axes(result, ranks, 0)
    _backends.run(operation, inputs, {"out": _at_vector_axes(out, ranks, np.newaxis)})
    return out


def multiply_in_ranges(a: Fields | Array, b: Fields | Array, ranges: Array, dtype: DType) -> Array:
    """Stack ``a[:, i:j] @ b[i:j]`` for each range, which holds whole blocks and steps, and at least one."""
    return _backends.run(*_product(a, b, _working_dtype(a, b), dtype, RANGED, ranges))[0]


def with_weights(
    x: Fields | Array,
    weight: Fields | Array,
    bias: Array | None,
    dtype: DType,
    grouping: Grouping,
    counts: Array | None,
) -> tuple[Matmul, dict[str, Array]]:
    """The operation for ``x @ weight.mT + bias``, and its inputs. Plain weights count as constant."""
    check_weights("weight", weight, bias, x.shape[-1], is_stack=counts is not None)
    if isinstance(weight, Fields) and weight.rotation:
        x = rotate(x, weight.rotation)
    is_constant = not isinstance(weight, Fields) or sharing.is_frozen(weight)
    (x_reader, x_inputs), (reader, inputs) = read_operand("a", x), read_operand("b", weight)
    others = {name: array for name, array in (("bias", bias), (grouping.counts, counts)) if array is not None}
    operation = _operation(x_reader, reader, _working_dtype(x, weight), dtype, grouping, is_constant)
    return operation, x_inputs | inputs | others


def check_weights(
    name: str, weight: Fields | Array, bias: Array | None, width: int, *, is_stack: bool
) -> None:
    """Check a layer, or a stack of experts, for an input of this width."""
    shape, axes = weight.shape, ("experts", "out", "in") if is_stack else ("out", "in")
    if len(shape) != len(axes) or shape[-1] != width or 0 in shape[:-2]:
        raise ValueError(f"{name} must be ({', '.join(axes)}) for an input of width {width}, got {shape}")
    if not isinstance(weight, Fields):
        float_dtype(weight.dtype, name)
    elif not _is_quantized_along(weight, -1) or weight.masked_m is not None:
        raise ValueError(f"{name} must be quantized along its last axis, with no mask, got {weight}")
    if bias is not None:
        float_dtype(bias.dtype, f"the bias of {name}")
        if bias.shape != shape[:-1]:
            raise ValueError(f"the bias of {name} must have shape {shape[:-1]}, got {bias.shape}")


def array_of(operand: Fields | Array) -> Array:
    return operand.codes if isinstance(operand, Fields) else operand


def _grouping(
    a: Fields | Array, masked_m: Array | None, group_sizes: Array | None
) -> tuple[Grouping, Array | None]:
    """How the rows belong to experts, and the counts that say so."""
    own_mask = a.masked_m if isinstance(a, Fields) else None
    if group_sizes is not None:
        if own_mask is not None:
            raise ValueError("group_sizes needs an a with no masked_m, whose dead rows were never written")
        if masked_m is not None:
            raise ValueError("give masked_m or group_sizes, not both")
        return GROUPED, group_sizes
    if masked_m is None and own_mask is not None and _is_quantized_along(a, -1):
        masked_m = own_mask
    return (DENSE, None) if masked_m is None else (MASKED, masked_m)


def _result_shape(a: Shape, b: Shape) -> Shape:
    """By NumPy's rules, under which an operand of rank 1 adds no axis."""
    if not a or not b:
        raise ValueError(f"a and b must each have at least one axis, got shapes {a} and {b}")
    depth, cols = (b[0], ()) if len(b) == 1 else (b[-2], b[-1:])
    if a[-1] != depth:
        raise ValueError(f"a's last axis must match the one that b sums, got {a[-1]} and {depth}: {a} @ {b}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
    except ValueError:
        raise ValueError(f"the leading axes of a and b must broadcast, got shapes {a} and {b}") from None
    rows = a[-2:-1]
    return *batch, *rows, *cols


def _check_bias(bias: Array, b_shape: Shape, counts: Array | None) -> None:
    float_dtype(bias.dtype, "bias")
    cols = b_shape[-1] if len(b_shape) > 1 else 1
    batches = [()] if counts is None else [(), b_shape[:-2], counts.shape]
    allowed = dict.fromkeys((*batch, cols) for batch in batches)
    if bias.shape not in allowed:
        shapes = " or ".join(map(str, allowed))
        raise ValueError(f"bias must have shape {shapes}, a value for each column, got {bias.shape}")


def _working_dtype(a: Fields | Array, b: Fields | Array) -> DType:
    """What the operands are rounded to, unless their codes are multiplied."""
    plain = [float_dtype(x.dtype, name) for name, x in (("a", a), ("b", b)) if not isinstance(x, Fields)]
    if len(plain) == 2:  # neither may be rounded
        return plain[0] if plain[0] == plain[1] else FLOAT32
    return FLOAT16 if FLOAT16 in plain else BFLOAT16


def _product(
    a: Fields | Array,
    b: Fields | Array,
    working: DType,
    dtype: DType,
    grouping: Grouping,
    counts: Array | None,
) -> tuple[Matmul, dict[str, Array]]:
    """The operation, and its inputs but for the bias."""
    a, b = _summed_last(a, b, working)
    (a_reader, a_inputs), (b_reader, b_inputs) = read_operand("a", a), read_operand("b", b)
    inputs = a_inputs | b_inputs
    if counts is not None:
        inputs[grouping.counts] = counts
    frozen_b = isinstance(b, Fields) and sharing.is_frozen(b)
    return _operation(a_reader, b_reader, working, dtype, grouping, frozen_b), inputs


def _is_quantized_along(q: Fields, axis: int) -> bool:
    return (q.axis - axis) % q.ndim == 0


def _summed_last(a: Fields | Array, b: Fields | Array, working: DType) -> tuple[Any, Any]:
    """Both operands with the summed axis last in their arrays or codes, and in the same rotation."""
    if not isinstance(b, Fields):
        b = b.swapaxes(-1, -2) if b.ndim > 1 else b
    elif not _is_quantized_along(b, -2) or b.masked_m is not None:
        b = _dequantized(b, working, transposed=True)
    rotation = b.rotation if isinstance(b, Fields) else None
    if isinstance(a, Fields) and (not _is_quantized_along(a, -1) or a.rotation != rotation):
        a = _dequantized(a, FLOAT32 if rotation else working, transposed=False)
    if rotation and not isinstance(a, Fields):
        a = rotate(a, rotation)
    return a, b


def _dequantized(q: Fields, dtype: DType, *, transposed: bool) -> Array:
    order = inverse(to_last(q.axis, q.ndim))
    if transposed:
        order = order[:-2] + order[-2:][::-1]
    return run_and_move_back(*dequantizing(q, dtype, order, unrotate=True), None)


def read_operand(side: str, operand: Fields | Array) -> tuple[Dequantize | None, dict[str, Array]]:
    """The operation that reads a quantized operand, and any operand's inputs. A vector becomes one row."""
    if not isinstance(operand, Fields):
        return None, {side: operand if operand.ndim > 1 else operand[None]}
    reader, arrays = dequantizing(operand, FLOAT32)
    if operand.ndim == 1:
        scales_have_rows = reader.scheme.block and not reader.layout.is_tiled
        with_rows = ("codes", "scales", ZERO_POINTS) if scales_have_rows else ("codes",)
        arrays = {name: array[None] if name in with_rows else array for name, array in arrays.items()}
    return reader, {f"{side}.{name}": arrays[name] for name in reader.array_names}


def _at_vector_axes(y: Array, ranks: tuple[int, int], index: int | None) -> Array:
    """Index the last two axes where their operand has rank 1: 0 drops such an axis, and newaxis adds it."""
    return y[..., *(index if rank == 1 else slice(None) for rank in ranks)] if 1 in ranks else y
