"""Schedules that end in a cast. See kernels/cast/rotated_input.cuh.

The last level leaves each thread a pack of consecutive values, which the cast takes from its registers. The
first level takes the top radix, and the middle one any strides between that and a pack.
"""

from math import lcm

from ..._formats.matrices import Transform
from ..._integers import align, ceil_div, ceil_pow2
from ..._launch import WARP, Gpu
from ..._launch.tiling import FEW_THREADS
from ..._spec import DType
from . import levels, sizes, staged
from .levels import IDLE, MOST_VALUES, SMALL_ORDERS, USUAL_VALUES, MmaLevel, RegisterLevel
from .schedules import Schedule
from .sizes import MOST_WARPS

_SHORT_PACK = USUAL_VALUES
_LONG_PACK = MOST_VALUES
_SHORT_PACK_BLOCK = 256  # the widest of Sylvester's that has short packs
_SHORT_PACK_ROW = MOST_WARPS * WARP * _SHORT_PACK  # the widest that a CTA takes in one short pack a thread

_LEAST_PACKS = 8  # in a tile of Sylvester's
_LEAST_COLUMNS = 32  # that a tile multiplies by a matrix
_WIDEST_WHOLE_ROW = MOST_WARPS * WARP * _LONG_PACK  # that one tile holds
_PIECE_OF_ROW = 4096  # the least tile, where a row that should be whole is wider than that
_LEAST_PREFETCHED_TILE = 1024

_LOW_RADIX = 8  # of a first level of Sylvester's that has a middle one after it
_WIDEST_OF_LOW_RADIX = 8192
_HIGH_RADIX = 16
_LEAST_MATRIX_STRIDE = 16  # for a thread to multiply by a small matrix. Below it, tensor cores do
_MIDDLE_RUN = 8  # at most

_SPARE_WARPS = 2  # that may be added to save the first level a second iteration
_FEW_REGISTERS = 64  # for short packs of Sylvester's
_FEW_REGISTERS_FOR_FLOAT32 = 80  # or stochastic rounding spills
_REGISTERS = 128


def for_cast(
    transform: Transform,
    x: DType,
    width: int | None,
    cols: int | None,
    whole_row: bool,
    gpu: Gpu,
    *,
    whole_warps: bool = False,
) -> Schedule | None:
    """Return a schedule whose tile has whole blocks of both kinds, or None if shared memory is too small.

    Rows are `width` wide, or endless if that is None. The cast's blocks are `cols` wide, or span the row if
    that is None. With `whole_row`, a tile is a row if one fits. With `whole_warps`, no warp has two tiles.
    """
    on_staged_input = staged.for_cast(transform, x, width, cols, whole_row, gpu)
    if on_staged_input:
        return on_staged_input

    order, inner = transform.order, transform.width // transform.order
    pack = _pack(order, inner, width, cols)
    tile = _tile(transform, pack, width, cols, whole_row, gpu)
    if tile > sizes.capacity_in_cast(gpu):
        return None

    first = _first(order, inner, tile, pack, x, gpu)
    split = min(first.stride, pack, inner)
    middle_radix = first.stride // split if first.stride > pack else 1
    if middle_radix > MOST_VALUES:
        return None
    middle = IDLE
    if middle_radix > 1:
        middle = levels.top(radix=middle_radix, stride=split, longest_run=_MIDDLE_RUN)
    last = levels.contiguous(pack, from_stride=first.done, to_stride=split)

    threads = _threads(first, tile, pack, x, gpu, one_scale=not cols)
    tiles_per_cta = max(FEW_THREADS // threads, 1)
    few_registers = _FEW_REGISTERS_FOR_FLOAT32 if x.itemsize == 4 else _FEW_REGISTERS
    registers = few_registers if order == 1 and pack == _SHORT_PACK else _REGISTERS
    min_ctas = sizes.resident_ctas(tiles_per_cta * tile, tiles_per_cta * threads, registers, gpu)
    prefetch = 0
    if tile >= _LEAST_PREFETCHED_TILE:
        prefetch = sizes.prefetch_distance(tile, x, gpu, running=min_ctas * tiles_per_cta)
    return Schedule(
        first=first,
        middle=middle,
        last=last,
        unit=tile,
        tile=tile,
        threads=max(threads, WARP) if whole_warps else threads,
        min_ctas=min_ctas,
        prefetch=prefetch,
    )


def _pack(order: int, inner: int, width: int | None, cols: int | None) -> int:
    """Return how many consecutive values the last level leaves with a thread."""
    has_wide_strides = inner > _SHORT_PACK_BLOCK if order == 1 else inner >= _LONG_PACK
    has_wide_scale = not cols and width is not None and width > _SHORT_PACK_ROW
    return _LONG_PACK if has_wide_strides or has_wide_scale else _SHORT_PACK


def _tile(
    transform: Transform, pack: int, width: int | None, cols: int | None, whole_row: bool, gpu: Gpu
) -> int:
    """Return how many values a tile has: whole packs and blocks, and no more than a row needs."""
    row = align(width, lcm(transform.width, pack)) if width else None
    if not whole_row:
        least = _LEAST_PACKS * pack if transform.order == 1 else _LEAST_COLUMNS * transform.order
    elif row and row <= min(sizes.capacity_in_cast(gpu), _WIDEST_WHOLE_ROW):
        least = row
    else:
        least = _PIECE_OF_ROW
    tile = sizes.doubled(lcm(transform.width, pack, cols or 1), least)
    return min(tile, row) if row else tile


def _first(order: int, inner: int, tile: int, pack: int, x: DType, gpu: Gpu) -> RegisterLevel | MmaLevel:
    if order == 1:
        return _first_of_sylvester(inner, pack, x)
    if order in SMALL_ORDERS and inner >= _LEAST_MATRIX_STRIDE:
        run = levels.matrix_run(order)
        return RegisterLevel(run=run, radix=order, stride=inner, to_stride=run, matrix=True)
    return levels.on_tensor_cores(order, inner, x, gpu, columns=tile // order)


def _first_of_sylvester(block: int, pack: int, x: DType) -> RegisterLevel:
    """Return a first level in which a thread holds no more values than a pack has."""
    packs = max(block // pack, 1)
    if packs <= _HIGH_RADIX:
        radix = packs  # which leaves nothing for a middle level
    elif block <= _WIDEST_OF_LOW_RADIX:
        radix = _LOW_RADIX
    else:
        radix = _HIGH_RADIX
    run = min(sizes.per_vector(x), pack // radix)
    return RegisterLevel(run=run, radix=radix, stride=max(block // radix, run), to_stride=min(run, block))


def _threads(
    first: RegisterLevel | MmaLevel, tile: int, pack: int, x: DType, gpu: Gpu, one_scale: bool
) -> int:
    """Return how many threads take a tile.

    If it has `one_scale`, the last level takes it in one iteration where it can.
    """
    in_registers = isinstance(first, RegisterLevel)
    if in_registers and tile <= WARP * pack:
        return ceil_pow2(tile // pack)

    # These are the warps that would take each level in one iteration.
    first_warps = first.jobs(tile) if isinstance(first, MmaLevel) else ceil_div(tile, WARP * first.values)
    last_warps = ceil_div(tile, WARP * pack)
    if one_scale:
        warps = sizes.even_share(last_warps, MOST_WARPS)
        if warps < first_warps <= min(warps + _SPARE_WARPS, MOST_WARPS):
            warps = first_warps
    else:
        would_spill = in_registers and x.itemsize == 4  # if a thread loaded two groups of float32 at once
        most_warps = MOST_WARPS if would_spill else sizes.most_warps(tile, gpu)
        warps = sizes.even_share(max(first_warps, last_warps), most_warps)
    return WARP * warps
