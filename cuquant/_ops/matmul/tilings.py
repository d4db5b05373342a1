"""How Hopper's kernel divides a product: the way that a model of its time expects to be fastest."""

from collections.abc import Iterator
from itertools import product as combinations
from math import ceil
from operator import truediv
from typing import NamedTuple

from ..._integers import ceil_div
from ..._launch import Gpu
from .arguments import Load, Product

_TALL, _MOST_CTAS = 128, 8  # a tile's tall rows, and a cluster's CTAs
_SPLITS = 1, 2, 3, 4, 8  # for which kernels/matmul/split_k.cuh has room


class Tiling(NamedTuple):
    """Only the first two are compiled in. kernels/matmul/schedule.cuh explains the rest."""

    wide: int
    swapped: bool
    sharers: int = 1
    splits: int = 1
    share_a: bool = False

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

    def ctas_together(self, product: Product) -> int:
        """On a multiprocessor. The narrowest tile leaves room for the next kernel's CTA to prefetch."""
        return 2 if self.wide == 16 and not product.decoding else 1

    def resident(self, gpu: Gpu) -> int:
        """Clusters. One lies within one group of multiprocessors, and those divide evenly only into pairs."""
        usable = 1 if self.cluster_size <= 2 else 0.87 if self.cluster_size <= 4 else 0.78
        return max(int(gpu.multiprocessors * usable) // self.cluster_size, 1)

    def waves(self, gpu: Gpu, clusters: float) -> int:
        return ceil(clusters / self.resident(gpu))


def choose(gpu: Gpu, product: Product) -> Tiling:
    """Of several loads, it falls least behind the best for any."""
    times = {
        t: [_microseconds(gpu, product, t, load) for load in product.loads] for t in _candidates(product)
    }
    best = [min(column) for column in zip(*times.values(), strict=True)]
    return min(times, key=lambda tiling: max(map(truediv, times[tiling], best)))


def _widths(product: Product, load: Load) -> list[int]:
    """A layer has five for all row counts, and so five kernels."""
    m = load.rows if load.even else min(1.5 * load.rows, product.a.rows)
    if product.decoding:
        return [wide for wide in (16, 32, 64, 128, 256) if min(m, 512) / 4 <= wide < 2 * max(m, 16)]
    wider = [128, 160 if product.b.rows % 160 == 0 else 192, 256]
    return [16] if m <= 16 else [64] if m <= 64 else [64, *wider] if m <= 320 else wider


def _candidates(product: Product) -> Iterator[Tiling]:
    sharing = [(1, False), (2, True)] + [(2, False)] * (not product.decoding)
    if product.packed and not product.decoding and product.loads[0].rows <= 3 * _TALL:
        sharing = sharing[:1]  # in groups this short, one CTA of a pair too often has no rows
    ends = [wide for load in product.loads for wide in _widths(product, load)]
    widths = {*ends, *(wide for wide in _widths(product, Load(1, 64)) if min(ends) < wide < max(ends))}
    for wide, (sharers, share_a), splits in combinations(sorted(widths), sharing, _SPLITS):
        fits = (
            splits <= (1 if product.ranges else max(product.steps // 2, 1)) and sharers * splits <= _MOST_CTAS
        )
        if fits and (sharers == 1 or wide >= 64):
            yield Tiling(wide, wide < _TALL or bool(product.decoding), sharers, splits, share_a)


def _microseconds(gpu: Gpu, product: Product, tiling: Tiling, load: Load) -> float:
    """Fitted to an H100's times for 23 layers at 3 to 3000 rows, where it chooses within 3% of the best."""
    a, b, wide = product.a, product.b, tiling.wide
    rows, cols = tiling.cluster_tile
    is_split = tiling.splits > 1  # then every tile that there may be has a cluster
    clusters = product.most_tiles(rows, cols) if is_split else load.tiles(rows) * ceil_div(b.rows, cols)
    waves = tiling.waves(gpu, clusters)
    # A step waits for its panels to be decoded or to come in, or for the tensor cores.
    if product.decoding:
        step = product.panels * max(0.157 + 0.001 * wide, 0.002 * wide)
    else:
        step = max(0.0016 * (_TALL + wide), 0.0025 * wide)
    busy = clusters * tiling.cluster_size / waves / gpu.multiprocessors
    fetched = sum(rows / ways for rows, ways in zip(tiling.tile, tiling.ways, strict=True)) / (_TALL + wide)
    step *= 1 + 0.17 * busy * fetched  # the cache is shared

    store = 0.0137 * wide
    between = store + 3.2 * is_split  # a wave of split tiles is new CTAs
    summing = waves * ceil(product.steps * product.summed / tiling.splits) * step + (waves - 1) * between
    reading = load.batches * (load.rows * a.bytes + b.rows * b.bytes) * product.summed / 3e6
    slower: float = (summing**5 + reading**5) ** 0.2  # they overlap, though not perfectly
    adding = is_split * (0.73 + 0.0046 * wide * tiling.splits)
    # A grid that fills over half the GPU leaves the next kernel no room to start beside it.
    ctas = product.most_tiles(rows, cols) * tiling.cluster_size
    starting = 0.8 * (2 * ctas > gpu.multiprocessors * tiling.ctas_together(product))
    return starting + slower + adding + store + 0.2 * (tiling.sharers > 1)
