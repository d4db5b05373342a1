"""A product in the form that all of its kernels take, and the arguments that they have in common."""

from math import ceil
from typing import Any, NamedTuple

from ..._formats.dtypes import BFLOAT16, FLOAT32
from ..._formats.elements import Element
from ..._formats.schemes import scales_shape
from ..._integers import align, ceil_div
from ..._launch import Buffer, Gpu, Part, Plan, TensorMap, reads, updates, writes
from ..._launch.views import View
from ..._spec import VECTOR_BYTES, DType
from ..common import blocks
from .fusion import Fusion

STEP_BYTES = 128  # of each row, which a kernel takes at a time along K

# The jobs go down a band of so many rows before they go across. Those that run at one time then cover about a
# square of the result, which reads the fewest rows of the operands.
_BAND_ROWS = 2048
_INT32_SAFE_DEPTH = 2**31 // 128**2  # a sum of fewer products of int8 codes cannot overflow an int32
_OUTPUT_BOX_ROWS = 16  # a warp's rows of the result, which TMA stores together
# A masked expert has about the first of these while a model generates, and more while it reads a prompt.
_LIKELY_LIVE_ROWS = 16, 64, 256, 1024


class Side(NamedTuple):
    """An operand or the bias, as an array of (batch, rows, columns)."""

    view: View
    repeats: int  # each of its batches serves so many consecutive batches of the result
    scales: blocks.Scales | None = None
    picks: View | None = None  # or else each batch of the result names its own

    @property
    def rows(self) -> int:
        return self.view.shape[1]

    @property
    def row_bytes(self) -> int:
        return self.view.shape[2] * self.view.dtype.itemsize

    @property
    def block(self) -> tuple[int | None, int | None]:
        """The rows and columns that share a scale. None stands for all of them."""
        if self.scales and self.scales.block:
            return self.scales.block
        return None, None

    @property
    def broadcast(self) -> dict[str, Any]:
        """The members of its `Broadcast`, in kernels/matmul/operand.cuh."""
        choice = {"picks": self.picks.per_batch} if self.picks else {"repeats": self.repeats}
        return {**choice, "count": self.view.shape[0]}

    @property
    def _pick_type(self) -> DType | None:
        return self.picks.dtype if self.picks else None

    def as_operand(self, tile_rows: int, box_rows: int | None, grouped: bool) -> Part:
        """Describe the `Operand` of kernels/matmul/operand.cuh."""
        config = {
            "DECODED": False,
            "MmaType": self.view.dtype,
            "TILE_ROWS": tile_rows,
            "VECTOR_SCALES": self._has_vector_scales(),
            "GROUPED": grouped,
            "Picks": self._pick_type,
        }
        scales = self.scales.reader(None) if self.scales else None
        return Part(config, {**self._array_arguments(box_rows), "scales": scales})

    def as_weights(self, tile_rows: int, box_rows: int | None, decoding: "Decoding", mma_type: DType) -> Part:
        """Describe the `Weights` of kernels/matmul/weights.cuh, which are decoded to `mma_type`."""
        scales = self.scales
        assert scales
        config = {
            "DECODED": True,
            "Code": decoding.element.type,
            "MmaType": mma_type,
            "TILE_ROWS": tile_rows,
            "Picks": self._pick_type,
            "SCALE_RUN": scales.view.aligned_run,
            "ZERO_POINT_RUN": (scales.zero_points or scales.view).aligned_run,
        }
        tensor_scales = decoding.tensor_scales.per_batch if decoding.tensor_scales else None
        arguments = {
            **self._array_arguments(box_rows),
            "scales": scales.reader(tensor_scales),
            "row_scales": scales_shape(scales.values, self.block)[2],
        }
        return Part(config, arguments)

    def as_bias(self) -> Part:
        """Describe the `Bias` of kernels/matmul/output.cuh."""
        view = self.view
        arguments = {"data": reads(view.slot), "strides": view.strides, "own_batch": self.broadcast}
        return Part({"Element": view.dtype, "Picks": self._pick_type}, arguments)

    def _array_arguments(self, box_rows: int | None) -> dict[str, Any]:
        view = self.view
        arguments = {
            "data": reads(view.slot),
            "strides": tuple(stride * view.dtype.itemsize for stride in view.strides),
            "rows": self.rows,
            "row_bytes": self.row_bytes,
            "own_batch": self.broadcast,
        }
        if box_rows:
            arguments["map"] = tensor_map(view, box_rows)
        return arguments

    def _has_vector_scales(self) -> bool:
        """Whether a row's scales for four steps are one aligned vector of float32."""
        if not self.scales or self.block[1] != STEP_BYTES:
            return False
        return self.scales.view.dtype == FLOAT32 and self.scales.view.is_aligned(4)


class Decoding(NamedTuple):
    """What a kernel needs, beside b's `Side`, to decode b in registers."""

    element: Element
    tensor_scales: View | None


class Counts(NamedTuple):
    """How many live rows each expert has. Only the kernel can read them."""

    view: View
    grouped: bool  # they are `group_sizes`, so the experts' rows follow one another in one matrix
    first_row: Buffer | None  # where the grouped experts begin, on a device that has a shard of them

    def as_mask(self) -> Part:
        """Describe the `Mask` of kernels/common/mask.cuh."""
        return Part({"Count": self.view.dtype}, {"counts": self.view.per_batch})


class Workload(NamedTuple):
    """How many batches are expected to have live rows, and how many each of those has on average."""

    batches: float
    rows: float
    even: bool = True  # they all have the same number

    def tiles_down(self, tile_rows: int) -> float:
        """Estimate how many rows of tiles the batches have in all."""
        if self.even:
            return self.batches * ceil(self.rows / tile_rows)
        # A batch's last tile is half empty on average.
        return self.batches * max(self.rows / tile_rows + 0.5, 1)


class Product(NamedTuple):
    """`out = a @ b.mT + bias`, of arrays of rank 3. The rows of a and b are mappable (`is_mappable`)."""

    a: Side
    b: Side
    bias: Side | None
    out: View
    decoding: Decoding | None  # if the tensor cores cannot take b's codes as they are
    counts: Counts | None  # if the batches are experts
    ranges: Buffer | None  # if each batch sums its own range of K
    constant_b: bool  # nothing writes b's codes or scales, so they may be read at any time
    fusion: Fusion = Fusion()

    @property
    def grouped(self) -> bool:
        return self.counts is not None and self.counts.grouped

    @property
    def batches(self) -> int:
        """Each expert counts as a batch, even where they share one matrix of the result."""
        return self.counts.view.shape[0] if self.counts else self.out.shape[0]

    @property
    def steps(self) -> int:
        """K is summed in so many steps, each of STEP_BYTES of b's rows."""
        return ceil_div(self.b.row_bytes, STEP_BYTES)

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to sum."""
        return not (self.steps and self.batches)

    @property
    def a_panels(self) -> int:
        """A step meets so many times STEP_BYTES of a's rows. Beside decoded weights, a has 16-bit values."""
        return 2 * self.decoding.element.per_byte if self.decoding else 1

    @property
    def _fits_int32(self) -> bool:
        return self.b.row_bytes < _INT32_SAFE_DEPTH

    @property
    def promotes(self) -> bool:
        """As `Accumulation::PROMOTES`, in kernels/matmul/accumulator.cuh."""
        dtype = self.a.view.dtype
        has_inner_scales = bool(self.a.block[1] or self.b.block[1])
        is_exact = dtype.kind == "i" and not has_inner_scales and self._fits_int32
        return dtype.itemsize == 1 and not is_exact

    @property
    def row_end(self) -> str:
        """Name the `RowEnd` of kernels/matmul/streamed_row.cuh."""
        if self.b.row_bytes % VECTOR_BYTES:
            return "RowEnd::Anywhere"
        is_whole = self.a.row_bytes == self.steps * self.a_panels * STEP_BYTES
        return "RowEnd::WithStep" if is_whole else "RowEnd::WithChunk"

    @property
    def workloads(self) -> list[Workload]:
        """The workloads that a choice of tiles should suit, from the most rows to the fewest.

        A plan cannot read the counts, so for experts these are guesses.
        """
        batches, rows = max(self.batches, 1), self.a.rows
        if self.grouped:
            # Suppose that a router sends each row to an expert at random.
            chance_of_no_rows = (1 - 1 / batches) ** rows
            live_batches = batches * (1 - chance_of_no_rows)
            return [Workload(live_batches, rows / live_batches, even=batches == 1)]
        row_counts = [rows]
        if self.counts:
            row_counts += [fewer for fewer in reversed(_LIKELY_LIVE_ROWS) if fewer < rows]
        return [Workload(batches, count) for count in row_counts]

    def most_jobs(self, job_rows: int, job_cols: int) -> int:
        """Count the jobs of this size that cover the result, for the counts that need the most."""
        _, m, n = self.out.shape
        if self.grouped:
            dead_rows = min(self.batches, m) * (job_rows - 1)  # at worst, each group's last job has one row
            jobs_down = (m + dead_rows) // job_rows
        else:
            jobs_down = self.batches * ceil_div(m, job_rows)
        return max(jobs_down, 1) * ceil_div(n, job_cols)

    def a_part(self, tile_rows: int, box_rows: int | None = None) -> Part:
        """Describe the kernel's `a`. If TMA loads it, it does so `box_rows` at a time."""
        return self.a.as_operand(tile_rows, box_rows, self.grouped)

    def b_part(self, tile_rows: int, box_rows: int | None = None) -> Part:
        """Describe the kernel's `b`. If TMA loads it, it does so `box_rows` at a time."""
        if self.decoding:
            return self.b.as_weights(tile_rows, box_rows, self.decoding, self.a.view.dtype)
        return self.b.as_operand(tile_rows, box_rows, grouped=False)

    def schedule_part(
        self,
        job_rows: int,
        job_cols: int,
        multicast_ctas: int = 1,
        splits: int = 1,
        multicast_a: bool = False,
    ) -> Part:
        """Describe the `Schedule` of kernels/matmul/schedule.cuh, for jobs of this size."""
        _, m, n = self.out.shape
        jobs_down = ceil_div(m, job_rows)
        arguments: dict[str, Any] = {
            "batches": self.batches,
            "rows": m,
            "jobs_down": jobs_down,
            "jobs_across": ceil_div(n, job_cols),
            "band_height": min(_BAND_ROWS // job_rows, jobs_down),
            "multicast_ctas": multicast_ctas,
            "splits": splits,
            "steps": self.steps,
            "multicast_a": multicast_a,
            "mask": self.counts.as_mask() if self.counts else None,
            "ranges": self._ranges_part(),
        }
        if self.counts and self.counts.first_row:
            arguments["first_row"] = reads(self.counts.first_row.slot)
        return Part({"GROUPED": self.grouped}, arguments)

    def launch(
        self,
        plan: Plan,
        kernel: str,
        config: dict[str, Any],
        arguments: dict[str, Any],
        *,
        shared_bytes: int,
        stores_by_tma: bool = False,
        keeps_out: bool = False,
        **options: Any,
    ) -> None:
        """Launch a kernel of kernels/matmul/, adding the bias and the result to its own arguments.

        With `keeps_out`, an earlier launch has written part of the result. The `options` are those of
        `Plan.launch`.
        """
        config = {"FITS_INT32": self._fits_int32, "SHARED_BYTES": shared_bytes, **config}
        bias = self.bias.as_bias() if self.bias else None
        arguments = {**arguments, "bias": bias, "out": self._output_part(stores_by_tma, keeps_out)}
        plan.launch(f"matmul/{kernel}", config, arguments, shared_bytes=shared_bytes, **options)

    def _ranges_part(self) -> Part | None:
        if not self.ranges:
            return None
        step_cols = self.a_panels * STEP_BYTES // self.a.view.dtype.itemsize
        return Part({"STEP_COLS": step_cols}, {"bounds": reads(self.ranges.slot)})

    def _output_part(self, uses_tma: bool, keeps_out: bool) -> Part:
        access = self.out.access(VECTOR_BYTES // self.out.dtype.itemsize)
        part = self.fusion.output_part(
            self.out.part(updates if keeps_out else writes, access, USES_TMA=uses_tma)
        )
        if uses_tma:
            return Part(part.config, {**part.arguments, "map": tensor_map(self.out, _OUTPUT_BOX_ROWS)})
        return part


def has_mma(gpu: Gpu, dtype: DType) -> bool:
    """Whether mma.sync takes operands of this dtype."""
    if dtype.kind == "i":
        return True
    if dtype.itemsize == 1:  # FP8
        return gpu.arch >= 89 and gpu.cuda >= 12040
    if dtype == BFLOAT16:
        return gpu.arch >= 80
    return dtype.itemsize == 2


def suits_mma(gpu: Gpu, dtype: DType) -> bool:
    """Whether mma.sync takes operands of this dtype, as they are or, if they are FP8, widened to float16."""
    return dtype.itemsize == 1 or has_mma(gpu, dtype)


def is_mappable(view: View) -> bool:
    """Whether its rows are contiguous, aligned and apart from one another, as TMA and cp.async need."""
    batches, rows, cols = view.shape
    batch_stride, row_stride, col_stride = view.strides
    offsets = view.misalignment, batch_stride * view.dtype.itemsize, row_stride * view.dtype.itemsize
    aligned = all(offset % VECTOR_BYTES == 0 for offset in offsets)
    apart = (batches == 1 or batch_stride > 0) and (rows == 1 or row_stride >= cols)
    return col_stride == 1 and aligned and apart


def tensor_map(view: View, box_rows: int) -> TensorMap:
    """Describe a mappable view to TMA, which moves it in boxes of `box_rows` by STEP_BYTES."""
    batches, rows, cols = view.shape
    batch_stride, row_stride, _ = view.strides
    itemsize = view.dtype.itemsize
    # An axis of length 1 may have a stride of 0, in whose place the map gets a dense array's.
    row_pitch = row_stride * itemsize or align(cols * itemsize, VECTOR_BYTES)
    batch_pitch = batch_stride * itemsize or rows * row_pitch
    return TensorMap(view.slot, (batches, rows, cols * itemsize), (batch_pitch, row_pitch), box_rows)
