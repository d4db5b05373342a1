"""Launches kernels/matmul/hopper.cu, with the tiling that a model of its time expects to be fastest."""

from collections.abc import Iterator
from itertools import product as combinations
from math import prod
from typing import NamedTuple

from ..._integers import ceil_div
from ..._launch import Gpu, Plan
from ..._spec import VECTOR_BYTES
from .operands import Product, is_mappable

_THREADS, _TALL, _MOST_CTAS = 384, 128, 8  # a CTA's threads, a tile's tall rows, and a cluster's CTAs
_RESERVED_BYTES = 1024  # of shared memory, for each CTA


class Tiling(NamedTuple):
    """Only `wide` is compiled in. kernels/matmul/schedule.cuh explains the rest."""

    wide: int
    sharers: int = 1
    splits: int = 1
    share_a: bool = False

    @property
    def swapped(self) -> bool:
        return self.wide < _TALL

    @property
    def tile(self) -> tuple[int, int]:
        return (self.wide, _TALL) if self.swapped else (_TALL, self.wide)

    @property
    def ways(self) -> tuple[int, int]:
        """Among how many CTAs the fetching of a is divided, and that of b."""
        return (self.sharers, 1) if self.share_a else (1, self.sharers)

    @property
    def cluster_tile(self) -> tuple[int, int]:
        return self.tile[0] * self.ways[1], self.tile[1] * self.ways[0]

    @property
    def cluster_size(self) -> int:
        return self.sharers * self.splits


def serves(gpu: Gpu, product: Product) -> bool:
    """XLA's kernels complete their tensor maps themselves, which takes CUDA 12.3."""
    return gpu.arch == 90 and gpu.cuda >= 12030 and product.a.view.dtype.itemsize < 4 and product.steps > 0


def launch(plan: Plan, product: Product) -> None:
    gpu, out, tiling = plan.gpu, product.out, choose(plan.gpu, product)
    schedule = product.schedule(*tiling.cluster_tile, tiling.sharers, tiling.splits)
    clusters = schedule["jobs"]
    if tiling.splits == 1:  # the fewest that need no more waves, and so all end together
        clusters = ceil_div(clusters, _waves(gpu, clusters, tiling))
    whole_vectors = out.shape[2] * out.dtype.itemsize % VECTOR_BYTES == 0 and out.shape[2] < 2**28
    mapped = not tiling.swapped and tiling.wide % 64 == 0 and is_mappable(out) and whole_vectors
    (rows, cols), (a_ways, b_ways) = tiling.tile, tiling.ways
    arguments = {
        "a": product.a.part(rows, rows // a_ways),
        "b": product.b.part(cols, cols // b_ways),
        "schedule": schedule | {"share_a": tiling.share_a},
    }
    # The narrowest tile leaves room for the next kernel's CTA, which then prefetches.
    together = 2 if tiling.wide == 16 else 1
    product.launch(
        plan,
        "hopper",
        {"SWAPPED": tiling.swapped},
        arguments,
        mapped,
        ctas=clusters * tiling.cluster_size,
        threads=_THREADS,
        shared_bytes=(gpu.shared_bytes + _RESERVED_BYTES) // together - _RESERVED_BYTES,
        min_ctas=together,
        cluster=tiling.cluster_size,
        arch_specific=True,
    )


def choose(gpu: Gpu, product: Product) -> Tiling:
    return min(_candidates(product), key=lambda tiling: _microseconds(gpu, product, tiling))


def _candidates(product: Product) -> Iterator[Tiling]:
    """A layer has five widths for all row counts, and so five kernels."""
    m, n = product.a.rows, product.b.rows
    wider = [128, 160 if n % 160 == 0 else 192, 256]
    for wide in [16] if m <= 16 else [64] if m <= 64 else [64, *wider] if m <= 320 else wider:
        sharing = [(1, False), (2, False), (2, True)][: 1 if wide == 16 else None]
        for (sharers, share_a), splits in combinations(sharing, (1, 2, 3, 4, 8)):
            if splits <= max(product.steps // 2, 1) and sharers * splits <= _MOST_CTAS:
                yield Tiling(wide, sharers, splits, share_a)


def _waves(gpu: Gpu, clusters: int, tiling: Tiling) -> int:
    # A cluster lies within one group of multiprocessors, and those divide evenly only into pairs.
    usable = gpu.multiprocessors * (1 if tiling.cluster_size <= 2 else 0.87)
    return ceil_div(clusters, max(int(usable) // tiling.cluster_size, 1))


def _microseconds(gpu: Gpu, product: Product, tiling: Tiling) -> float:
    """Fitted to an H100's times for 23 layers at 3 to 3000 rows, where it chooses within 3% of the best."""
    clusters, wide = prod(product.tiles(*tiling.cluster_tile)), tiling.wide
    waves = _waves(gpu, clusters, tiling)
    busy = clusters * tiling.cluster_size / waves / gpu.multiprocessors
    from_cache = sum(rows / ways for rows, ways in zip(tiling.tile, tiling.ways, strict=True)) / (
        _TALL + wide
    )
    # A step waits for its panels to come in, or for the tensor cores.
    step = max(0.0016 * (_TALL + wide), 0.0025 * wide) * (1 + 0.17 * busy * from_cache)
    store = 0.0137 * wide
    summing = waves * (ceil_div(product.steps, tiling.splits) * step + store) - store
    reading = product.out.shape[0] * (product.a.rows + product.b.rows) * product.depth / 3e6
    gathering = (0.73 + 0.0046 * wide * tiling.splits) * (tiling.splits > 1)
    slower: float = (summing**5 + reading**5) ** 0.2  # they overlap, though not perfectly
    return slower + gathering + store + 0.2 * (tiling.sharers > 1)
