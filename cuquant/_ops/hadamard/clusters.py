"""Schedules for Sylvester's blocks that span the CTAs of a cluster. See kernels/hadamard/cluster.cuh.

The first level takes the top radix, whose runs lie in all the tiles. The later ones stay within a tile.
"""

from ..._integers import clamp, floor_pow2
from ..._launch import Gpu
from ..._spec import DType
from . import columns, levels, sizes
from .levels import MOST_VALUES, SHARED_RUN, RegisterLevel
from .schedules import BARRIER_BYTES, Schedule
from .sizes import VALUE_BYTES

_MOST_CTAS = 8  # a larger cluster is not portable, and the first level must have a run for each CTA
# With these two, three CTAs share a multiprocessor.
_TILE = 16384
_REGISTERS = 80

_ROWS_RADIX = MOST_VALUES // SHARED_RUN  # of the first level along rows
_LEAST_SPLIT = 64  # along rows, the middle level takes at least the strides below this
_MOST_SPLIT = SHARED_RUN * MOST_VALUES  # and it has no room for more than those below this
_LAST_RADIX = 32  # that the last level takes between those bounds
_LAST_RUN = 8  # at most
_SECTORS = 2  # of each row, down columns


def for_rows(order: int, block: int, gpu: Gpu) -> Schedule | None:
    """Return a schedule if one CTA cannot hold a block, and a cluster can."""
    if order > 1 or block <= sizes.capacity(gpu):
        return None
    cluster = _cluster_for(block, gpu)
    if cluster is None:
        return None

    rest = block // _ROWS_RADIX  # the positions that the later levels span
    split = clamp(rest // _LAST_RADIX, _LEAST_SPLIT, _MOST_SPLIT)
    first = RegisterLevel(run=SHARED_RUN, radix=_ROWS_RADIX, stride=rest, to_stride=SHARED_RUN)
    middle = levels.across(radix=split // SHARED_RUN, stride=SHARED_RUN, longest_run=SHARED_RUN)
    last = levels.top(radix=rest // split, stride=split, longest_run=_LAST_RUN)
    return _schedule(first, middle, last, gpu, unit=block, cluster=cluster, breadth=1)


def for_columns(order: int, block: int, y: DType, aligned: bool, gpu: Gpu) -> Schedule | None:
    """Return a schedule if one CTA cannot hold a sector of each row, and a cluster can hold two."""
    if order > 1 or not aligned or block * sizes.per_sector(y) <= sizes.capacity(gpu):
        return None
    breadth = _SECTORS * sizes.per_sector(y)
    unit = block * breadth
    cluster = _cluster_for(unit, gpu)
    if cluster is None:
        return None

    vector = sizes.per_vector(y)
    rest = block // columns.ROWS  # the rows that the later levels span
    split = max(columns.ROWS, rest // MOST_VALUES)
    first = RegisterLevel(run=vector, radix=columns.ROWS, stride=rest * breadth)
    middle = levels.top(radix=rest // split, stride=split * breadth, longest_run=SHARED_RUN)
    last = levels.across(radix=split, stride=breadth, longest_run=vector)
    return _schedule(first, middle, last, gpu, unit=unit, cluster=cluster, breadth=breadth)


def _cluster_for(unit: int, gpu: Gpu) -> int | None:
    """Return how many CTAs share a unit, or None if the GPU has no cluster that holds it."""
    if gpu.arch < 90 or gpu.largest_cluster < 2:
        return None
    largest = floor_pow2(gpu.largest_cluster)  # tiles must divide the unit evenly
    cluster = min(unit // _TILE, _MOST_CTAS, largest)
    fits = VALUE_BYTES * (unit // cluster) + BARRIER_BYTES <= gpu.shared_bytes
    return cluster if fits else None


def _schedule(
    first: RegisterLevel,
    middle: RegisterLevel,
    last: RegisterLevel,
    gpu: Gpu,
    *,
    unit: int,
    cluster: int,
    breadth: int,
) -> Schedule:
    tile = unit // cluster
    threads = tile // MOST_VALUES
    min_ctas = sizes.resident_ctas(tile, threads, _REGISTERS, gpu)
    running_clusters = min_ctas * gpu.multiprocessors // cluster
    return Schedule(
        first=first,
        middle=middle,
        last=last,
        unit=unit,
        tile=tile,
        threads=threads,
        min_ctas=min_ctas,
        prefetch=running_clusters * cluster,
        breadth=breadth,
        cluster=cluster,
    )
