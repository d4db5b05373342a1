"""A product as both of its kernels are given it."""

from typing import Any, NamedTuple

from ..._formats.dtypes import FLOAT32
from ..._formats.elements import Element
from ..._formats.schemes import scales_shape
from ..._integers import align, ceil_div
from ..._launch import Part, Plan, TensorMap, reads, writes
from ..._launch.views import View
from ..._spec import VECTOR_BYTES, DType, Shape
from ..cast import blocks

STEP_BYTES = 128
_BAND_ROWS = 2048  # the tiles that run at once then cover about a square, which reads the least
_EXACT_DEPTH = 2**31 // 128**2  # of int8 codes, which any less of cannot overflow int32


class Side(NamedTuple):
    """An operand, or the bias. kernels/matmul/operand.cuh."""

    view: View
    repeats: int  # how many of the result's batches in a row each of its own serves
    scales: blocks.Scales | None = None

    @property
    def rows(self) -> int:
        return self.view.shape[1]

    @property
    def bytes(self) -> int:
        """In a row."""
        return self.view.shape[2] * self.view.dtype.itemsize

    @property
    def block(self) -> tuple[int | None, int | None]:
        return (self.scales and self.scales.block) or (None, None)

    @property
    def own(self) -> dict[str, int]:
        return {"repeats": self.repeats, "count": self.view.shape[0]}

    def part(self, tile_rows: int, box_rows: int = 0, more: Part | None = None) -> Part:
        """With a tensor map, if it has `box_rows`."""
        view, more = self.view, more or self._as_it_is()
        strides = tuple(stride * view.dtype.itemsize for stride in view.strides)
        arguments = {"data": reads(view.slot), "strides": strides, "rows": self.rows, "bytes": self.bytes}
        mapped = {"map": tensor_map(view, box_rows)} if box_rows else {}
        return Part(
            {"ROWS": tile_rows, **more.config}, {**arguments, "own": self.own, **mapped, **more.arguments}
        )

    def _as_it_is(self) -> Part:
        scales = self.scales
        by_steps = scales and self.block[1] == STEP_BYTES and scales.view.dtype == FLOAT32
        in_fours = bool(scales and by_steps and scales.view.is_aligned(4))
        config = {"DECODED": False, "Element": self.view.dtype, "SCALES_IN_FOURS": in_fours}
        return Part(config, {"scales": scales and scales.reader(None)})


class Decoding(NamedTuple):
    """What else it takes to decode b in registers. kernels/matmul/weights.cuh."""

    element: Element
    tensor_scales: View | None

    def part(self, b: Side, value: DType, run_bytes: int) -> Part:
        """A thread loads `run_bytes` of a row's scales at once, or with 0 those of a step."""
        assert b.scales
        view, zeros, depth = b.scales.view, b.scales.zero_points, STEP_BYTES * self.element.per_byte
        count = run_bytes // view.dtype.itemsize or max(depth // (b.block[1] or depth), 1)
        arguments = {
            "scales": b.scales.reader(self.tensor_scales and self.tensor_scales.per_batch),
            "blocks": scales_shape(b.scales.values, b.block)[2],
        }
        types = {"Element": self.element.type, "Value": value}
        arrays = {"SCALE_ACCESS": view, "ZERO_POINT_ACCESS": zeros or view}
        accesses = {name: f"Access::{array.access(count)}" for name, array in arrays.items()}
        return Part({"DECODED": True, **types, **accesses}, arguments)


class Product(NamedTuple):
    a: Side
    b: Side
    bias: Side | None
    out: View
    decoding: Decoding | None

    @property
    def steps(self) -> int:
        return ceil_div(self.b.bytes, STEP_BYTES)

    @property
    def panels(self) -> int:
        """Of a, in a step."""
        return 2 * self.decoding.element.per_byte if self.decoding else 1

    def b_part(self, tile_rows: int, box_rows: int = 0, run_bytes: int = 0) -> Part:
        more = self.decoding and self.decoding.part(self.b, self.a.view.dtype, run_bytes)
        return self.b.part(tile_rows, box_rows, more)

    def tiles(self, rows: int, cols: int) -> Shape:
        batches, m, n = self.out.shape
        return batches, ceil_div(m, rows), ceil_div(n, cols)

    def schedule(self, rows: int, cols: int, sharers: int = 1, splits: int = 1) -> dict[str, int]:
        """kernels/matmul/schedule.cuh, for clusters that cover so many rows and columns."""
        batches, down, across = self.tiles(rows, cols)
        tiles = {"jobs": batches * down * across, "down": down, "across": across}
        shares = {"sharers": sharers, "splits": splits, "steps": self.steps}
        return {**tiles, "band": min(_BAND_ROWS // rows, down), **shares}

    def launch(
        self,
        plan: Plan,
        file: str,
        config: dict[str, Any],
        arguments: dict[str, Any],
        mapped: bool = False,
        **options: Any,
    ) -> None:
        """With the bias and the result. A `mapped` one goes through the copy engine."""
        bias = self.bias and Part(
            {"Element": self.bias.view.dtype},
            {"data": reads(self.bias.view.slot), "strides": self.bias.view.strides, "own": self.bias.own},
        )
        out = self.out.part(writes, self.out.access(VECTOR_BYTES // self.out.dtype.itemsize), MAPPED=mapped)
        if mapped:
            out = out._replace(arguments={**out.arguments, "map": tensor_map(self.out, 16)})
        config = {"EXACT": self.b.bytes < _EXACT_DEPTH, "SHARED_BYTES": options["shared_bytes"], **config}
        plan.launch(f"matmul/{file}", config, {**arguments, "bias": bias, "out": out}, **options)


def is_mappable(view: View) -> bool:
    """Whether its rows are contiguous, aligned and apart, as the copy engine and cp.async need."""
    (batches, rows, cols), (batch, row, col), size = view.shape, view.strides, view.dtype.itemsize
    aligned = all(n % VECTOR_BYTES == 0 for n in (view.misalignment, batch * size, row * size))
    return aligned and col == 1 and (batches == 1 or batch > 0) and (rows == 1 or row >= cols)


def tensor_map(view: View, box_rows: int) -> TensorMap:
    (batches, rows, cols), (batch, row, _), size = view.shape, view.strides, view.dtype.itemsize
    pitch = row * size or align(cols * size, VECTOR_BYTES)
    return TensorMap(view.slot, (batches, rows, cols * size), (batch * size or rows * pitch, pitch), box_rows)
