"""A product as both of its kernels are given it."""

from typing import Any, NamedTuple

from ..._formats.dtypes import FLOAT32
from ..._formats.elements import Element
from ..._formats.schemes import scales_shape
from ..._integers import align, ceil_div
from ..._launch import Buffer, Part, Plan, TensorMap, reads, writes
from ..._launch.views import View
from ..._spec import VECTOR_BYTES, DType
from ..common import blocks
from ..common.masks import MASK

STEP_BYTES = 128
_BAND_ROWS = 2048  # the tiles that run at once then cover about a square, which reads the least
_FEW_ROWS = 16  # what a masked expert has while a model generates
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

    def part(self, tile_rows: int, box_rows: int = 0, more: Part | None = None, packed: bool = False) -> Part:
        """With a tensor map, if it has `box_rows`."""
        view, more = self.view, more or self._as_it_is(packed)
        strides = tuple(stride * view.dtype.itemsize for stride in view.strides)
        arguments = {"data": reads(view.slot), "strides": strides, "rows": self.rows, "row_bytes": self.bytes}
        mapped = {"map": tensor_map(view, box_rows)} if box_rows else {}
        return Part(
            {"TILE_ROWS": tile_rows, **more.config},
            {**arguments, "own_batch": self.own, **mapped, **more.arguments},
        )

    def _as_it_is(self, packed: bool) -> Part:
        scales = self.scales
        by_steps = scales and self.block[1] == STEP_BYTES and scales.view.dtype == FLOAT32
        in_fours = bool(scales and by_steps and scales.view.is_aligned(4))
        config = {"DECODED": False, "MmaType": self.view.dtype, "VECTOR_SCALES": in_fours, "GROUPED": packed}
        return Part(config, {"scales": scales and scales.reader(None)})


class Decoding(NamedTuple):
    """What else it takes to decode b in registers. kernels/matmul/weights.cuh."""

    element: Element
    tensor_scales: View | None

    def part(self, b: Side, value: DType) -> Part:
        assert b.scales
        view, zeros = b.scales.view, b.scales.zero_points
        arguments = {
            "scales": b.scales.reader(self.tensor_scales and self.tensor_scales.per_batch),
            "row_scales": scales_shape(b.scales.values, b.block)[2],
        }
        types = {"Code": self.element.type, "MmaType": value}
        runs = {"SCALE_RUN": view.aligned_run, "ZERO_POINT_RUN": (zeros or view).aligned_run}
        return Part({"DECODED": True, **types, **runs}, arguments)


class Counts(NamedTuple):
    """Of experts' live rows. kernels/common/mask.cuh."""

    view: View
    packed: bool  # they are `group_sizes`
    first_row: Buffer | None


class Load(NamedTuple):
    """So many batches have live rows, and have so many on average."""

    batches: float
    rows: float
    even: bool = True

    def tiles(self, rows: int) -> float:
        """Down all the batches."""
        return self.batches * (-(-self.rows // rows) if self.even else max(self.rows / rows + 0.5, 1))


class Product(NamedTuple):
    a: Side
    b: Side
    bias: Side | None
    out: View
    decoding: Decoding | None
    counts: Counts | None
    ranges: Buffer | None

    @property
    def packed(self) -> bool:
        return bool(self.counts and self.counts.packed)

    @property
    def batches(self) -> int:
        return (self.counts.view if self.counts else self.out).shape[0]

    @property
    def loads(self) -> list[Load]:
        """Those that a tiling should suit. Counts are not known until the kernel runs."""
        batches, rows = max(self.batches, 1), self.a.rows
        if self.packed:  # as a router that chooses at random
            live = batches * (1 - (1 - 1 / batches) ** rows)
            return [Load(live, rows / live, even=batches == 1)]
        fewer = {min(rows, _FEW_ROWS * 4**i) for i in range(4)} if self.counts else ()
        return [Load(batches, each) for each in sorted({rows, *fewer}, reverse=True)]

    @property
    def steps(self) -> int:
        return ceil_div(self.b.bytes, STEP_BYTES)

    @property
    def summed(self) -> float:
        """The share of the steps that a batch takes, on average."""
        return 1 / self.batches if self.ranges else 1

    @property
    def panels(self) -> int:
        """Of a, in a step."""
        return 2 * self.decoding.element.per_byte if self.decoding else 1

    def a_part(self, tile_rows: int, box_rows: int = 0) -> Part:
        return self.a.part(tile_rows, box_rows, packed=self.packed)

    def b_part(self, tile_rows: int, box_rows: int = 0) -> Part:
        more = self.decoding and self.decoding.part(self.b, self.a.view.dtype)
        return self.b.part(tile_rows, box_rows, more)

    def most_tiles(self, rows: int, cols: int) -> int:
        """Whatever the counts are."""
        _, m, n = self.out.shape
        spare = min(self.batches, m) * (rows - 1)  # in each group's last tile
        down = (m + spare) // rows if self.packed else self.batches * ceil_div(m, rows)
        return max(down, 1) * ceil_div(n, cols)

    def schedule(
        self, rows: int, cols: int, sharers: int = 1, splits: int = 1, share_a: bool = False
    ) -> Part:
        """kernels/matmul/schedule.cuh, for clusters that cover so many rows and columns."""
        (_, m, n), counts = self.out.shape, self.counts
        tiles = {
            "batches": self.batches,
            "rows": m,
            "jobs_down": ceil_div(m, rows),
            "jobs_across": ceil_div(n, cols),
        }
        shares = {"multicast_ctas": sharers, "splits": splits, "steps": self.steps, "multicast_a": share_a}
        arguments: dict[str, Any] = {
            **tiles,
            "band_height": min(_BAND_ROWS // rows, tiles["jobs_down"]),
            **shares,
        }
        arguments["mask"] = counts and MASK.part({MASK.name: counts.view})
        values = self.panels * STEP_BYTES // self.a.view.dtype.itemsize
        arguments["ranges"] = self.ranges and Part({"STEP_COLS": values}, {"bounds": reads(self.ranges.slot)})
        if counts and counts.first_row:
            arguments["first_row"] = reads(counts.first_row.slot)
        return Part({"GROUPED": self.packed}, arguments)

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
            {
                "data": reads(self.bias.view.slot),
                "strides": self.bias.view.strides,
                "own_batch": self.bias.own,
            },
        )
        out = self.out.part(writes, self.out.access(VECTOR_BYTES // self.out.dtype.itemsize), USES_TMA=mapped)
        if mapped:
            out = out._replace(arguments={**out.arguments, "map": tensor_map(self.out, 16)})
        config = {
            "FITS_INT32": self.b.bytes < _EXACT_DEPTH,
            "SHARED_BYTES": options["shared_bytes"],
            **config,
        }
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
