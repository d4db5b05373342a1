"""Schedules whose tile is one wide block of 16-bit values. See kernels/hadamard/staged_mma.cuh.

The first level multiplies by a matrix, and takes the butterflies across the eight chunks of a swath. The last
level takes all the other strides, so there is no middle one.
"""

from ..._formats.matrices import Transform
from ..._integers import ceil_div
from ..._launch import WARP, Gpu
from ..._launch.tiling import FEW_THREADS
from ..._spec import DType
from . import levels, sizes
from .levels import CHUNK, IDLE, SMALL_ORDERS, USUAL_VALUES, RegisterLevel, StagedMma
from .schedules import Schedule
from .tables import STEP

_SWATH_CHUNKS = 8
_SWATH = _SWATH_CHUNKS * CHUNK  # columns

_LEAST_RADIX = STEP
_GOOD_RADIX = 24  # a smaller one is doubled, while that leaves a swath
_MOST_RADIX = 256

# The widest strides. The last level takes what a swath leaves of them.
_ROWS_STRIDE = 256
_CAST_STRIDE = 512
_LEAST_CAST_BLOCK = 2048

_HEIGHT = 2  # of a warp's share, in 16 rows, which gives a thread 64 sums
_REGISTERS = 96
# Where a cast has one swath of many rows, taller shares read it from shared memory less often.
_MANY_ROWS = 128
_TALL_HEIGHT = 3
_TALL_REGISTERS = 168


def for_rows(order: int, block: int, x: DType, gpu: Gpu) -> Schedule | None:
    """Return a schedule for an order that a thread cannot multiply by alone.

    There is none where the widest stride would need a matrix larger than that order.
    """
    if order == 1 or order in SMALL_ORDERS or block // order > _ROWS_STRIDE:
        return None
    stride = _stride(order, block, x, gpu, widest=_ROWS_STRIDE)
    if stride is None:
        return None

    # A swath's chunks lie side by side. The last level takes the strides within a chunk and across swaths.
    first = _first(block, stride, x, gpu, spacing=CHUNK, most_height=_HEIGHT)
    last = RegisterLevel(run=CHUNK, radix=stride // _SWATH, stride=_SWATH, to_stride=CHUNK)
    return _schedule(first, last, gpu, tiles_per_cta=1)


def for_cast(
    transform: Transform, x: DType, width: int | None, cols: int | None, whole_row: bool, gpu: Gpu
) -> Schedule | None:
    """Return a schedule that ends in a cast, if the cast's blocks lie within the rotation's.

    The arguments are those of `fused.for_cast`, whose own schedule is the faster where a row has one scale.
    """
    block = transform.width
    if not cols or block < _LEAST_CAST_BLOCK:
        return None
    holds_cast = block == width or (not whole_row and block % cols == 0)
    stride = _stride(transform.order, block, x, gpu, widest=_CAST_STRIDE)
    if not holds_cast or stride is None:
        return None

    # A swath's chunks lie as far apart as they can, which leaves the last level consecutive values.
    spacing = stride // _SWATH_CHUNKS
    is_tall = stride == _SWATH and block // stride > _MANY_ROWS
    first = _first(block, stride, x, gpu, spacing=spacing, most_height=_TALL_HEIGHT if is_tall else _HEIGHT)
    last = levels.contiguous(max(spacing, USUAL_VALUES), to_stride=spacing)
    return _schedule(first, last, gpu, tiles_per_cta=max(FEW_THREADS // first.threads, 1))


def _stride(order: int, block: int, x: DType, gpu: Gpu, widest: int) -> int | None:
    """Return how long the rows are when a block is seen as a matrix, or None if it cannot be staged."""
    if gpu.arch < 80 or x.itemsize != 2 or block > sizes.capacity_in_cast(gpu):
        return None
    stride = min(block // order, widest)
    while block // stride < _GOOD_RADIX and stride > _SWATH:
        stride //= 2
    suits = stride >= _SWATH and _LEAST_RADIX <= block // stride <= _MOST_RADIX
    return stride if suits else None


def _first(block: int, stride: int, x: DType, gpu: Gpu, *, spacing: int, most_height: int) -> StagedMma:
    """Return the level with a warp for each share of as many swaths as a CTA takes at once."""
    radix = block // stride
    steps = ceil_div(radix, STEP)
    height = min(steps, most_height)
    shares = ceil_div(steps, height)
    swaths = stride // _SWATH
    while swaths > 1 and shares * swaths > sizes.most_warps(block, gpu):
        swaths //= 2
    threads = WARP * shares * swaths
    return StagedMma(dtype=x, radix=radix, stride=stride, spacing=spacing, height=height, threads=threads)


def _schedule(first: StagedMma, last: RegisterLevel, gpu: Gpu, tiles_per_cta: int) -> Schedule:
    tile = first.radix * first.stride
    registers = _TALL_REGISTERS if first.height == _TALL_HEIGHT else _REGISTERS
    min_ctas = sizes.resident_ctas(tiles_per_cta * tile, tiles_per_cta * first.threads, registers, gpu)
    return Schedule(
        first=first,
        middle=IDLE,
        last=last,
        unit=tile,
        tile=tile,
        threads=first.threads,
        min_ctas=min_ctas,
        prefetch=sizes.prefetch_distance(tile, first.dtype, gpu, running=min_ctas * tiles_per_cta),
    )
