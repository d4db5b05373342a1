"""How an array is divided among threads. kernels/common/tile.cuh explains the terms."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from .._formats.schemes import Block
from .._integers import ceil_div, ceil_pow2
from .._spec import Shape
from .entry import Part, Pointer, fast_divmod, index_type
from .plan import Gpu, Plan
from .views import View

CTA_THREADS = 256
FEW_THREADS = 128  # small CTAs even out masked work, and let transforms overlap
_COMPILED = (
    "pack threads_across threads_down thread_rows thread_packs per_cta cols whole_rows looped ahead staged"
)


class Tiling(NamedTuple):
    pack: int
    threads_across: int
    threads_down: int = 1
    thread_rows: int = 1
    thread_packs: int = 1
    span: int = 0  # the columns of a rotated tile, which its packs need not cover exactly
    least_threads: int = CTA_THREADS  # of a CTA, which takes several small tiles
    whole_rows: bool = False
    looped: bool = False
    across: int = 0  # how many tiles begin a row, if their threads then step along it
    ahead: int = 0  # how many CTAs ahead a staged cast prefetches
    staged: bool = False  # transposed arrays move through shared memory

    @property
    def rows(self) -> int:
        return self.threads_down * self.thread_rows

    @property
    def covered(self) -> int:
        return self.threads_across * self.thread_packs * self.pack

    @property
    def cols(self) -> int:
        return self.span or self.covered

    @property
    def per_cta(self) -> int:
        return max(self.least_threads // (self.threads_down * self.threads_across), 1)

    @property
    def cta_threads(self) -> int:
        return self.per_cta * self.threads_down * self.threads_across

    @property
    def shared_bytes(self) -> int:
        """For a rotated tile's float32 values, or a staged one's 16-bit ones."""
        return self.per_cta * (2 * self.rows * self.cols if self.staged else 4 * self.span)

    def counts(self, shape: Shape) -> Shape:
        """Tiles along each axis. An empty axis has one, as a whole-axis block still needs its scale."""
        across = self.across or ceil_div(max(shape[2], 1), self.cols)
        return shape[0], ceil_div(max(shape[1], 1), self.rows), across

    def jobs(self, shape: Shape, masked: bool = False) -> int:
        """For CTAs. Under a mask, none takes tiles of two batches."""
        batches, down, across = self.counts(shape)
        if masked:
            return batches * ceil_div(down * across, self.per_cta)
        return ceil_div(batches * down * across, self.per_cta)

    def holds(self, block: Block, width: int) -> bool:
        """Whether a tile holds whole blocks. The row count plays no part, so a new one compiles nothing."""
        rows, cols = block or (None, None)
        return (
            rows is not None
            and rows <= self.rows
            and min(cols or width, width) <= min(self.cols, self.covered)
        )

    def array(self, view: View, pointer: Callable[[int], Pointer]) -> Part:
        """The `TileReader` of a view that a kernel `reads`, or the `TileWriter` of one that it `writes`."""
        if view.is_transposed and self.staged:
            return view.part(pointer, "Aligned", TRANSPOSED=True)
        if view.is_transposed and self.thread_rows > 1:
            # These packs are short and many: shifting each would cost more than it saves.
            return view.part(pointer, view.transposed.access(self.thread_rows, shift=False), TRANSPOSED=True)
        return view.part(pointer, view.access(self.pack), TRANSPOSED=False)

    def launch(
        self,
        plan: Plan,
        file: str,
        shape: Shape,
        config: dict[str, Any],
        arguments: dict[str, Any],
        **options: Any,
    ) -> None:
        """Of a kernel with a `shape` and a `grid`. By default each job has a CTA."""
        tile = {name.upper(): getattr(self, name) for name in _COMPILED.split()}
        counts = self.counts(shape)
        config = {"Tile": tile | {"Index": index_type(prod(counts))}, **config}
        options = {
            "ctas": self.jobs(shape),
            "threads": self.cta_threads,
            "shared_bytes": self.shared_bytes,
        } | options
        plan.launch(file, config, {"shape": shape, "grid": grid(counts), **arguments}, **options)


def grid(counts: Shape) -> dict[str, Any]:
    """The kernels' `Grid`, of so many batches, and tiles down and across."""
    return {"down": fast_divmod(counts[1]), "across": fast_divmod(counts[2])}


def staged(gpu: Gpu, source: View, target: View, least_cols: int = 0) -> Tiling | None:
    """For kernels/common/transpose.cuh's `StagedTile`, if there are transposed arrays and all suit it."""
    transposed = [view.transposed for view in (source, target) if view.is_transposed]
    suit = all(view.bits == 16 and view.is_aligned(8) for view in transposed)
    if gpu.arch < 80 or not (transposed and suit):
        return None
    return Tiling(max(least_cols // 4, 32), threads_across=4, threads_down=64, staged=True)


def for_elementwise(
    source: View, target: View, *, down_columns: bool = False, paired_rows: bool = False
) -> Tiling:
    """A tiling that writes whole vectors, with several loads in flight a thread."""
    pack = 16 // target.dtype.itemsize
    packs = 128 if target.joined else ceil_pow2(ceil_div(target.shape[2], pack))
    if source.is_transposed or target.is_transposed:
        return Tiling(16, min(packs, 4), 8, pack)
    if down_columns or packs < 32:
        return Tiling(pack, min(packs, 32), thread_rows=4)
    if paired_rows:
        return Tiling(pack, 32, thread_rows=2)
    return Tiling(pack, min(packs // 2, 32), thread_packs=2)
