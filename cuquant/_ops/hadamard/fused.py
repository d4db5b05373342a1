"""Schedules that end in a cast. See kernels/cast/rotated_input.cuh."""

from math import lcm

from ..._formats.matrices import Transform
from ..._integers import align, ceil_div, ceil_pow2
from ..._launch import Gpu
from ..._launch.tiling import FEW_THREADS
from ..._spec import DType
from .levels import MmaLevel, RegisterLevel
from .schedules import (
    IDLE,
    MOST_THREADS,
    REDUCTION_BYTES,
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
    if (tile := min(doubled(tile, least), row)) > room:
        return None

    first = _first_of_cast(order, inner, tile, pack, x, gpu)
    low = min(first.stride, pack, inner)
    middle = top(first.stride // low, low, 8) if first.stride > pack else IDLE
    if middle.radix > 64:
        return None
    # A thread that loads two groups of float32 at once would spill.
    most = (
        MOST_THREADS // 32 if x.itemsize == 4 and isinstance(first, RegisterLevel) else most_warps(tile, gpu)
    )
    threads = _threads_of_cast(first, tile, pack, most if cols else None)
    per_cta = max(FEW_THREADS // threads, 1)
    min_ctas = resident_ctas(per_cta * tile, per_cta * threads, 64 if pack == 32 and order == 1 else 128, gpu)
    prefetch = prefetch_distance(tile, x, gpu, min_ctas * per_cta) if tile >= 1024 else 0
    return Schedule(
        first,
        middle,
        RegisterLevel.contiguous(pack, first.done, low),
        tile,
        tile,
        threads,
        min_ctas,
        prefetch,
    )


def _first_of_cast(
    order: int, inner: int, tile: int, pack: int, x: DType, gpu: Gpu
) -> RegisterLevel | MmaLevel:
    if order == 1:
        radix = max(inner // pack, 1) if inner <= 16 * pack else 8 if inner <= 8192 else 16
        run = min(16 // x.itemsize, pack // radix)
        return RegisterLevel(run, radix, max(inner // radix, run), (1, min(run, inner)))
    if order in SMALL_ORDERS and inner >= 16:
        run = matrix_run(order)
        return RegisterLevel(run, order, inner, (1, run), matrix=True)
    return mma_level(order, inner, x, gpu, tile // order)


def _threads_of_cast(first: RegisterLevel | MmaLevel, tile: int, pack: int, most: int | None) -> int:
    """With no `most` warps, the last level takes one iteration if it can: the whole tile shares a scale."""
    if tile <= 32 * pack and isinstance(first, RegisterLevel):
        return ceil_pow2(tile // pack)
    opening = first.jobs(tile) if isinstance(first, MmaLevel) else ceil_div(tile, 32 * first.values)
    closing = ceil_div(tile, 32 * pack)
    if most:
        return 32 * even_share(max(opening, closing), most)
    warps = even_share(closing, MOST_THREADS // 32)
    # A few spare warps save the first level a second iteration.
    return 32 * (opening if warps < opening <= min(warps + 2, MOST_THREADS // 32) else warps)
