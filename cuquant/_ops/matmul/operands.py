"""Brings a product's arrays to what its kernels take: rank 3, in aligned rows of codes or of one dtype."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import NamedTuple

from ..._formats.schemes import Scheme, element_of, values_shape
from ..._integers import align
from ..._launch import Buffer, Plan
from ..._launch.views import View, copy, folded, per_batch
from ..._spec import VECTOR_BYTES, DType, Shape
from ..base import Buffers
from ..cast.dequantize import Dequantize
from ..common import blocks, elementwise
from . import paths
from .arguments import Counts, Decoding, Product, Side, is_mappable
from .groupings import DENSE, FIRST_ROW, GROUPED, MASKED, PICKED, RANGED, Grouping

MOST_ROWS = 2**31 - 2**10  # so that a tile's rows are all counted by an int


class Operand(NamedTuple):
    """A reader's inputs or, with no reader, the values as "codes"."""

    buffers: Buffers
    reader: Dequantize | None = None

    @property
    def shape(self) -> Shape:
        """The shape of its codes or values."""
        return self.buffers["codes"].spec.shape

    @property
    def scheme(self) -> Scheme | None:
        return self.reader.scheme if self.reader else None

    @property
    def keeps_rows(self) -> bool:
        """Whether its scales must know where a matrix ends."""
        reader = self.reader
        return reader is not None and (blocks.spans_rows(reader.scheme.block) or reader.layout.is_tiled)

    def foldable(self) -> dict[str, Buffer]:
        """Its buffers, each with the axes of the codes or with none."""
        buffers = dict(self.buffers)
        if self.reader:
            buffers["scales"] = blocks.foldable(buffers["scales"], self.reader.layout)
            if scale := buffers.get("tensor_scale"):
                alone = scale._replace(spec=scale.spec._replace(shape=(), strides=()))
                buffers["tensor_scale"] = per_batch(scale) if self.reader.scale_per_matrix else alone
        return buffers


class _Folded(NamedTuple):
    views: dict[str, View]
    repeats: int  # each of its batches serves so many consecutive batches of the result


@contextmanager
def arranged(
    plan: Plan, a: Operand, b: Operand, buffers: Buffers, working: DType, grouping: Grouping, frozen_b: bool
) -> Iterator[Product]:
    """Launch whatever copies the operands need. Launch the kernel inside the block."""
    out = buffers["out"]
    *batch, rows, _ = out.spec.shape
    b_batch = b.shape[:1] if grouping in (GROUPED, PICKED) else batch
    counts = _counts(plan, buffers, batch, grouping)
    picks = _of_batches(plan, per_batch(buffers[PICKED.counts])) if grouping is PICKED else None

    # Masked experts may have few live rows, whatever their capacity.
    rows_per_matrix = 0 if grouping is MASKED else prod(out.spec.shape[:-1]) // max(prod(b.shape[:-2]), 1)
    pair = paths.Pair(a.scheme, b.scheme, working, rows if grouping is RANGED else rows_per_matrix)
    path = paths.choose(plan.gpu, pair) if a.shape[-1] else paths.PLAIN
    a = a if path.reads_codes_of_a else dequantized(plan, a, working)
    b = b if path.reads_codes_of_b else dequantized(plan, b, working)
    bias = None
    if "bias" in buffers:
        bias = Operand({"codes": buffers["bias"]._replace(spec=buffers["bias"].spec.with_row_axis())})

    # Against one matrix of b, the batches of a are just more rows.
    is_one_matrix = all(prod(each.shape[:-2]) == 1 for each in (b, bias) if each)
    joins = is_one_matrix and grouping is DENSE and not a.keeps_rows and prod(batch) * rows <= MOST_ROWS
    with folded(plan, a.foldable() if joins else {}, {"out": out}, keep_rows=not joins) as joined:
        folded_a = _Folded(joined, repeats=1) if joins else _folded_alone(plan, a, batch)
        folded_b = _folded_alone(plan, b, b_batch)
        folded_bias = _folded_alone(plan, bias, b_batch) if bias else None
        decoding = None
        if b.scheme and path is paths.DECODED:
            decoding = Decoding(element_of(b.scheme), folded_b.views.get("tensor_scale"))
        a_side, b_side = _side(plan, folded_a, a.reader, working), _side(plan, folded_b, b.reader, working)
        b_is_copied = any(plan.is_temporary(view.slot) for view in (b_side.view, *folded_b.views.values()))
        yield Product(
            a=a_side,
            b=b_side._replace(picks=picks),
            bias=Side(folded_bias.views["codes"], folded_bias.repeats, picks=picks) if folded_bias else None,
            out=joined["out"],
            decoding=decoding,
            counts=counts,
            ranges=buffers[RANGED.counts] if grouping is RANGED else None,
            constant_b=frozen_b and not b_is_copied,
        )


def _counts(plan: Plan, buffers: Buffers, batch: Sequence[int], grouping: Grouping) -> Counts | None:
    if grouping not in (MASKED, GROUPED):
        return None
    counts = per_batch(buffers[grouping.counts])
    if grouping is MASKED:
        counts = _broadcast(counts, batch)
    return Counts(_of_batches(plan, counts), grouping is GROUPED, buffers.get(FIRST_ROW))


def _of_batches(plan: Plan, numbers: Buffer) -> View:
    with folded(plan, {"numbers": numbers}, {}, keep_rows=True) as views:
        return views["numbers"]


def dequantized(plan: Plan, operand: Operand, dtype: DType) -> Operand:
    """A plain operand as it is, or a quantized one's values in scratch."""
    reader = operand.reader
    if reader is None:
        return operand
    values = _aligned_scratch(plan, values_shape(operand.shape, reader.scheme, reader.odd), dtype)
    replace(reader, dtype=dtype).plan(plan, {**operand.buffers, "out": values})
    return Operand({"codes": values})


def _folded_alone(plan: Plan, operand: Operand, batch: Sequence[int]) -> _Folded:
    """Fold an operand whose leading axes broadcast to `batch`."""
    own = [*[1] * (len(batch) + 2 - len(operand.shape)), *operand.shape[:-2]]
    varying = [axis for axis, length in enumerate(own) if length > 1] or [len(own)]
    first, last = varying[0], varying[-1]
    own[first:last] = batch[first:last]  # only an axis that is broadcast between two of its own costs a copy
    buffers = {name: _broadcast(buffer, own) for name, buffer in operand.foldable().items()}
    with folded(plan, buffers, {}, keep_rows=True) as views:
        return _Folded(views, repeats=prod(batch[last + 1 :]))


def _side(plan: Plan, operand: _Folded, reader: Dequantize | None, working: DType) -> Side:
    views, repeats = operand
    if reader is None:
        return Side(_mappable(plan, views["codes"], working), repeats)
    codes = _mappable(plan, views["codes"], views["codes"].dtype)
    values = values_shape(codes.shape, reader.scheme, reader.odd)
    scales = blocks.Scales(
        views["scales"], values, reader.scheme.block, reader.layout, views.get("zero_points")
    )
    return Side(codes, repeats, scales)


def _broadcast(buffer: Buffer, batch: Sequence[int]) -> Buffer:
    return buffer._replace(spec=buffer.spec.broadcast(batch, kept=2)) if buffer.spec.shape else buffer


def _aligned_scratch(plan: Plan, shape: Shape, dtype: DType) -> Buffer:
    """Scratch whose rows are padded, so that each is aligned."""
    padded = plan.scratch((*shape[:-1], align(shape[-1], VECTOR_BYTES // dtype.itemsize)), dtype)
    return padded._replace(spec=padded.spec._replace(shape=shape))


def scratch_like(plan: Plan, view: View, dtype: DType) -> View:
    """Aligned scratch of a view's shape."""
    with folded(plan, {}, {"copy": _aligned_scratch(plan, view.shape, dtype)}, keep_rows=True) as views:
        return views["copy"]


def _mappable(plan: Plan, view: View, dtype: DType) -> View:
    """`view`, or a copy of it that is mappable and has this dtype."""
    if not view.shape[2] or (view.dtype == dtype and is_mappable(view)):
        return view._replace(dtype=dtype)
    target = scratch_like(plan, view, dtype)
    if dtype.itemsize == 1:
        copy(plan, view.buffer, target.buffer)
    else:
        elementwise.convert(plan, view, target)
    return target
