"""Schedules that dequantize along rows and undo a rotation, in one CTA.

With runs far apart, a thread would load a scale for every few codes. Here it begins with consecutive codes,
which share theirs.
"""

from math import lcm

from ..._integers import ceil_div
from ..._launch import WARP, Gpu
from ..._spec import DType
from . import levels, sizes
from .levels import IDLE, MOST_VALUES, SHARED_RUN, SMALL_ORDERS, RegisterLevel
from .schedules import Schedule
from .sizes import MOST_WARPS

PACK = 64  # the codes that a thread takes at once

_LEAST_TILE = 4096
_WIDEST_WITHOUT_MIDDLE = 8 * PACK  # of the blocks that the first and last levels take alone
_LEAST_SPLIT = 4 * PACK  # beside a middle level, the last takes at least the strides below this
_LARGE_ORDER = 28  # from which a thread needs more registers
_REGISTERS = 80
_LARGE_ORDER_REGISTERS = 96


def for_rows(order: int, block: int, y: DType, gpu: Gpu) -> Schedule | None:
    """Return a schedule for aligned packs of codes, or None where another is as good.

    The first level takes the strides within a pack, the middle one the top radix, and the last one the rest.
    """
    inner = block // order
    if order == 1 and y.itemsize == 4:
        return None  # writing takes so long that it hides the scales
    if order > 1 and (order not in SMALL_ORDERS or inner < PACK):
        return None

    if order > 1:
        split = inner
        middle = RegisterLevel(run=levels.matrix_run(order), radix=order, stride=inner, matrix=True)
    elif inner > _WIDEST_WITHOUT_MIDDLE:
        split = max(inner // MOST_VALUES, _LEAST_SPLIT)
        middle = levels.top(radix=inner // split, stride=split, longest_run=SHARED_RUN)
    else:
        split = max(inner, PACK)
        middle = IDLE
    first = levels.contiguous(PACK, to_stride=min(inner, PACK))
    last = levels.across(radix=split // PACK, stride=PACK, longest_run=sizes.per_vector(y))

    unit = lcm(block, PACK)
    whole = lcm(unit, WARP * last.values)  # units, and warps of the last level
    tile = sizes.doubled(whole, least=_LEAST_TILE)
    if order >= _LARGE_ORDER:
        most_warps, registers = sizes.most_warps(tile, gpu), _LARGE_ORDER_REGISTERS
    else:
        most_warps, registers = MOST_WARPS, _REGISTERS
    threads = WARP * sizes.even_share(ceil_div(tile, WARP * PACK), most_warps)
    min_ctas = sizes.resident_ctas(tile, threads, registers, gpu)
    return Schedule(
        first=first,
        middle=middle,
        last=last,
        unit=unit,
        tile=tile,
        threads=threads,
        min_ctas=min_ctas,
        prefetch=min_ctas * gpu.multiprocessors,
    )
