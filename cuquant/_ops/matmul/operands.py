"""Brings a product's arrays to what its kernels take: rank 3, in aligned rows of codes or of one dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import NamedTuple

from ..._formats.dtypes import BFLOAT16
from ..._formats.schemes import element_of, values_shape
from ..._integers import align
from ..._launch import Buffer, Gpu, Plan
from ..._launch.views import View, copy, folded, per_batch
from ..._spec import VECTOR_BYTES, DType, Shape, Spec
from .. import elementwise
from ..base import Buffers
from ..cast import blocks
from ..cast.dequantize import ZERO_POINTS, Dequantize
from ..cast.options import MASK
from .arguments import STEP_BYTES, Counts, Decoding, Product, Side, is_mappable
from .experts import FIRST_ROW, GROUP_SIZES, RANGES

MOST_ROWS = 2**31 - 2**10  # so that a tile's rows are all counted by an int


class Operand(NamedTuple):
    """A reader's inputs or, with no reader, the values as "codes"."""

    buffers: Buffers
    reader: Dequantize | None = None

    @property
    def shape(self) -> Shape:
        return self.buffers["codes"].spec.shape

    @property
    def keeps_rows(self) -> bool:
        """Whether its scales must know where a matrix ends."""
        reader = self.reader
        return bool(reader and (blocks.spans_rows(reader.scheme.block) or reader.layout.is_tiled))

    def foldable(self) -> dict[str, Buffer]:
        """Each with the axes of the codes, or none."""
        buffers = dict(self.buffers)
        if self.reader:
            buffers["scales"] = blocks.foldable(buffers["scales"], self.reader.layout)
            if scale := buffers.get("tensor_scale"):
                alone = scale._replace(spec=scale.spec._replace(shape=(), strides=()))
                buffers["tensor_scale"] = per_batch(scale) if self.reader.stacked else alone
        return buffers


def multiplies_codes(a: Dequantize | None, b: Dequantize | None) -> bool:
    """Whether the tensor cores take these codes as they are, a step within each block."""
    if not a or not b:
        return False
    elements = [element_of(reader.scheme) for reader in (a, b)]
    widths = [reader.scheme.block and reader.scheme.block[1] for reader in (a, b)]
    return (
        all(element.per_byte == 1 for element in elements)
        and elements[0].is_integer == elements[1].is_integer
        and all(not width or width % STEP_BYTES == 0 for width in widths)
    )


def _decodes(gpu: Gpu, b: Dequantize | None, working: DType) -> bool:
    """Whether the kernels decode these weights in registers, where 16 columns share a scale."""
    width = b and b.scheme.block and b.scheme.block[1]
    return bool(b) and width != 1 and (working != BFLOAT16 or gpu.arch >= 80)


@contextmanager
def arranged(plan: Plan, a: Operand, b: Operand, buffers: Buffers, working: DType) -> Iterator[Product]:
    """Launch the kernel inside the block."""
    bias, out = buffers.get("bias"), buffers["out"]
    has_depth, (*batch, m, _) = a.shape[-1] > 0, out.spec.shape
    counts = _counts(plan, buffers, batch)
    b_batch = [*b.shape[:1]] if counts and counts.packed else batch
    if not (has_depth and multiplies_codes(a.reader, b.reader)):
        a = _dequantized(plan, a, working)
        b = b if has_depth and _decodes(plan.gpu, b.reader, working) else _dequantized(plan, b, working)
    biases = bias and Operand({"codes": bias._replace(spec=_with_one_row(bias.spec))})

    # Against one matrix of b, a's batches are just more rows.
    is_shared = all(prod(each.shape[:-2]) == 1 for each in (b, biases) if each)
    joins = is_shared and not (counts or RANGES in buffers or a.keeps_rows) and prod(batch) * m <= MOST_ROWS
    with folded(plan, a.foldable() if joins else {}, {"out": out}, keep_rows=not joins) as joined:
        of_a, a_repeats = (joined, 1) if joins else _folded_alone(plan, a, batch)
        of_b, b_repeats = _folded_alone(plan, b, b_batch)
        added = decoding = None
        if biases:
            of_bias, repeats = _folded_alone(plan, biases, b_batch)
            added = Side(of_bias["codes"], repeats)
        if b.reader and not a.reader:
            decoding = Decoding(element_of(b.reader.scheme), of_b.get("tensor_scale"))
        sides = (
            _side(plan, of_a, a_repeats, a.reader, working),
            _side(plan, of_b, b_repeats, b.reader, working),
        )
        yield Product(*sides, added, joined["out"], decoding, counts, buffers.get(RANGES))


def _counts(plan: Plan, buffers: Buffers, batch: list[int]) -> Counts | None:
    if sizes := buffers.get(GROUP_SIZES):
        counts = per_batch(sizes)
    elif mask := buffers.get(MASK.name):
        counts = _broadcast(per_batch(mask), batch)
    else:
        return None
    with folded(plan, {"counts": counts}, {}, keep_rows=True) as views:
        return Counts(views["counts"], bool(sizes), buffers.get(FIRST_ROW))


def _dequantized(plan: Plan, operand: Operand, dtype: DType) -> Operand:
    if not (reader := operand.reader):
        return operand
    values = _aligned_scratch(plan, values_shape(operand.shape, reader.scheme, reader.odd), dtype)
    reader._replace(dtype=dtype).plan(plan, {**operand.buffers, "out": values})
    return Operand({"codes": values})


def _folded_alone(plan: Plan, operand: Operand, batch: list[int]) -> tuple[dict[str, View], int]:
    """Its views, and how many of the result's batches in a row each of its own serves."""
    own = [1] * (len(batch) + 2 - len(operand.shape)) + [*operand.shape[:-2]]
    varying = [axis for axis, n in enumerate(own) if n > 1] or [len(own)]
    # Only an axis that is broadcast between two of its own costs a copy.
    own[varying[0] : varying[-1]] = batch[varying[0] : varying[-1]]
    buffers = {name: _broadcast(buffer, own) for name, buffer in operand.foldable().items()}
    with folded(plan, buffers, {}, keep_rows=True) as views:
        return views, prod(batch[varying[-1] + 1 :])


def _side(
    plan: Plan, views: dict[str, View], repeats: int, reader: Dequantize | None, working: DType
) -> Side:
    view = _readable(plan, views["codes"], views["codes"].dtype if reader else working)
    if not reader:
        return Side(view, repeats)
    values = values_shape(view.shape, reader.scheme, reader.odd)
    scales = blocks.Scales(
        views["scales"], values, reader.scheme.block, reader.layout, views.get(ZERO_POINTS)
    )
    return Side(view, repeats, scales)


def _with_one_row(spec: Spec) -> Spec:
    (*batch, cols), (*strides, step) = spec.shape, spec.strides
    return spec._replace(shape=(*batch, 1, cols), strides=(*strides, 0, step))


def _broadcast(buffer: Buffer, batch: list[int]) -> Buffer:
    if not (spec := buffer.spec).shape:
        return buffer
    own = [stride * (n > 1) for n, stride in zip(spec.shape[:-2], spec.strides, strict=False)]
    strides = *[0] * (len(batch) - len(own)), *own, *spec.strides[-2:]
    return buffer._replace(spec=spec._replace(shape=(*batch, *spec.shape[-2:]), strides=strides))


def _aligned_scratch(plan: Plan, shape: Shape, dtype: DType) -> Buffer:
    padded = plan.scratch((*shape[:-1], align(shape[-1], VECTOR_BYTES // dtype.itemsize)), dtype)
    return padded._replace(spec=padded.spec._replace(shape=shape))


def _readable(plan: Plan, view: View, dtype: DType) -> View:
    """`view`, or a copy that is mappable and has this dtype."""
    if not view.shape[2] or (view.dtype == dtype and is_mappable(view)):
        return view._replace(dtype=dtype)
    with folded(plan, {}, {"copy": _aligned_scratch(plan, view.shape, dtype)}, keep_rows=True) as views:
        target = views["copy"]
    if dtype.itemsize == 1:
        copy(plan, view.buffer, target.buffer)
    else:
        elementwise.convert(plan, view, target)
    return target
