"""Shares out a transform among stages and threads. See kernels/hadamard/transform.cuh."""

from functools import lru_cache
from math import lcm
from typing import Any, NamedTuple

import numpy as np

from ..._formats.dtypes import BFLOAT16
from ..._formats.matrices import Transform
from ..._integers import align, ceil_div, ceil_pow2, clamp
from ..._launch import Gpu, Part, Plan, reads
from ..._spec import DType
from .stages import MmaStage, Stage, StagedMma

_LEAST_TILE = 2048  # with less, the rate at which CTAs start is the limit
MOST_THREADS = 512
FEW_THREADS = 128  # small CTAs even out masked work, and let transforms overlap
SMALL_ORDERS = (12, 20, 28, 40)  # that a thread can multiply by in its registers
REDUCTION_BYTES = 2048  # of shared memory, in kernels/cast/blocks.cuh
CODES = 64  # that a thread takes at once, to undo their rotation
IDLE = Stage.contiguous(4, 1, 1)


class Schedule(NamedTuple):
    first: Stage | MmaStage | StagedMma
    middle: Stage
    last: Stage
    unit: int  # whole blocks, within which every stage's groups lie
    tile: int
    threads: int  # for a tile
    min_ctas: int = 0  # that the registers of a multiprocessor must hold
    prefetch: int = 0  # how many tiles ahead
    padding: int = 0  # after each unit in shared memory
    breadth: int = 1  # how many columns are transformed side by side
    live: int = 0  # a unit's part that is not cropped, unless that is all
    cluster: int = 1  # CTAs whose tiles make one block

    def part(self, plan: Plan, transform: Transform, signs: str) -> Part:
        """`signs` is "Before", "After" or "None"."""
        signed = {"Before": self.first, "After": self.last}.get(signs)
        matrix = _matrix(self.first, transform._replace(seed=None))
        flips = np.repeat(transform.flips(), self.breadth) if signed else np.empty(0)
        config = {
            **{name.title(): getattr(self, name).config(transform) for name in ("first", "middle", "last")},
            **{
                name.upper(): getattr(self, name)
                for name in ("unit", "tile", "threads", "padding", "cluster")
            },
            "PREFETCH_DISTANCE": self.prefetch,
            "LIVE": self.live or self.unit,
            "SIGNS": f"Signs::{signs}",
            "SIGNS_START": len(matrix) // 4,
            "SIGN_PERIOD": signed.period(len(flips)) if signed else 1,
        }
        table = matrix + (signed.sign_words(flips).tobytes() if signed else b"")
        return Part(config, {"table": {"words": reads(plan.table(table))}} if table else {})

    def launch(
        self, plan: Plan, file: str, config: dict[str, Any], arguments: dict[str, Any], tiles: int
    ) -> None:
        """With a CTA for each tile."""
        shared_bytes = 4 * (self.tile + self.tile // self.unit * self.padding) + 16 * (self.cluster > 1)
        plan.launch(
            file,
            config,
            arguments,
            ctas=tiles,
            threads=self.threads,
            shared_bytes=shared_bytes,
            min_ctas=self.min_ctas,
            cluster=self.cluster,
        )


def signs_of(transform: Transform) -> str:
    """When they apply, as `Signs` in kernels/hadamard/register_stage.cuh."""
    return "None" if transform.seed is None else "After" if transform.transposed else "Before"


@lru_cache(maxsize=64)
def _matrix(first: Stage | MmaStage | StagedMma, transform: Transform) -> bytes:
    return b"" if isinstance(first, Stage) else first.matrix_words(transform).tobytes()


def for_rows(order: int, width: int, x: DType, y: DType, gpu: Gpu) -> Schedule:
    """From global memory to global memory. `x` is the dtype in which values are held."""
    inner, unit = width // order, max(width, 8 if order == 1 else 4 * order)
    if order > 1 and order not in SMALL_ORDERS:
        return _rows_by_mma(_mma_stage(order, inner, x, gpu), unit, x, y, gpu)
    stages = first, middle, last = _stages(order, inner, unit, 16 // x.itemsize, 16 // y.itemsize)
    # Whole blocks, and whole warps in the last stage.
    values = max(middle.values if middle.matrix else first.values, _least_values(order, inner))
    tile = _doubled(lcm(unit, 32 * last.values), max(64 * values, _LEAST_TILE))
    threads = min(align(tile // values, 32), MOST_THREADS)
    # As few registers as the stages need without spilling.
    registers = 64 if order == 1 and max(stage.values for stage in stages) <= 32 else 128
    if first.matrix and order == 20 and threads <= 256:
        registers = 80
    elif order == 1 and tile == 8192:
        registers = 96
    min_ctas = resident_ctas(tile, threads, registers, gpu)
    # With little to add or decode for each byte, a shorter lead is better.
    heavy = first.matrix and order >= 20
    prefetch = prefetch_distance(
        tile, x, gpu, min_ctas if x != y or (heavy and order < 40 and x.itemsize == 2) else 1
    )
    prefetch = 0 if heavy and tile <= 4096 else prefetch
    padding = middle.stride if middle.matrix and inner >= 4 else 0
    return Schedule(*stages, unit, tile, threads, min_ctas, prefetch, padding)


def _least_values(order: int, inner: int) -> int:
    """For a thread. With fewer it finishes sooner, which sets the time of a small array."""
    return 16 if order == 1 and 8 < inner <= 256 else 32


def _stages(order: int, inner: int, unit: int, x_vector: int, y_vector: int) -> tuple[Stage, Stage, Stage]:
    """Lanes cover the strides below 64, so the middle stage must take them."""
    if inner <= 8:
        # A matrix's inputs lie too close together to be loaded directly.
        lanes = unit & -unit
        middle = Stage(min(inner, 2 if order < 40 else 1), order, inner, matrix=True) if order > 1 else IDLE
        return Stage(8, 1, lanes, (1, inner)), middle, Stage(y_vector, 1, lanes)
    values = _least_values(order, inner) if order == 1 and inner <= 4096 else 64
    if order > 1:
        crowded = order == 40 and x_vector == 4 and inner <= 128  # 80 raw float32 values would spill
        run, radix = 1 if crowded else _matrix_run(order), order
    else:
        radix = max(clamp(inner // 64, 1, min(values // 8, 4)), inner // (16 * values))
        run, inner = min(x_vector, values // radix) if radix > 1 else 8, inner // radix
    low = min(inner, 64)
    middle = Stage(min(run, run * values // low), low // run, run)
    return Stage(run, radix, inner, (1, run), order > 1), middle, top(inner // low, low, y_vector)


def _matrix_run(order: int) -> int:
    """How many columns a thread can multiply by a small matrix at once."""
    return 4 if order == 12 else 2


def top(radix: int, stride: int, vector: int) -> Stage:
    return Stage(min(clamp(32 // radix, 4, vector), 64 // radix), radix, stride)


def for_codes(order: int, width: int, y: DType, gpu: Gpu) -> Schedule | None:
    """As `for_rows`, but a thread starts with consecutive codes, which need few scales."""
    inner, unit = width // order, lcm(width, CODES)
    if order > 1:
        if order not in SMALL_ORDERS or inner < CODES:
            return None
        middle, low = Stage(_matrix_run(order), order, inner, matrix=True), inner
    elif y.itemsize == 4:
        return None  # writing takes so long that it hides the scales
    elif inner > 8 * CODES:
        low = max(4 * CODES, inner // 64)
        middle = top(inner // low, low, 4)
    else:
        middle, low = IDLE, max(inner, CODES)
    last = Stage(min(16 // y.itemsize, 64 * CODES // low), low // CODES, CODES)
    tile = _doubled(lcm(unit, 32 * last.values), 4096)
    most, registers = (most_warps(tile, gpu), 96) if order >= 28 else (MOST_THREADS // 32, 80)
    threads = 32 * _even_share(ceil_div(tile, 32 * CODES), most)
    min_ctas = resident_ctas(tile, threads, registers, gpu)
    first = Stage.contiguous(CODES, 1, min(inner, CODES))
    return Schedule(first, middle, last, unit, tile, threads, min_ctas, min_ctas * gpu.multiprocessors)


def for_columns(order: int, block: int, y: DType, aligned: bool, gpu: Gpu) -> Schedule | None:
    """Down columns, if a tile can hold a sector of each row. With less, two copies are as fast."""
    vector, sector = 16 // y.itemsize, 32 // y.itemsize
    # Long pieces of rows matter more than several CTAs on a multiprocessor.
    breadth = (4 if block <= 256 else 2) * sector
    while 4 * block * breadth > gpu.shared_bytes:
        breadth //= 2
    if breadth < sector or order not in (1, *SMALL_ORDERS):
        return None
    run, radix = vector if aligned else 1, order if order > 1 else min(block, 8)
    inner, unit = block // radix, block * breadth
    low, tile = max(min(inner, 8), inner // 64), _doubled(unit, 4096)
    first = Stage(
        min(run, _matrix_run(order)) if order > 1 else run, radix, inner * breadth, matrix=order > 1
    )
    middle = top(inner // low, low * breadth, 4) if inner > low else IDLE
    last = Stage(run, low, breadth)
    threads = min(align(tile // max(first.values, 32), 32), MOST_THREADS)
    min_ctas = resident_ctas(tile, threads, 64 if max(first.values, middle.values) <= 32 else 128, gpu)
    # A prefetch slows float32, and pieces of one sector.
    prefetch = min_ctas * gpu.multiprocessors if y.itemsize == 2 and tile > 8192 and breadth > sector else 0
    return Schedule(first, middle, last, unit, tile, threads, min_ctas, prefetch, breadth=breadth)


def _mma_stage(radix: int, stride: int, x: DType, gpu: Gpu, columns: int = 64) -> MmaStage:
    """Each thread has about 64 sums."""
    steps = ceil_div(radix, 16)
    height = ceil_div(steps, ceil_div(steps, 4))
    most = (8 if height <= 2 else 4) * 2 // x.itemsize  # float32's three terms take registers too
    run = min(most, stride, max(ceil_pow2(columns + 1) // 16, 1))
    while 32 * run * radix + REDUCTION_BYTES > gpu.shared_bytes:
        run //= 2
    dtype, terms = (x, 1) if x.itemsize == 2 else (BFLOAT16, 3)
    return MmaStage(dtype, terms, radix, stride, run, height, done=min(2 * run, stride))


def _rows_by_mma(first: MmaStage, unit: int, x: DType, y: DType, gpu: Gpu) -> Schedule:
    low, tile = min(first.stride, 64), _doubled(lcm(unit, 8 * first.run * first.radix), 4096)
    middle = Stage.contiguous(max(low, 32), first.done, low)
    last = top(first.stride // low, max(low, 16), 16 // y.itemsize)
    threads = 32 * _even_share(first.jobs(tile), most_warps(tile, gpu))
    min_ctas = resident_ctas(tile, threads, 128, gpu)
    return Schedule(
        first, middle, last, unit, tile, threads, min_ctas, prefetch_distance(tile, x, gpu, min_ctas)
    )


def outer(order: int, width: int, x: DType, gpu: Gpu) -> Schedule | None:
    """The first of two passes, if a block does not fit in shared memory."""
    if 4 * width <= gpu.shared_bytes:
        return None
    widest = ceil_pow2(gpu.shared_bytes // 4 + 1) // 2
    radix = max(order if order > 1 else 32, width // widest)
    first: Stage | MmaStage
    if radix in (32, order) and radix <= 40 and order != 36:
        first = Stage(2, radix, width // radix, matrix=order > 1)
        threads = width // first.values
    else:
        first = _mma_stage(radix, width // radix, x, gpu, width // radix)._replace(done=1)
        threads = 32 * first.jobs(width)
    return Schedule(first, IDLE, IDLE, width, width, threads)


def for_cast(
    transform: Transform, x: DType, width: int | None, cols: int | None, whole_row: bool, gpu: Gpu
) -> Schedule | None:
    """Ends with a pack of consecutive values in each thread, if a tile fits in shared memory.

    A tile has whole blocks of both kinds, those of the cast being `cols` wide. A width of None is endless.
    """
    order, block, *_ = transform
    inner, room = block // order, (gpu.shared_bytes - REDUCTION_BYTES) // 4
    pack = 64 if (inner > 256 if order == 1 else inner >= 64) or (not cols and (width or 0) > 16384) else 32
    tile = lcm(block, pack, cols or 1)
    row = align(width, lcm(block, pack)) if width else 1 << 62
    least = 8 * pack if order == 1 else 32 * order
    if whole_row:
        least = row if row <= min(room, 32768) else 4096
    if (tile := min(_doubled(tile, least), row)) > room:
        return None

    first = _first_of_cast(order, inner, tile, pack, x, gpu)
    low = min(first.stride, pack, inner)
    middle = top(first.stride // low, low, 8) if first.stride > pack else IDLE
    if middle.radix > 64:
        return None
    # A thread that loads two groups of float32 at once would spill.
    most = MOST_THREADS // 32 if x.itemsize == 4 and isinstance(first, Stage) else most_warps(tile, gpu)
    threads = _threads_of_cast(first, tile, pack, most if cols else None)
    per_cta = max(FEW_THREADS // threads, 1)
    min_ctas = resident_ctas(per_cta * tile, per_cta * threads, 64 if pack == 32 and order == 1 else 128, gpu)
    prefetch = prefetch_distance(tile, x, gpu, min_ctas * per_cta) if tile >= 1024 else 0
    return Schedule(
        first, middle, Stage.contiguous(pack, first.done, low), tile, tile, threads, min_ctas, prefetch
    )


def _first_of_cast(order: int, inner: int, tile: int, pack: int, x: DType, gpu: Gpu) -> Stage | MmaStage:
    if order == 1:
        radix = max(inner // pack, 1) if inner <= 16 * pack else 8 if inner <= 8192 else 16
        run = min(16 // x.itemsize, pack // radix)
        return Stage(run, radix, max(inner // radix, run), (1, min(run, inner)))
    if order in SMALL_ORDERS and inner >= 16:
        run = _matrix_run(order)
        return Stage(run, order, inner, (1, run), matrix=True)
    return _mma_stage(order, inner, x, gpu, tile // order)


def _threads_of_cast(first: Stage | MmaStage, tile: int, pack: int, most: int | None) -> int:
    """With no `most` warps, the last stage takes one iteration if it can: the whole tile shares a scale."""
    if tile <= 32 * pack and isinstance(first, Stage):
        return ceil_pow2(tile // pack)
    opening = first.jobs(tile) if isinstance(first, MmaStage) else ceil_div(tile, 32 * first.values)
    closing = ceil_div(tile, 32 * pack)
    if most:
        return 32 * _even_share(max(opening, closing), most)
    warps = _even_share(closing, MOST_THREADS // 32)
    # A few spare warps save the first stage a second iteration.
    return 32 * (opening if warps < opening <= min(warps + 2, MOST_THREADS // 32) else warps)


def _doubled(tile: int, least: int) -> int:
    return tile * ceil_pow2(ceil_div(least, tile))


def most_warps(tile: int, gpu: Gpu) -> int:
    """Several CTAs with few warps overlap their stages better than one with many."""
    return MOST_THREADS // 32 // clamp(gpu.shared_bytes // (4 * tile), 1, 4)


def _even_share(work: int, most: int) -> int:
    """As few workers as do the work in the fewest iterations."""
    return ceil_div(work, ceil_div(work, most))


def resident_ctas(tile: int, threads: int, registers: int, gpu: Gpu) -> int:
    return clamp(
        gpu.shared_bytes // (4 * tile),
        1,
        max(min(65536 // (registers * threads), 32 if gpu.arch in (80, 90, 100) else 16), 1),
    )


def prefetch_distance(tile: int, x: DType, gpu: Gpu, running: int) -> int:
    """The next tile to start, with so many running on a multiprocessor. The largest would not stay cached."""
    return running * gpu.multiprocessors // (1 if tile * x.itemsize <= 65536 else 2)
