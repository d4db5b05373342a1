"""The limits of a GPU, and the arithmetic by which every schedule is fitted to them."""

from ..._integers import ceil_div, ceil_pow2, clamp
from ..._launch import REGISTER_FILE, WARP, Gpu
from ..._spec import VECTOR_BYTES, DType

MOST_WARPS = 16  # of a CTA
MOST_THREADS = MOST_WARPS * WARP
SECTOR_BYTES = 32  # the least that moves to or from global memory
VALUE_BYTES = 4  # in shared memory, where levels trade float32

_REDUCTION_BYTES = 2048  # of shared memory, in which kernels/cast/blocks.cuh finds maxima
_OVERLAPPING_CTAS = 4  # the most among which a multiprocessor's warps are divided
_LARGE_TILE_BYTES = 65536  # beyond this, a tile for each running CTA would not stay in the L2 cache


def doubled(tile: int, least: int) -> int:
    """Double a tile until it has at least so many values."""
    return tile * ceil_pow2(ceil_div(least, tile))


def even_share(jobs: int, most_workers: int) -> int:
    """Return the fewest workers that do the jobs in as few iterations as the most would."""
    iterations = ceil_div(jobs, most_workers)
    return ceil_div(jobs, iterations)


def per_vector(dtype: DType) -> int:
    """Return how many elements the widest load or store moves."""
    return VECTOR_BYTES // dtype.itemsize


def per_sector(dtype: DType) -> int:
    """Return how many elements fill a sector."""
    return SECTOR_BYTES // dtype.itemsize


def capacity(gpu: Gpu) -> int:
    """Return how many values fit in a CTA's shared memory."""
    return gpu.shared_bytes // VALUE_BYTES


def capacity_in_cast(gpu: Gpu) -> int:
    """Return how many values fit in a CTA's shared memory beside what a cast needs of it."""
    return (gpu.shared_bytes - _REDUCTION_BYTES) // VALUE_BYTES


def most_warps(tile: int, gpu: Gpu) -> int:
    """Return the most warps for a tile.

    Several CTAs with few warps overlap their levels better than one with many.
    """
    ctas = clamp(capacity(gpu) // tile, 1, _OVERLAPPING_CTAS)
    return MOST_WARPS // ctas


def resident_ctas(tile: int, threads: int, registers: int, gpu: Gpu) -> int:
    """Return how many CTAs a multiprocessor holds at once, if each thread has so many registers."""
    by_shared_memory = capacity(gpu) // tile
    by_registers = REGISTER_FILE // ((registers + gpu.more_registers) * threads)
    by_architecture = 32 if gpu.arch in (80, 90, 100) else 16
    return max(min(by_shared_memory, by_registers, by_architecture), 1)


def prefetch_distance(tile: int, x: DType, gpu: Gpu, running: int) -> int:
    """Return how many tiles ahead to prefetch, with so many `running` on each multiprocessor.

    That reaches the tile that starts when this one ends. Large tiles reach only half as far.
    """
    in_flight = running * gpu.multiprocessors
    return in_flight if tile * x.itemsize <= _LARGE_TILE_BYTES else in_flight // 2
