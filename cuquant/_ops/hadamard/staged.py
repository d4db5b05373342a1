"""Schedules for one wide block of 16-bit values to a tile. See kernels/hadamard/staged_mma.cuh."""

from ..._formats.matrices import Transform
from ..._integers import ceil_div
from ..._launch import Gpu
from ..._launch.tiling import FEW_THREADS
from ..._spec import DType
from . import schedules
from .levels import RegisterLevel, StagedMma
from .schedules import IDLE, MOST_THREADS, REDUCTION_BYTES, SMALL_ORDERS, Schedule

_SWATH = 64  # columns
_MOST_RADIX = 256
_ROWS_STRIDE, _CAST_STRIDE = 256, 512  # the widest: the last level takes what a swath leaves of it
_HEIGHT = 2  # in 16 rows, which gives a thread 64 sums
_LEAST_PACK, _REGISTERS, _TALL_REGISTERS = 32, 96, 168


def for_rows(order: int, block: int, x: DType, gpu: Gpu) -> Schedule | None:
    """For the orders that a thread cannot multiply by alone, if the stride leaves the matrix that small."""
    suits = order > 1 and order not in SMALL_ORDERS and block // order <= _ROWS_STRIDE
    if not suits or not (first := _first(order, block, x, gpu, _ROWS_STRIDE)):
        return None
    last = RegisterLevel(8, first.stride // _SWATH, _SWATH, (1, 8))
    return _schedule(first._replace(spacing=8), last, x, gpu, 1)


def for_cast(
    transform: Transform, x: DType, width: int | None, cols: int | None, whole_row: bool, gpu: Gpu
) -> Schedule | None:
    """As `fused.for_cast`, which is the faster where a whole row shares a scale."""
    order, block, *_ = transform
    fits = cols and (block == width or (not whole_row and block % cols == 0))
    if not fits or block < 2048 or not (first := _first(order, block, x, gpu, _CAST_STRIDE)):
        return None
    if first.stride == _SWATH and first.radix > _MOST_RADIX // 2:  # taller shares read the swath less often
        first = first._replace(height=_HEIGHT + 1, threads=32 * ceil_div(first.radix, 16 * (_HEIGHT + 1)))
    last = RegisterLevel.contiguous(max(first.spacing, _LEAST_PACK), 1, first.spacing)
    return _schedule(first, last, x, gpu, max(FEW_THREADS // first.threads, 1))


def _first(order: int, block: int, x: DType, gpu: Gpu, widest: int) -> StagedMma | None:
    stride = min(block // order, widest)
    while block // stride < 24 and stride > _SWATH:
        stride //= 2
    radix, room = block // stride, gpu.shared_bytes - REDUCTION_BYTES
    if (
        gpu.arch < 80
        or x.itemsize != 2
        or stride < _SWATH
        or not 16 <= radix <= _MOST_RADIX
        or 4 * block > room
    ):
        return None
    height = min(ceil_div(radix, 16), _HEIGHT)
    shares, swaths = ceil_div(radix, 16 * height), stride // _SWATH
    while swaths > 1 and shares * swaths > schedules.most_warps(block, gpu):
        swaths //= 2
    threads = 32 * shares * swaths
    return StagedMma(x, radix, stride, stride // 8, height, threads) if threads <= MOST_THREADS else None


def _schedule(first: StagedMma, last: RegisterLevel, x: DType, gpu: Gpu, per_cta: int) -> Schedule:
    tile, registers = first.radix * first.stride, _TALL_REGISTERS if first.height > _HEIGHT else _REGISTERS
    ctas = schedules.resident_ctas(per_cta * tile, per_cta * first.threads, registers, gpu)
    prefetch = schedules.prefetch_distance(tile, x, gpu, ctas * per_cta)
    return Schedule(first, IDLE, last, tile, tile, first.threads, ctas, prefetch)
