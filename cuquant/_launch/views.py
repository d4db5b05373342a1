"""Folds arrays of any rank into the (batch, rows, cols) that kernels see, copying those that do not fold."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from math import gcd, prod
from typing import Any, NamedTuple

from .._formats.elements import Element
from .._integers import ceil_div
from .._spec import VECTOR_BYTES, DType, Shape, Spec
from .entry import Part, Pointer, fast_divmod, reads, writes
from .plan import Buffer, Plan

_UNITS = {1: "u8", 2: "u16", 4: "u32", 8: "Vector<2>", 16: "Vector<4>"}
_COPY_THREADS = 256


class View(NamedTuple):
    """A folded buffer."""

    slot: int
    dtype: DType
    shape: Shape
    strides: Shape  # in elements, or in bytes where several codes share one
    misalignment: int
    divisibility: int  # divides the width, however many rows there are
    joined: bool = False  # the one row was many, so its length must not shape a kernel
    masked: bool = False  # a batch may end at any row
    per_byte: int = 1
    paired: bool = False  # each element stands for two that lie side by side, and move together

    @classmethod
    def dense(cls, buffer: Buffer) -> "View":
        """Of new scratch of rank 3."""
        _, rows, cols = buffer.spec.shape
        return cls(
            buffer.slot, buffer.spec.dtype, buffer.spec.shape, (rows * cols, cols, 1), 0, divisibility=cols
        )

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize // self.per_byte

    @property
    def is_transposed(self) -> bool:
        return self.strides[1] == 1 and self.strides[2] not in (0, 1) and self.per_byte == 1

    @property
    def is_flat(self) -> bool:
        """Whether the elements lie end to end, in C order."""
        cols, spare = divmod(self.shape[2] * self.bits, 8 * self.dtype.itemsize)
        dense = (self.shape[1] * cols, cols, 1)
        return not spare and all(
            n == 1 or s == d for n, s, d in zip(self.shape, self.strides, dense, strict=True)
        )

    @property
    def transposed(self) -> "View":
        (batches, rows, cols), (batch, row, col) = self.shape, self.strides
        divisibility = 1 if self.masked else rows
        return self._replace(
            shape=(batches, cols, rows), strides=(batch, col, row), divisibility=divisibility, paired=False
        )

    @property
    def buffer(self) -> Buffer:
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        return Buffer(self.slot, Spec(self.shape, strides, self.dtype, self.misalignment))

    def narrowed(self, cols: int) -> "View":
        """The first columns."""
        return self._replace(shape=(*self.shape[:2], cols), divisibility=cols)

    def as_codes(self, element: Element, width: int) -> "View":
        """Bytes as the codes that share them. Other codes are elements already."""
        if element.per_byte == 1:
            return self
        return self._replace(dtype=element.type, per_byte=element.per_byte).narrowed(width)

    def access(self, pack: int, *, shift: bool = True) -> str:
        """The fastest `Access` by which kernels can move `pack` elements of a row."""
        itemsize, size = self.dtype.itemsize, pack * (1 + self.paired) * self.bits // 8
        if self.strides[2] != 1:
            return "Strided"
        if itemsize == 8 or size < 4:
            return "Singly"
        offset = gcd(self.misalignment, *(stride * itemsize for stride in self.strides[:2]))
        aligned = offset % min(size, VECTOR_BYTES) == 0 and self.divisibility % pack == 0
        return "Aligned" if aligned else "Shifted" if shift else "Singly"

    def is_aligned(self, pack: int) -> bool:
        return self.access(pack) == "Aligned"

    @property
    def aligned_run(self) -> int:
        """The most elements that can move at once, all through every row, or 0 if they lie apart."""
        size = self.dtype.itemsize
        lengths = (n * size for n in (*self.strides[:2], self.shape[2]))
        return max(gcd(VECTOR_BYTES, self.misalignment, *lengths) // size, 1) if self.strides[2] == 1 else 0

    def part(self, pointer: Callable[[int], Pointer], access: str, **constants: Any) -> Part:
        """As one of a kernel's arrays, which it `reads` or `writes`."""
        config = {"Element": self.dtype, "ACCESS": f"Access::{access}", **constants}
        return Part(config, {"data": pointer(self.slot), "strides": self.strides})

    @property
    def per_batch(self) -> dict[str, Any]:
        """As the kernels' `PerBatch`."""
        return {"data": reads(self.slot), "stride": self.strides[0]}


def per_batch(buffer: Buffer) -> Buffer:
    """With axes for rows and columns, so that it folds as the arrays that it goes with."""
    spec = buffer.spec
    return buffer._replace(spec=spec._replace(shape=(*spec.shape, 1, 1), strides=(*spec.strides, 0, 0)))


@contextmanager
def folded(
    plan: Plan, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer], *, keep_rows: bool = False
) -> Iterator[dict[str, View]]:
    """Views of buffers whose leading axes are alike. With `keep_rows`, the last two axes stay apart.

    A buffer of rank 0 is broadcast. Launch the kernels inside the block: copies back follow them.
    """
    operands = {**inputs, **outputs}
    rank = max([2, *(len(buffer.spec.shape) for buffer in operands.values())])
    buffers = {name: Buffer(slot, spec.with_rank(rank)) for name, (slot, spec) in operands.items()}
    # With a batch stride and a row stride, one leading axis may be discontiguous. Where operands disagree on
    # which, those with another are copied.
    common = set[int]().union(*(_discontiguous(buffer.spec) for buffer in buffers.values()))
    split = rank - 2 if keep_rows or len(common) > 1 else min(common, default=0)

    copies_back = []
    for name, buffer in buffers.items():
        if not _splits_at(buffer.spec, split) or is_misaligned(buffer.spec):
            buffers[name] = plan.scratch(buffer.spec.shape, buffer.spec.dtype)
            if name in inputs:
                copy(plan, buffer, buffers[name])
            else:
                copies_back.append((buffers[name], buffer))
    yield {name: _view(buffer, split) for name, buffer in buffers.items()}
    for source, target in copies_back:
        copy(plan, source, target)


def view_in_place(buffer: Buffer, name: str) -> View:
    """Of a buffer that is too large to copy. Its last two axes stay apart."""
    split = len(buffer.spec.shape) - 2
    if not _splits_at(buffer.spec, split) or is_misaligned(buffer.spec):
        raise ValueError(
            f"{name} must be aligned to its dtype, and evenly spaced along the axes between its first and "
            f"its last two, got strides {buffer.spec.strides} in a slot"
        )
    return _view(buffer, split)


def first_entry(buffer: Buffer, name: str) -> tuple[View, int]:
    """View ``buffer[0]`` in place, as aligned as every entry is. Also give the stride between entries."""
    whole = buffer.spec
    misalignment = gcd(whole.misalignment, whole.strides[0], VECTOR_BYTES) % VECTOR_BYTES
    entry = Spec(whole.shape[1:], whole.strides[1:], whole.dtype, misalignment)
    return view_in_place(buffer._replace(spec=entry), name), whole.strides[0] // whole.dtype.itemsize


def as_one_row(*views: View) -> list[View]:
    """Join the rows of views of one shape, if all are flat."""
    size = prod(views[0].shape)
    if size and not all(view.is_flat for view in views):
        return list(views)
    return [view._replace(shape=(1, 1, size), strides=(0, 0, 1), joined=True) for view in views]


def copy(plan: Plan, source: Buffer, target: Buffer) -> None:
    a, b = source.spec, target.spec
    axes, run = list(zip(a.shape, a.strides, b.strides, strict=True)), a.dtype.itemsize
    if axes and a.strides[-1] == b.strides[-1] == run:
        run *= axes.pop()[0]
    unit = gcd(VECTOR_BYTES, run, a.misalignment, b.misalignment, *(s for axis in axes for s in axis[1:]))
    axes.append((run // unit, unit, unit))
    if units := prod(axis[0] for axis in axes):
        arguments = {
            "from": reads(source.slot),
            "to": writes(target.slot),
            "units": units,
            "axes": [{"size": fast_divmod(n), "from": one, "to": other} for n, one, other in reversed(axes)],
        }
        config = {"Unit": _UNITS[unit], "RANK": len(axes)}
        plan.launch(
            "common/copy", config, arguments, ctas=ceil_div(units, _COPY_THREADS), threads=_COPY_THREADS
        )


def dense_copy(plan: Plan, source: Buffer) -> Buffer:
    target = plan.scratch(source.spec.shape, source.spec.dtype)
    copy(plan, source, target)
    return target


def aligned_to_dtype(plan: Plan, buffer: Buffer) -> Buffer:
    """The buffer, or a copy if kernels cannot address its elements."""
    return dense_copy(plan, buffer) if is_misaligned(buffer.spec) else buffer


def _discontiguous(spec: Spec, start: int = 0, stop: int = -1) -> set[int]:
    """The axes in a range that do not continue the one before them in memory."""
    axes = [axis for axis in range(len(spec.shape))[start:stop] if spec.shape[axis] > 1 and spec.size]
    return {b for a, b in pairwise(axes) if spec.strides[a] != spec.strides[b] * spec.shape[b]}


def _splits_at(spec: Spec, split: int) -> bool:
    return not _discontiguous(spec, 0, split) and not _discontiguous(spec, split)


def is_misaligned(spec: Spec) -> bool:
    return gcd(spec.misalignment, *spec.strides) % spec.dtype.itemsize != 0


def _view(buffer: Buffer, split: int) -> View:
    shape, strides, dtype, misalignment, _ = buffer.spec
    groups = [range(split), range(split, len(shape) - 1), range(len(shape) - 1, len(shape))]
    steps = [[strides[a] // dtype.itemsize for a in group if shape[a] > 1] for group in groups]
    # The stride of a lone row means nothing. Zero keeps it from counting against the alignment.
    folded_strides = tuple(step[-1] if step else idle for step, idle in zip(steps, (0, 0, 1), strict=True))
    sizes = tuple(prod(shape[a] for a in group) for group in groups)
    return View(buffer.slot, dtype, sizes, folded_strides, misalignment, divisibility=shape[-1])
