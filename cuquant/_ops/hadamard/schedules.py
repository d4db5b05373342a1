"""A transform's share-out among levels and threads. See kernels/hadamard/transform.cuh."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..._formats.dtypes import BFLOAT16
from ..._formats.matrices import Transform
from ..._integers import ceil_div, ceil_pow2, clamp
from ..._launch import Gpu, Part, Plan, reads
from ..._spec import DType
from .levels import MmaLevel, RegisterLevel, StagedMma

MOST_THREADS = 512
SMALL_ORDERS = (12, 20, 28, 40)  # that a thread can multiply by in its registers
REDUCTION_BYTES = 2048  # of shared memory, in kernels/cast/blocks.cuh
IDLE = RegisterLevel.contiguous(4, 1, 1)


class Schedule(NamedTuple):
    first: RegisterLevel | MmaLevel | StagedMma
    middle: RegisterLevel
    last: RegisterLevel
    unit: int  # whole blocks, within which every level's groups lie
    tile: int
    threads: int  # for a tile
    min_ctas: int = 0  # that the registers of a multiprocessor must hold
    prefetch: int = 0  # how many tiles ahead
    padding: int = 0  # after each unit in shared memory
    breadth: int = 1  # how many columns are transformed side by side
    live: int = 0  # a unit's part that is not cropped, unless that is all
    cluster: int = 1  # CTAs whose tiles make one block

    def part(self, plan: Plan, transform: Transform, signs: str) -> Part:
        """`signs` is "Before", "After" or "None"."""
        signed = {"Before": self.first, "After": self.last}.get(signs)
        matrix = _matrix(self.first, transform._replace(seed=None))
        flips = np.repeat(transform.flips(), self.breadth) if signed else np.empty(0)
        config = {
            **{name.title(): getattr(self, name).config(transform) for name in ("first", "middle", "last")},
            **{
                name.upper(): getattr(self, name)
                for name in ("unit", "tile", "threads", "padding", "cluster")
            },
            "PREFETCH_DISTANCE": self.prefetch,
            "LIVE": self.live or self.unit,
            "SIGNS": f"Signs::{signs}",
            "SIGNS_START": len(matrix) // 4,
            "SIGN_PERIOD": signed.period(len(flips)) if signed else 1,
        }
        table = matrix + (signed.sign_words(flips).tobytes() if signed else b"")
        return Part(config, {"table": {"words": reads(plan.table(table))}} if table else {})

    def launch(
        self, plan: Plan, file: str, config: dict[str, Any], arguments: dict[str, Any], tiles: int
    ) -> None:
        """With a CTA for each tile."""
        shared_bytes = 4 * (self.tile + self.tile // self.unit * self.padding) + 16 * (self.cluster > 1)
        plan.launch(
            file,
            config,
            arguments,
            ctas=tiles,
            threads=self.threads,
            shared_bytes=shared_bytes,
            min_ctas=self.min_ctas,
            cluster=self.cluster,
        )


def signs_of(transform: Transform) -> str:
    """When they apply, as `Signs` in kernels/hadamard/register_level.cuh."""
    return "None" if transform.seed is None else "After" if transform.transposed else "Before"


@lru_cache(maxsize=64)
def _matrix(first: RegisterLevel | MmaLevel | StagedMma, transform: Transform) -> bytes:
    return b"" if isinstance(first, RegisterLevel) else first.matrix_words(transform).tobytes()


def matrix_run(order: int) -> int:
    """How many columns a thread can multiply by a small matrix at once."""
    return 4 if order == 12 else 2


def top(radix: int, stride: int, vector: int) -> RegisterLevel:
    return RegisterLevel(min(clamp(32 // radix, 4, vector), 64 // radix), radix, stride)


def mma_level(radix: int, stride: int, x: DType, gpu: Gpu, columns: int = 64) -> MmaLevel:
    """Each thread has about 64 sums."""
    steps = ceil_div(radix, 16)
    height = ceil_div(steps, ceil_div(steps, 4))
    most = (8 if height <= 2 else 4) * 2 // x.itemsize  # float32's three terms take registers too
    run = min(most, stride, max(ceil_pow2(columns + 1) // 16, 1))
    while 32 * run * radix + REDUCTION_BYTES > gpu.shared_bytes:
        run //= 2
    dtype, terms = (x, 1) if x.itemsize == 2 else (BFLOAT16, 3)
    return MmaLevel(dtype, terms, radix, stride, run, height, done=min(2 * run, stride))


def doubled(tile: int, least: int) -> int:
    return tile * ceil_pow2(ceil_div(least, tile))


def most_warps(tile: int, gpu: Gpu) -> int:
    """Several CTAs with few warps overlap their levels better than one with many."""
    return MOST_THREADS // 32 // clamp(gpu.shared_bytes // (4 * tile), 1, 4)


def even_share(work: int, most: int) -> int:
    """As few workers as do the work in the fewest iterations."""
    return ceil_div(work, ceil_div(work, most))


def resident_ctas(tile: int, threads: int, registers: int, gpu: Gpu) -> int:
    return clamp(
        gpu.shared_bytes // (4 * tile),
        1,
        max(min(65536 // (registers * threads), 32 if gpu.arch in (80, 90, 100) else 16), 1),
    )


def prefetch_distance(tile: int, x: DType, gpu: Gpu, running: int) -> int:
    """The next tile to start, with so many running on a multiprocessor. The largest would not stay cached."""
    return running * gpu.multiprocessors // (1 if tile * x.itemsize <= 65536 else 2)
