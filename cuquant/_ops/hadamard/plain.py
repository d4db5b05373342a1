"""Schedules from one array to another, each tile in one CTA."""

from math import lcm

from ..._integers import align, ceil_div, ceil_pow2, clamp
from ..._launch import Gpu
from ..._spec import DType
from .levels import MmaLevel, RegisterLevel
from .schedules import (
    IDLE,
    MOST_THREADS,
    SMALL_ORDERS,
    Schedule,
    doubled,
    even_share,
    matrix_run,
    mma_level,
    most_warps,
    prefetch_distance,
    resident_ctas,
    top,
)

_LEAST_TILE = 2048  # with less, the rate at which CTAs start is the limit
CODES = 64  # that a thread takes at once, to undo their rotation


def for_rows(order: int, width: int, x: DType, y: DType, gpu: Gpu) -> Schedule:
    """From global memory to global memory. `x` is the dtype in which values are held."""
    inner, unit = width // order, max(width, 8 if order == 1 else 4 * order)
    if order > 1 and order not in SMALL_ORDERS:
        return _rows_by_mma(mma_level(order, inner, x, gpu), unit, x, y, gpu)
    levels = first, middle, last = _levels(order, inner, unit, 16 // x.itemsize, 16 // y.itemsize)
    # Whole blocks, and whole warps in the last level.
    values = max(middle.values if middle.matrix else first.values, _least_values(order, inner))
    tile = doubled(lcm(unit, 32 * last.values), max(64 * values, _LEAST_TILE))
    threads = min(align(tile // values, 32), MOST_THREADS)
    # As few registers as the levels need without spilling.
    registers = 64 if order == 1 and max(level.values for level in levels) <= 32 else 128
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
    return Schedule(*levels, unit, tile, threads, min_ctas, prefetch, padding)


def _least_values(order: int, inner: int) -> int:
    """For a thread. With fewer it finishes sooner, which sets the time of a small array."""
    return 16 if order == 1 and 8 < inner <= 256 else 32


def _levels(
    order: int, inner: int, unit: int, x_vector: int, y_vector: int
) -> tuple[RegisterLevel, RegisterLevel, RegisterLevel]:
    """Lanes cover the strides below 64, so the middle level must take them."""
    if inner <= 8:
        # A matrix's inputs lie too close together to be loaded directly.
        lanes = unit & -unit
        middle = (
            RegisterLevel(min(inner, 2 if order < 40 else 1), order, inner, matrix=True)
            if order > 1
            else IDLE
        )
        return RegisterLevel(8, 1, lanes, (1, inner)), middle, RegisterLevel(y_vector, 1, lanes)
    values = _least_values(order, inner) if order == 1 and inner <= 4096 else 64
    if order > 1:
        crowded = order == 40 and x_vector == 4 and inner <= 128  # 80 raw float32 values would spill
        run, radix = 1 if crowded else matrix_run(order), order
    else:
        radix = max(clamp(inner // 64, 1, min(values // 8, 4)), inner // (16 * values))
        run, inner = min(x_vector, values // radix) if radix > 1 else 8, inner // radix
    low = min(inner, 64)
    middle = RegisterLevel(min(run, run * values // low), low // run, run)
    return RegisterLevel(run, radix, inner, (1, run), order > 1), middle, top(inner // low, low, y_vector)


def for_codes(order: int, width: int, y: DType, gpu: Gpu) -> Schedule | None:
    """As `for_rows`, but a thread starts with consecutive codes, which need few scales."""
    inner, unit = width // order, lcm(width, CODES)
    if order > 1:
        if order not in SMALL_ORDERS or inner < CODES:
            return None
        middle, low = RegisterLevel(matrix_run(order), order, inner, matrix=True), inner
    elif y.itemsize == 4:
        return None  # writing takes so long that it hides the scales
    elif inner > 8 * CODES:
        low = max(4 * CODES, inner // 64)
        middle = top(inner // low, low, 4)
    else:
        middle, low = IDLE, max(inner, CODES)
    last = RegisterLevel(min(16 // y.itemsize, 64 * CODES // low), low // CODES, CODES)
    tile = doubled(lcm(unit, 32 * last.values), 4096)
    most, registers = (most_warps(tile, gpu), 96) if order >= 28 else (MOST_THREADS // 32, 80)
    threads = 32 * even_share(ceil_div(tile, 32 * CODES), most)
    min_ctas = resident_ctas(tile, threads, registers, gpu)
    first = RegisterLevel.contiguous(CODES, 1, min(inner, CODES))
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
    low, tile = max(min(inner, 8), inner // 64), doubled(unit, 4096)
    first = RegisterLevel(
        min(run, matrix_run(order)) if order > 1 else run, radix, inner * breadth, matrix=order > 1
    )
    middle = top(inner // low, low * breadth, 4) if inner > low else IDLE
    last = RegisterLevel(run, low, breadth)
    threads = min(align(tile // max(first.values, 32), 32), MOST_THREADS)
    min_ctas = resident_ctas(tile, threads, 64 if max(first.values, middle.values) <= 32 else 128, gpu)
    # A prefetch slows float32, and pieces of one sector.
    prefetch = min_ctas * gpu.multiprocessors if y.itemsize == 2 and tile > 8192 and breadth > sector else 0
    return Schedule(first, middle, last, unit, tile, threads, min_ctas, prefetch, breadth=breadth)


def _rows_by_mma(first: MmaLevel, unit: int, x: DType, y: DType, gpu: Gpu) -> Schedule:
    low, tile = min(first.stride, 64), doubled(lcm(unit, 8 * first.run * first.radix), 4096)
    middle = RegisterLevel.contiguous(max(low, 32), first.done, low)
    last = top(first.stride // low, max(low, 16), 16 // y.itemsize)
    threads = 32 * even_share(first.jobs(tile), most_warps(tile, gpu))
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
    first: RegisterLevel | MmaLevel
    if radix in (32, order) and radix <= 40 and order != 36:
        first = RegisterLevel(2, radix, width // radix, matrix=order > 1)
        threads = width // first.values
    else:
        first = mma_level(radix, width // radix, x, gpu, width // radix)._replace(done=1)
        threads = 32 * first.jobs(width)
    return Schedule(first, IDLE, IDLE, width, width, threads)
