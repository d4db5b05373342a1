"""Chooses how Hopper's kernel divides a product: in the way that cost_model.py expects to be fastest.

In a tile, one operand is the lhs of the MMA and has 128 rows. The other is the rhs, and has 16 to 256.
kernels/matmul/schedule.cuh explains jobs, multicast and split-K.
"""

import itertools
from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from ..._integers import ceil_div
from ..._launch import Gpu
from .arguments import Product, Workload
from .cost_model import H100, LHS_ROWS, Work

_SPLITS = 1, 2, 3, 4, 8  # those for which kernels/matmul/split_k.cuh has room
_LEAST_SPLIT_STEPS = 2
_LEAST_MULTICAST_ROWS = 64  # of the rhs
_SHORT_GROUP_ROWS = 3 * LHS_ROWS
_UNEVEN_HEADROOM = 1.5  # uneven experts get a tile for so many times their average rows

# A cluster must lie within one group of multiprocessors, and the groups divide evenly only into pairs. So
# larger clusters can use only these shares of the GPU.
_USABLE_BY_CLUSTERS_OF_4 = 0.87
_USABLE_BY_CLUSTERS_OF_8 = 0.78


class TileConfig(NamedTuple):
    """A way to divide a product. Only the first two fields are compiled into the kernel."""

    rhs_rows: int
    swap_ab: bool  # b is the lhs, and a is the rhs
    multicast_ctas: int = 1
    splits: int = 1  # of K
    multicast_a: bool = False  # the operand that is multicast is a, and not b

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The rows and columns of the result that a CTA takes at a time."""
        return (self.rhs_rows, LHS_ROWS) if self.swap_ab else (LHS_ROWS, self.rhs_rows)

    @property
    def job_shape(self) -> tuple[int, int]:
        """The rows and columns of the result that a cluster takes at a time."""
        rows, cols = self.tile_shape
        return (rows, cols * self.multicast_ctas) if self.multicast_a else (rows * self.multicast_ctas, cols)

    @property
    def slices(self) -> tuple[int, int]:
        """How many CTAs each load a slice of a tile's rows of a, and how many a slice of those of b."""
        return (self.multicast_ctas, 1) if self.multicast_a else (1, self.multicast_ctas)

    @property
    def cluster_size(self) -> int:
        return self.multicast_ctas * self.splits

    def resident_clusters(self, gpu: Gpu) -> int:
        """Count the clusters that run at one time, with a multiprocessor for each CTA."""
        if self.cluster_size <= 2:
            usable = 1.0
        elif self.cluster_size <= 4:
            usable = _USABLE_BY_CLUSTERS_OF_4
        else:
            usable = _USABLE_BY_CLUSTERS_OF_8
        return max(int(gpu.multiprocessors * usable) // self.cluster_size, 1)

    def waves(self, gpu: Gpu, jobs: float) -> int:
        """Count the turns that the resident clusters need for so many jobs."""
        return ceil(jobs / self.resident_clusters(gpu))


def choose(gpu: Gpu, product: Product) -> TileConfig:
    """Take the candidate whose worst slowdown is least, against the best for each likely workload."""
    workloads = product.workloads
    times = {
        tiles: [H100.microseconds(work_of(gpu, product, tiles, workload)) for workload in workloads]
        for tiles in candidates(gpu, product)
    }
    best_times: list[float] = [min(of_workload) for of_workload in zip(*times.values(), strict=True)]

    def worst_slowdown(tiles: TileConfig) -> float:
        return max(time / best for time, best in zip(times[tiles], best_times, strict=True))

    return min(times, key=worst_slowdown)


def candidates(gpu: Gpu, product: Product) -> Iterator[TileConfig]:
    """List the ways to divide this product that are worth comparing."""
    most_splits = 1 if product.ranges else max(product.steps // _LEAST_SPLIT_STEPS, 1)
    choices = itertools.product(_rhs_sizes(product), _multicasts(product), _SPLITS)
    for rhs_rows, (multicast_ctas, multicast_a), splits in choices:
        if splits > most_splits or multicast_ctas * splits > gpu.largest_cluster:
            continue
        if multicast_ctas > 1 and rhs_rows < _LEAST_MULTICAST_ROWS:
            continue
        # A small rhs is for few rows of a, and only the lhs can be decoded.
        swap_ab = rhs_rows < LHS_ROWS or product.decoding is not None
        yield TileConfig(rhs_rows, swap_ab, multicast_ctas, splits, multicast_a)


def work_of(gpu: Gpu, product: Product, tiles: TileConfig, workload: Workload) -> Work:
    """Work out what the cost model needs to know of a product that is divided in this way."""
    a, b = product.a, product.b
    job_rows, job_cols = tiles.job_shape
    most_jobs = product.most_jobs(job_rows, job_cols)
    live_jobs = workload.tiles_down(job_rows) * ceil_div(b.rows, job_cols)
    jobs = most_jobs if tiles.splits > 1 else live_jobs  # split-K has a cluster for each that there may be
    waves = tiles.waves(gpu, jobs)

    tile_rows, tile_cols = tiles.tile_shape
    a_slices, b_slices = tiles.slices
    loaded_rows = tile_rows / a_slices + tile_cols / b_slices
    share_of_k = 1 / product.batches if product.ranges else 1  # that a batch sums, on average
    return Work(
        rhs_rows=tiles.rhs_rows,
        decoded_panels=product.a_panels if product.decoding else 0,
        splits=tiles.splits,
        multicasts=tiles.multicast_ctas > 1,
        waves=waves,
        steps=ceil(product.steps * share_of_k / tiles.splits),
        wave_efficiency=jobs * tiles.cluster_size / waves / gpu.multiprocessors,
        loaded_share=loaded_rows / (tile_rows + tile_cols),
        dram_bytes=workload.batches * (workload.rows * a.row_bytes + b.rows * b.row_bytes) * share_of_k,
        delays_next_kernel=most_jobs * tiles.cluster_size > gpu.multiprocessors / 2,
    )


def _multicasts(product: Product) -> list[tuple[int, bool]]:
    """List the choices of `multicast_ctas` and `multicast_a`."""
    none, of_a, of_b = (1, False), (2, True), (2, False)
    if product.decoding:
        return [none, of_a]  # the decoding mainloop cannot multicast its codes
    if product.grouped and product.workloads[0].rows <= _SHORT_GROUP_ROWS:
        return [none]  # in groups this short, one CTA of a pair too often has no rows
    return [none, of_a, of_b]


def _rhs_sizes(product: Product) -> list[int]:
    """List the sizes of the rhs that suit any of the workloads, and those that may be a compromise."""
    sizes = set()
    for workload in product.workloads:
        rows = workload.rows if workload.even else min(_UNEVEN_HEADROOM * workload.rows, product.a.rows)
        sizes.update(_rhs_sizes_for(product, rows))
    compromises = {size for size in _rhs_sizes_for(product, 64) if min(sizes) < size < max(sizes)}
    return sorted(sizes | compromises)


def _rhs_sizes_for(product: Product, m: float) -> list[int]:
    """List the sizes of the rhs that suit `m` rows of a.

    Each size is a kernel to compile, so a layer has at most five for all row counts.
    """
    if product.decoding:
        # The rhs is a. The rows should more than half fill it, and need at most four tiles of it.
        least, beyond = min(m / 4, 128), 2 * max(m, 16)
        return [size for size in (16, 32, 64, 128, 256) if least <= size < beyond]
    # The rhs is a up to 64 rows, and b from 128 on.
    sizes_of_b = [128, 160 if product.b.rows % 160 == 0 else 192, 256]
    if m <= 16:
        return [16]
    if m <= 64:
        return [64]
    if m <= 320:
        return [64, *sizes_of_b]
    return sizes_of_b
