"""Schedules along rows, from one array to another, for any block that fits in one CTA.

The first and last levels meet global memory, so neighbouring lanes must hold neighbouring runs in both. The
narrow strides therefore lie across their lanes, and the middle level takes those.
"""

from math import lcm
from typing import NamedTuple

from ..._integers import align, clamp
from ..._launch import WARP, Gpu
from ..._spec import DType
from . import levels, sizes
from .levels import IDLE, MOST_VALUES, SHARED_RUN, SMALL_ORDERS, USUAL_VALUES, RegisterLevel
from .schedules import Schedule
from .sizes import MOST_THREADS

_NARROW_STRIDES = 64  # the strides below this are the middle level's
_LEAST_TILE = 2048  # with less, the rate at which CTAs start is the limit
_LEAST_MMA_TILE = 4096
_MMA_REGISTERS = 128
_LEAST_THREADS = 2 * WARP
_LONGEST_RUN = 8  # of a first level
_USUAL_FIRST_RADIX = 4
_LATER_RADIX = 16  # the later levels span this many times a thread's values, and leave the rest to the first
_LEAST_LAST_STRIDE = 16  # after tensor cores, so that a last level that only moves values has whole vectors

_SMALL_BLOCK = 256  # of Sylvester's, up to which a thread takes half the usual number of values
_LARGE_BLOCK = 4096  # beyond which it takes the most
_HEAVY_ORDER = 20  # from which a matrix takes many additions for each byte
_HEAVIEST_ORDER = max(SMALL_ORDERS)
_SMALL_MATRIX_TILE = 4096  # up to which a prefetch slows those orders


class _Levels(NamedTuple):
    first: RegisterLevel
    middle: RegisterLevel
    last: RegisterLevel


def for_rows(order: int, block: int, x: DType, y: DType, gpu: Gpu) -> Schedule:
    """Return the schedule that suits every order and dtype. `x` is the dtype in which the input is held."""
    # A unit has room for the runs of a level that only moves values.
    unit = max(block, _LONGEST_RUN if order == 1 else SHARED_RUN * order)
    if order == 1 or order in SMALL_ORDERS:
        return _in_registers(order, block // order, unit, x, y, gpu)
    return _on_tensor_cores(order, block // order, unit, x, y, gpu)


def _in_registers(order: int, inner: int, unit: int, x: DType, y: DType, gpu: Gpu) -> Schedule:
    if inner <= _LONGEST_RUN:
        chosen = _narrow_levels(order, inner, unit, y)
    else:
        chosen = _wide_levels(order, inner, x, y)
    first, middle, last = chosen

    leading = middle if middle.matrix else first  # the level that sets the number of threads
    per_thread = max(leading.values, _least_values(order, inner))
    whole = lcm(unit, WARP * last.values)  # units, and warps of the last level
    tile = sizes.doubled(whole, least=max(_LEAST_THREADS * per_thread, _LEAST_TILE))
    threads = min(align(tile // per_thread, WARP), MOST_THREADS)
    min_ctas = sizes.resident_ctas(tile, threads, _registers(order, chosen, tile, threads), gpu)

    # Where each lane has a narrow block to itself, the swizzle alone leaves bank conflicts.
    is_padded = middle.matrix and inner >= SHARED_RUN
    return Schedule(
        first=first,
        middle=middle,
        last=last,
        unit=unit,
        tile=tile,
        threads=threads,
        min_ctas=min_ctas,
        prefetch=_prefetch(first, tile, min_ctas, x, y, gpu),
        padding=middle.stride if is_padded else 0,
    )


def _narrow_levels(order: int, inner: int, unit: int, y: DType) -> _Levels:
    """Return the levels for a factor of Sylvester's that lies within one run.

    A matrix's inputs then lie too close together to be loaded directly, so the middle level multiplies by it.
    The last level only moves values.
    """
    side_by_side = unit & -unit  # the largest power of two that divides it
    first = RegisterLevel(run=_LONGEST_RUN, radix=1, stride=side_by_side, to_stride=inner)
    middle = IDLE
    if order > 1:
        run = min(inner, 1 if order == _HEAVIEST_ORDER else 2)
        middle = RegisterLevel(run=run, radix=order, stride=inner, matrix=True)
    last = RegisterLevel(run=sizes.per_vector(y), radix=1, stride=side_by_side)
    return _Levels(first, middle, last)


def _wide_levels(order: int, inner: int, x: DType, y: DType) -> _Levels:
    """Return the levels for any larger factor.

    The first takes the top radix and the strides within its runs. The middle one takes the other narrow
    strides, and the last one the wide strides that are left.
    """
    if order == 1:
        values = _least_values(order, inner) if inner <= _LARGE_BLOCK else MOST_VALUES
        first = _first_of_sylvester(inner, values, x)
    else:
        values = MOST_VALUES
        first = _first_of_matrix(order, inner, x)
    split = min(first.stride, _NARROW_STRIDES)
    middle = levels.across(
        radix=split // first.run, stride=first.run, longest_run=first.run, most_values=values
    )
    last = levels.top(radix=first.stride // split, stride=split, longest_run=sizes.per_vector(y))
    return _Levels(first, middle, last)


def _first_of_sylvester(inner: int, values: int, x: DType) -> RegisterLevel:
    """Return a first level in which a thread holds at most so many values."""
    usual_radix = clamp(inner // _NARROW_STRIDES, 1, min(values // _LONGEST_RUN, _USUAL_FIRST_RADIX))
    needed_radix = inner // (_LATER_RADIX * values)
    radix = max(usual_radix, needed_radix)
    run = min(sizes.per_vector(x), values // radix) if radix > 1 else _LONGEST_RUN
    return RegisterLevel(run=run, radix=radix, stride=inner // radix, to_stride=run)


def _first_of_matrix(order: int, inner: int, x: DType) -> RegisterLevel:
    # With two columns, a thread would hold 80 values of float32 as they were loaded.
    would_spill = order == _HEAVIEST_ORDER and x.itemsize == 4 and inner <= 2 * _NARROW_STRIDES
    run = 1 if would_spill else levels.matrix_run(order)
    return RegisterLevel(run=run, radix=order, stride=inner, to_stride=run, matrix=True)


def _least_values(order: int, inner: int) -> int:
    """Return the fewest values that a thread takes.

    With fewer it finishes sooner, which sets the time of a small array.
    """
    is_small = order == 1 and _LONGEST_RUN < inner <= _SMALL_BLOCK
    return USUAL_VALUES // 2 if is_small else USUAL_VALUES


def _registers(order: int, chosen: _Levels, tile: int, threads: int) -> int:
    """Return as few registers for a thread as its levels need without spilling.

    The cases follow from no formula. They only bound the compiler, so that more CTAs fit.
    """
    if order == 20 and chosen.first.matrix and threads <= 256:
        return 80
    if order == 1 and tile == 8192:
        return 96
    if order == 1 and all(level.values <= USUAL_VALUES for level in chosen):
        return 64
    return 128


def _prefetch(first: RegisterLevel, tile: int, min_ctas: int, x: DType, y: DType, gpu: Gpu) -> int:
    """Return how many tiles ahead to prefetch.

    With little to add or decode for each byte, a shorter lead is better.
    """
    adds_much = first.matrix and first.radix >= _HEAVY_ORDER
    if adds_much and tile <= _SMALL_MATRIX_TILE:
        return 0  # on an H100, it slowed a width of 896 from 99% of a copy's speed to 92%
    decodes = x != y
    is_busy = decodes or (adds_much and first.radix < _HEAVIEST_ORDER and x.itemsize == 2)
    return sizes.prefetch_distance(tile, x, gpu, running=min_ctas if is_busy else 1)


def _on_tensor_cores(order: int, inner: int, unit: int, x: DType, y: DType, gpu: Gpu) -> Schedule:
    first = levels.on_tensor_cores(order, inner, x, gpu)
    split = min(inner, _NARROW_STRIDES)
    middle = levels.contiguous(max(split, USUAL_VALUES), from_stride=first.done, to_stride=split)
    last = levels.top(
        radix=inner // split, stride=max(split, _LEAST_LAST_STRIDE), longest_run=sizes.per_vector(y)
    )

    whole = lcm(unit, first.swath * order)  # units, and swaths
    tile = sizes.doubled(whole, least=_LEAST_MMA_TILE)
    threads = WARP * sizes.even_share(first.jobs(tile), sizes.most_warps(tile, gpu))
    min_ctas = sizes.resident_ctas(tile, threads, _MMA_REGISTERS, gpu)
    return Schedule(
        first=first,
        middle=middle,
        last=last,
        unit=unit,
        tile=tile,
        threads=threads,
        min_ctas=min_ctas,
        prefetch=sizes.prefetch_distance(tile, x, gpu, running=min_ctas),
    )
