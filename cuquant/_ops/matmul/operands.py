"""A product's arrays as its kernels take them: folded to rank 3, in aligned rows of codes or of one dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import gcd, prod
from typing import Any, NamedTuple

from ..._formats.dtypes import FLOAT32
from ..._formats.schemes import element_of, values_shape
from ..._integers import align, ceil_div
from ..._launch import Buffer, Part, Plan, TensorMap, reads, writes
from ..._launch.views import View, copy, folded
from ..._spec import VECTOR_BYTES, DType, Shape, Spec
from .. import elementwise
from ..base import Buffers
from ..cast import blocks
from ..cast.dequantize import Dequantize

STEP_BYTES = 128
_BAND_ROWS = 2048  # the tiles that run at once then cover about a square, which reads the least
_EXACT_DEPTH = 2**31 // 128**2  # of int8 codes, which any less of cannot overflow int32


class Operand(NamedTuple):
    """A reader's inputs or, with no reader, the values as "out"."""

    buffers: Buffers
    reader: Dequantize | None

    @property
    def main(self) -> Buffer:
        return self.buffers["codes" if self.reader else "out"]

    @property
    def keeps_rows(self) -> bool:
        """Whether its scales must know where a matrix ends."""
        return bool(
            self.reader and (blocks.spans_rows(self.reader.scheme.block) or self.reader.layout.is_tiled)
        )


class Side(NamedTuple):
    """An operand as kernels/matmul/operand.cuh has it."""

    view: View
    scales: blocks.Scales | None

    @property
    def rows(self) -> int:
        return self.view.shape[1]

    @property
    def has_inner_scales(self) -> bool:
        return bool(self.scales and self.scales.block and self.scales.block[1])

    @property
    def _has_scales_in_fours(self) -> bool:
        scales = self.scales
        by_steps = scales and scales.block and scales.block[1] == STEP_BYTES and scales.view.dtype == FLOAT32
        return bool(scales and by_steps and scales.view.is_aligned(4))

    def part(self, tile_rows: int, box_rows: int = 0) -> Part:
        view = self.view
        arguments = {
            "data": reads(view.slot),
            "strides": tuple(stride * view.dtype.itemsize for stride in view.strides),
            "rows": self.rows,
            "scales": self.scales and self.scales.reader(None),
        }
        mapped = {"map": tensor_map(view, box_rows)} if box_rows else {}
        return Part(
            {"Element": view.dtype, "ROWS": tile_rows, "SCALES_IN_FOURS": self._has_scales_in_fours},
            arguments | mapped,
        )


class Product(NamedTuple):
    a: Side
    b: Side
    bias: View | None
    out: View

    @property
    def depth(self) -> int:
        """In bytes."""
        return self.a.view.shape[2] * self.a.view.dtype.itemsize

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, STEP_BYTES)

    def tiles(self, rows: int, cols: int) -> Shape:
        batches, m, n = self.out.shape
        return batches, ceil_div(m, rows), ceil_div(n, cols)

    def schedule(self, rows: int, cols: int, sharers: int = 1, splits: int = 1) -> dict[str, int]:
        """kernels/matmul/schedule.cuh, for clusters that cover so many rows and columns."""
        batches, down, across = self.tiles(rows, cols)
        counts = {"jobs": batches * down * across, "down": down, "across": across}
        return counts | {
            "band": min(_BAND_ROWS // rows, down),
            "sharers": sharers,
            "splits": splits,
            "steps": self.steps,
        }

    def launch(
        self,
        plan: Plan,
        file: str,
        config: dict[str, Any],
        arguments: dict[str, Any],
        mapped: bool = False,
        **options: Any,
    ) -> None:
        """With what both kernels take. A `mapped` result goes through the copy engine."""
        bias = self.bias and Part(
            {"Element": self.bias.dtype}, {"data": reads(self.bias.slot), "strides": self.bias.strides}
        )
        out = self.out.part(writes, self.out.access(VECTOR_BYTES // self.out.dtype.itemsize), MAPPED=mapped)
        if mapped:
            out = out._replace(arguments={**out.arguments, "map": tensor_map(self.out, 16)})
        config = {"EXACT": self.depth < _EXACT_DEPTH, "SHARED_BYTES": options["shared_bytes"], **config}
        plan.launch(f"matmul/{file}", config, {**arguments, "bias": bias, "out": out}, **options)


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


def is_mappable(view: View) -> bool:
    """Whether its rows are contiguous, aligned and apart, as the copy engine and cp.async need."""
    (_, rows, cols), (batch, row, col), size = view.shape, view.strides, view.dtype.itemsize
    aligned = gcd(view.misalignment, batch * size, row * size) % VECTOR_BYTES == 0
    return aligned and col == 1 and batch >= 0 and (rows == 1 or row >= cols)


def tensor_map(view: View, box_rows: int) -> TensorMap:
    (batches, rows, cols), (batch, row, _), size = view.shape, view.strides, view.dtype.itemsize
    pitch = row * size or align(cols * size, VECTOR_BYTES)
    shape = batches if batch else 1, rows, cols * size
    return TensorMap(view.slot, shape, (batch * size or rows * pitch, pitch), box_rows)


@contextmanager
def arranged(
    plan: Plan, a: Operand, b: Operand, bias: Buffer | None, out: Buffer, working: DType
) -> Iterator[Product]:
    """Launch the kernel inside the block."""
    as_codes = multiplies_codes(a.reader, b.reader) and a.main.spec.size > 0
    if not as_codes:
        a, b = _dequantized(plan, a, working), _dequantized(plan, b, working)
    of_a, of_b = _named("a", a), _named("b", b)
    if bias:
        of_b["bias"] = bias._replace(spec=_with_one_row(bias.spec))

    # Against one matrix of b, a's batches are just more rows.
    batch, is_shared = out.spec.shape[:-2], all(prod(each.spec.shape[:-2]) == 1 for each in of_b.values())
    together = {name: _broadcast(each, batch) for name, each in (of_a if is_shared else of_a | of_b).items()}
    with (
        folded(plan, of_b if is_shared else {}, {}, keep_rows=True) as alone,
        folded(plan, together, {"out": out}, keep_rows=a.keeps_rows or not is_shared) as views,
    ):
        views |= alone

        def side(name: str, reader: Dequantize | None) -> Side:
            view = _readable(plan, views[name], views[name].dtype if reader else working)
            scales = reader and blocks.Scales(
                views[f"{name}.scales"], view.shape, reader.scheme.block, reader.layout
            )
            return Side(view, scales)

        yield Product(side("a", a.reader), side("b", b.reader), views.get("bias"), views["out"])


def _dequantized(plan: Plan, operand: Operand, dtype: DType) -> Operand:
    if not (reader := operand.reader):
        return operand
    values = _aligned_scratch(plan, values_shape(operand.main.spec.shape, reader.scheme, reader.odd), dtype)
    reader._replace(dtype=dtype).plan(plan, {**operand.buffers, "out": values})
    return Operand({"out": values}, None)


def _named(name: str, operand: Operand) -> dict[str, Buffer]:
    if not operand.reader:
        return {name: operand.main}
    scales = blocks.foldable(operand.buffers["scales"], operand.reader.layout)
    return {name: operand.main, f"{name}.scales": scales}


def _with_one_row(spec: Spec) -> Spec:
    (*batch, cols), (*strides, step) = spec.shape, spec.strides
    return spec._replace(shape=(*batch, 1, cols), strides=(*strides, 0, step))


def _broadcast(buffer: Buffer, batch: Shape) -> Buffer:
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
    once = view._replace(shape=(view.shape[0] if view.strides[0] else 1, *view.shape[1:]))
    with folded(plan, {}, {"copy": _aligned_scratch(plan, once.shape, dtype)}, keep_rows=True) as views:
        target = views["copy"]
    if dtype.itemsize == 1:
        copy(plan, once.buffer, target.buffer)
    else:
        elementwise.convert(plan, once, target)
    return target._replace(shape=view.shape)
