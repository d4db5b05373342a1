"""Shares out a transform's digits among stages, and its work among threads. See kernels/transform.cuh."""

from functools import lru_cache
from math import lcm
from typing import NamedTuple

import ml_dtypes
import numpy as np

from .._formats import DType
from .._integers import align, ceil_div, ceil_pow2, clamp
from .._matrices import Transform
from .launch import Gpu
from .stages import Product, Stage

_LEAST_TILE = 2048  # with less, the rate at which thread blocks start is the limit
_MOST_THREADS = 512
FEW_THREADS = 128  # small thread blocks even out masked work, and let transforms overlap
_SMALL_ORDERS = (12, 20, 28, 40)  # that a thread can multiply by in its registers
_REDUCTION_BYTES = 2048  # of shared memory, in kernels/reduce.cuh
CODES = 64  # that a thread takes at once, to undo their rotation
IDLE = Stage.contiguous(4, 1, 1)


class Schedule(NamedTuple):
    first: Stage | Product
    middle: Stage
    last: Stage
    unit: int  # whole blocks, within which every stage's groups lie
    tile: int
    crew: int
    resident: int = 0  # thread blocks that the registers of a multiprocessor must hold
    ahead: int = 0  # how many tiles later the one is that a crew prefetches
    gap: int = 0  # after each unit in shared memory
    breadth: int = 1  # how many columns are transformed side by side

    @property
    def shared_bytes(self) -> int:
        return 4 * (self.tile + self.tile // self.unit * self.gap)

    def constants(self, transform: Transform, signs: str) -> tuple[dict[str, object], bytes]:
        """The defines and the table. `signs` is "Before", "After" or "None"."""
        stages = {name.upper(): getattr(self, name).type(transform) for name in ("first", "middle", "last")}
        signed = {"Before": self.first, "After": self.last}.get(signs)
        matrix = _matrix(self.first, transform._replace(seed=None))
        numbers = {
            name.upper(): getattr(self, name) for name in ("unit", "tile", "crew", "resident", "ahead", "gap")
        }
        flips = np.repeat(transform.flips(), self.breadth) if signed else np.empty(0)
        defines = {
            **stages,
            **numbers,
            "LIVE": self.unit,
            "SIGNS": f"Signs::{signs}",
            "SIGNS_START": len(matrix) // 4,
            "SIGN_PERIOD": signed.period(len(flips)) if signed else 1,
        }
        return defines, matrix + (signed.sign_words(flips).tobytes() if signed else b"")


def signs_of(transform: Transform) -> str:
    """When they apply, as `Signs` in kernels/stages.cuh."""
    return "None" if transform.seed is None else "After" if transform.transposed else "Before"


@lru_cache(maxsize=64)
def _matrix(first: Stage | Product, transform: Transform) -> bytes:
    return first.matrix_words(transform).tobytes() if isinstance(first, Product) else b""


def for_rows(order: int, width: int, x: DType, y: DType, gpu: Gpu) -> Schedule:
    """From global memory to global memory. `x` is the dtype in which values are held."""
    inner, unit = width // order, max(width, 8 if order == 1 else 4 * order)
    if order > 1 and order not in _SMALL_ORDERS:
        return _rows_by_product(_product(order, inner, x, gpu), unit, x, y, gpu)
    stages = first, middle, last = _stages(order, inner, unit, 16 // x.itemsize, 16 // y.itemsize)
    # Whole blocks, and whole warps in the last stage.
    values = max(middle.values if middle.matrix else first.values, _least_values(order, inner))
    tile = _doubled(lcm(unit, 32 * last.values), max(64 * values, _LEAST_TILE))
    threads = min(align(tile // values, 32), _MOST_THREADS)
    # As few registers as the stages need without spilling.
    registers = 64 if order == 1 and max(stage.values for stage in stages) <= 32 else 128
    if first.matrix and order == 20 and threads <= 256:
        registers = 80
    elif order == 1 and tile == 8192:
        registers = 96
    resident = _resident(tile, threads, registers, gpu)
    # With little to add or decode for each byte, a shorter lead is better.
    heavy = first.matrix and order >= 20
    ahead = _ahead(tile, x, gpu, resident if x != y or (heavy and order < 40 and x.itemsize == 2) else 1)
    ahead = 0 if heavy and tile <= 4096 else ahead
    gap = middle.stride if middle.matrix and inner >= 4 else 0
    return Schedule(*stages, unit, tile, threads, resident, ahead, gap)


def _least_values(order: int, inner: int) -> int:
    """For a thread. With fewer it finishes sooner, which sets the time of a small array."""
    return 16 if order == 1 and 8 < inner <= 256 else 32


def _stages(order: int, inner: int, unit: int, x_vector: int, y_vector: int) -> tuple[Stage, Stage, Stage]:
    """Lanes cover the digits below 64, so the middle stage must take them."""
    if inner <= 8:
        # A matrix's inputs lie too close together to be loaded directly.
        lanes = unit & -unit
        middle = Stage(min(inner, 2 if order < 40 else 1), order, inner, matrix=True) if order > 1 else IDLE
        return Stage(8, 1, lanes, (1, inner)), middle, Stage(y_vector, 1, lanes)
    values = _least_values(order, inner) if order == 1 and inner <= 4096 else 64
    if order > 1:
        crowded = order == 40 and x_vector == 4 and inner <= 128  # 80 raw float32 values would spill
        run, digit = 1 if crowded else _matrix_run(order), order
    else:
        digit = max(clamp(inner // 64, 1, min(values // 8, 4)), inner // (16 * values))
        run, inner = min(x_vector, values // digit) if digit > 1 else 8, inner // digit
    low = min(inner, 64)
    middle = Stage(min(run, run * values // low), low // run, run)
    return Stage(run, digit, inner, (1, run), order > 1), middle, _top(inner // low, low, y_vector)


def _matrix_run(order: int) -> int:
    """How many columns a thread can multiply by a small matrix at once."""
    return 4 if order == 12 else 2


def _top(digit: int, stride: int, vector: int) -> Stage:
    return Stage(min(clamp(32 // digit, 4, vector), 64 // digit), digit, stride)


def for_codes(order: int, width: int, y: DType, gpu: Gpu) -> Schedule | None:
    """As `for_rows`, but a thread starts with consecutive codes, which need few scales."""
    inner, unit = width // order, lcm(width, CODES)
    if order > 1:
        if order not in _SMALL_ORDERS or inner < CODES:
            return None
        middle, low = Stage(_matrix_run(order), order, inner, matrix=True), inner
    elif y.itemsize == 4:
        return None  # writing takes so long that it hides the scales
    elif inner > 8 * CODES:
        low = max(4 * CODES, inner // 64)
        middle = _top(inner // low, low, 4)
    else:
        middle, low = IDLE, max(inner, CODES)
    last = Stage(min(16 // y.itemsize, 64 * CODES // low), low // CODES, CODES)
    tile = _doubled(lcm(unit, 32 * last.values), 4096)
    most, registers = (_most_warps(tile, gpu), 96) if order >= 28 else (_MOST_THREADS // 32, 80)
    threads = 32 * _even_share(ceil_div(tile, 32 * CODES), most)
    resident = _resident(tile, threads, registers, gpu)
    first = Stage.contiguous(CODES, 1, min(inner, CODES))
    return Schedule(first, middle, last, unit, tile, threads, resident, resident * gpu.multiprocessors)


def for_columns(order: int, block: int, y: DType, aligned: bool, gpu: Gpu) -> Schedule | None:
    """Down columns, if a tile can hold a sector of each row. With less, two copies are as fast."""
    vector, sector = 16 // y.itemsize, 32 // y.itemsize
    # Long pieces of rows matter more than several thread blocks on a multiprocessor.
    breadth = (4 if block <= 256 else 2) * sector
    while 4 * block * breadth > gpu.shared_bytes:
        breadth //= 2
    if breadth < sector or order not in (1, *_SMALL_ORDERS):
        return None
    run, digit = vector if aligned else 1, order if order > 1 else min(block, 8)
    inner, unit = block // digit, block * breadth
    low, tile = max(min(inner, 8), inner // 64), _doubled(unit, 4096)
    first = Stage(
        min(run, _matrix_run(order)) if order > 1 else run, digit, inner * breadth, matrix=order > 1
    )
    middle = _top(inner // low, low * breadth, 4) if inner > low else IDLE
    last = Stage(run, low, breadth)
    threads = min(align(tile // max(first.values, 32), 32), _MOST_THREADS)
    resident = _resident(tile, threads, 64 if max(first.values, middle.values) <= 32 else 128, gpu)
    # A prefetch slows float32, and pieces of one sector.
    ahead = resident * gpu.multiprocessors if y.itemsize == 2 and tile > 8192 and breadth > sector else 0
    return Schedule(first, middle, last, unit, tile, threads, resident, ahead, breadth=breadth)


def _product(digit: int, stride: int, x: DType, gpu: Gpu, columns: int = 64) -> Product:
    """Each thread has about 64 sums."""
    steps = ceil_div(digit, 16)
    height = ceil_div(steps, ceil_div(steps, 4))
    most = (8 if height <= 2 else 4) * 2 // x.itemsize  # float32's three terms take registers too
    run = min(most, stride, max(ceil_pow2(columns + 1) // 16, 1))
    while 32 * run * digit + _REDUCTION_BYTES > gpu.shared_bytes:
        run //= 2
    dtype, terms = (x, 1) if x.itemsize == 2 else (np.dtype(ml_dtypes.bfloat16), 3)
    return Product(dtype, terms, digit, stride, run, height, done=min(2 * run, stride))


def _rows_by_product(first: Product, unit: int, x: DType, y: DType, gpu: Gpu) -> Schedule:
    low, tile = min(first.stride, 64), _doubled(lcm(unit, 8 * first.run * first.digit), 4096)
    middle = Stage.contiguous(max(low, 32), first.done, low)
    last = _top(first.stride // low, max(low, 16), 16 // y.itemsize)
    threads = 32 * _even_share(first.jobs(tile), _most_warps(tile, gpu))
    resident = _resident(tile, threads, 128, gpu)
    return Schedule(first, middle, last, unit, tile, threads, resident, _ahead(tile, x, gpu, resident))


def outer(order: int, width: int, x: DType, gpu: Gpu) -> Schedule | None:
    """The first of two passes, if a block does not fit in shared memory."""
    if 4 * width <= gpu.shared_bytes:
        return None
    widest = ceil_pow2(gpu.shared_bytes // 4 + 1) // 2
    digit = max(order if order > 1 else 32, width // widest)
    first: Stage | Product
    if digit in (32, order) and digit <= 40 and order != 36:
        first = Stage(2, digit, width // digit, matrix=order > 1)
        crew = width // first.values
    else:
        first = _product(digit, width // digit, x, gpu, width // digit)._replace(done=1)
        crew = 32 * first.jobs(width)
    return Schedule(first, IDLE, IDLE, width, width, crew)


def for_cast(
    transform: Transform, x: DType, width: int | None, cols: int | None, gpu: Gpu
) -> Schedule | None:
    """Ends with a pack of consecutive values in each thread, if a tile fits in shared memory.

    A tile has whole blocks of both kinds, those of the cast being `cols` wide. A width of None is endless.
    """
    order, block, *_ = transform
    inner, room = block // order, (gpu.shared_bytes - _REDUCTION_BYTES) // 4
    pack = 64 if (inner > 256 if order == 1 else inner >= 64) or (not cols and (width or 0) > 16384) else 32
    tile = lcm(block, pack, cols or 1)
    row = align(width, lcm(block, pack)) if width else 1 << 62
    least = 8 * pack if order == 1 else 32 * order
    if not cols:
        least = row if row <= min(room, 32768) else 4096
    if (tile := min(_doubled(tile, least), row)) > room:
        return None

    first = _first_of_cast(order, inner, tile, pack, x, gpu)
    low = min(first.stride, pack, inner)
    middle = _top(first.stride // low, low, 8) if first.stride > pack else IDLE
    if middle.digit > 64:
        return None
    # A thread that loads two turns of float32 at once would spill.
    most = _MOST_THREADS // 32 if x.itemsize == 4 and isinstance(first, Stage) else _most_warps(tile, gpu)
    crew = _crew_of_cast(first, tile, pack, most if cols else None)
    teams = max(FEW_THREADS // crew, 1)
    resident = _resident(teams * tile, teams * crew, 64 if pack == 32 and order == 1 else 128, gpu)
    ahead = _ahead(tile, x, gpu, resident * teams) if tile >= 1024 else 0
    return Schedule(first, middle, Stage.contiguous(pack, first.done, low), tile, tile, crew, resident, ahead)


def _first_of_cast(order: int, inner: int, tile: int, pack: int, x: DType, gpu: Gpu) -> Stage | Product:
    if order == 1:
        digit = max(inner // pack, 1) if inner <= 16 * pack else 8 if inner <= 8192 else 16
        run = min(16 // x.itemsize, pack // digit)
        return Stage(run, digit, max(inner // digit, run), (1, min(run, inner)))
    if order in _SMALL_ORDERS and inner >= 16:
        run = _matrix_run(order)
        return Stage(run, order, inner, (1, run), matrix=True)
    return _product(order, inner, x, gpu, tile // order)


def _crew_of_cast(first: Stage | Product, tile: int, pack: int, most: int | None) -> int:
    """With no `most` warps, the last stage takes one turn if it can: the whole tile shares a scale."""
    if tile <= 32 * pack and isinstance(first, Stage):
        return ceil_pow2(tile // pack)
    opening = first.jobs(tile) if isinstance(first, Product) else ceil_div(tile, 32 * first.values)
    closing = ceil_div(tile, 32 * pack)
    if most:
        return 32 * _even_share(max(opening, closing), most)
    warps = _even_share(closing, _MOST_THREADS // 32)
    # A few spare warps save the first stage a second turn.
    return 32 * (opening if warps < opening <= min(warps + 2, _MOST_THREADS // 32) else warps)


def _doubled(tile: int, least: int) -> int:
    return tile * ceil_pow2(ceil_div(least, tile))


def _most_warps(tile: int, gpu: Gpu) -> int:
    """Several thread blocks with few warps overlap their stages better than one with many."""
    return _MOST_THREADS // 32 // clamp(gpu.shared_bytes // (4 * tile), 1, 4)


def _even_share(work: int, most: int) -> int:
    """As few workers as do the work in the fewest turns."""
    return ceil_div(work, ceil_div(work, most))


def _resident(tile: int, threads: int, registers: int, gpu: Gpu) -> int:
    return clamp(
        gpu.shared_bytes // (4 * tile),
        1,
        max(min(65536 // (registers * threads), 32 if gpu.arch in (80, 90, 100) else 16), 1),
    )


def _ahead(tile: int, x: DType, gpu: Gpu, crews: int) -> int:
    """The next tile to start, with so many crews a multiprocessor. The largest would not stay cached."""
    return crews * gpu.multiprocessors // (1 if tile * x.itemsize <= 65536 else 2)
