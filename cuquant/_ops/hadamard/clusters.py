"""Schedules for Sylvester's blocks that span several CTAs. See kernels/hadamard/cluster.cuh."""

from ..._launch import Gpu
from ..._spec import DType
from . import schedules
from .levels import RegisterLevel
from .schedules import Schedule

_MOST_CTAS = 8
_TILE, _REGISTERS = 16384, 80  # so that three CTAs share a multiprocessor
_SECTORS = 2  # of each row, down columns


def for_rows(order: int, block: int, x: DType, gpu: Gpu) -> Schedule | None:
    if order > 1 or 4 * block <= gpu.shared_bytes or not (cluster := _cluster(block, gpu)):
        return None
    first = RegisterLevel(4, 16, block // 16, (1, 4))
    low = max(first.stride // 32, 64) if first.stride <= 8192 else 256
    middle, last = RegisterLevel(256 // low, low // 4, 4), schedules.top(first.stride // low, low, 8)
    return _schedule(first, middle, last, block, cluster, x, gpu)


def for_columns(order: int, block: int, y: DType, aligned: bool, gpu: Gpu) -> Schedule | None:
    """Where one CTA cannot hold a sector of each row."""
    vector, breadth = 16 // y.itemsize, _SECTORS * 32 // y.itemsize
    unit = block * breadth
    if (
        order > 1
        or not aligned
        or 4 * unit // _SECTORS <= gpu.shared_bytes
        or not (cluster := _cluster(unit, gpu))
    ):
        return None
    inner = block // 8
    low = max(8, inner // 64)
    first, last = (
        RegisterLevel(vector, 8, inner * breadth),
        RegisterLevel(min(vector, 64 // low), low, breadth),
    )
    middle = schedules.top(inner // low, low * breadth, 4)
    return _schedule(first, middle, last, unit, cluster, y, gpu)._replace(breadth=breadth)


def _cluster(unit: int, gpu: Gpu) -> int:
    """0 if there is none."""
    cluster = min(unit // _TILE, _MOST_CTAS)
    return cluster if gpu.arch >= 90 and 4 * unit // cluster < gpu.shared_bytes else 0


def _schedule(
    first: RegisterLevel,
    middle: RegisterLevel,
    last: RegisterLevel,
    unit: int,
    cluster: int,
    x: DType,
    gpu: Gpu,
) -> Schedule:
    tile = unit // cluster
    threads = tile // 64
    ctas = schedules.resident_ctas(tile, threads, _REGISTERS, gpu)
    prefetch = ctas * gpu.multiprocessors // cluster * cluster
    return Schedule(first, middle, last, unit, tile, threads, ctas, prefetch, cluster=cluster)
