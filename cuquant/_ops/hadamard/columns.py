"""Schedules down columns, for a block that fits in one CTA. See kernels/hadamard/hadamard_columns.cu.

A tile is `breadth` columns wide, and its positions run across them. A stride in rows is therefore `breadth`
times as many positions.
"""

from ..._integers import align
from ..._launch import WARP, Gpu
from ..._spec import DType
from . import levels, sizes
from .levels import IDLE, MOST_VALUES, SHARED_RUN, SMALL_ORDERS, USUAL_VALUES, RegisterLevel
from .schedules import Schedule
from .sizes import MOST_THREADS

ROWS = 8  # that a thread loads or stores in a level of Sylvester's

_SHORT_BLOCK = 256
_SHORT_BLOCK_SECTORS = 4  # of each row
_SECTORS = 2
_LEAST_TILE = 4096
_SMALL_TILE = 8192  # up to which there is no prefetch
_FEW_REGISTERS = 64  # for the usual number of values
_REGISTERS = 128


def for_columns(order: int, block: int, y: DType, aligned: bool, gpu: Gpu) -> Schedule | None:
    """Return a schedule if a tile can hold a sector of each row. With less, two copies are as fast.

    The first level takes the top radix, the last one the rows that lie closest, and the middle one the rest.
    """
    breadth = _breadth(block, y, gpu)
    if breadth < sizes.per_sector(y) or (order > 1 and order not in SMALL_ORDERS):
        return None

    run = sizes.per_vector(y) if aligned else 1
    if order > 1:
        first_run, radix = min(run, levels.matrix_run(order)), order
    else:
        first_run, radix = run, min(block, ROWS)
    rest = block // radix  # the rows that the later levels span
    split = max(min(rest, ROWS), rest // MOST_VALUES)
    first = RegisterLevel(run=first_run, radix=radix, stride=rest * breadth, matrix=order > 1)
    middle = IDLE
    if rest > split:
        middle = levels.top(radix=rest // split, stride=split * breadth, longest_run=SHARED_RUN)
    last = RegisterLevel(run=run, radix=split, stride=breadth)

    unit = block * breadth
    tile = sizes.doubled(unit, least=_LEAST_TILE)
    per_thread = max(first.values, USUAL_VALUES)
    threads = min(align(tile // per_thread, WARP), MOST_THREADS)
    registers = _FEW_REGISTERS if max(first.values, middle.values) <= USUAL_VALUES else _REGISTERS
    min_ctas = sizes.resident_ctas(tile, threads, registers, gpu)
    # A prefetch slows float32, and pieces of one sector.
    prefetches = y.itemsize == 2 and tile > _SMALL_TILE and breadth > sizes.per_sector(y)
    return Schedule(
        first=first,
        middle=middle,
        last=last,
        unit=unit,
        tile=tile,
        threads=threads,
        min_ctas=min_ctas,
        prefetch=min_ctas * gpu.multiprocessors if prefetches else 0,
        breadth=breadth,
    )


def _breadth(block: int, y: DType, gpu: Gpu) -> int:
    """Return how many columns a tile has.

    Long pieces of rows matter more than several CTAs on a multiprocessor.
    """
    sectors = _SHORT_BLOCK_SECTORS if block <= _SHORT_BLOCK else _SECTORS
    breadth = sectors * sizes.per_sector(y)
    while block * breadth > sizes.capacity(gpu):
        breadth //= 2
    return breadth
