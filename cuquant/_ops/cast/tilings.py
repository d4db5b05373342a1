"""Chooses the tiles in which an array is quantized. kernels/common/tile.cuh explains the terms."""

from enum import Enum, auto
from typing import NamedTuple

from ..._formats.schemes import Block
from ..._integers import align, ceil_div, ceil_pow2, clamp
from ..._launch import WARP, Gpu
from ..._launch.tiling import CTA_THREADS, FEW_THREADS, Tiling, staged
from ..._launch.views import View
from ..._spec import VECTOR_BYTES
from ..hadamard import lanes

_MOST_THREADS = 512  # for a tile
_REGISTER_BYTES = 128 * 1024  # what one CTA can hold of a tile
_STAGED_COLS = 512  # of the staged tiles that a multiprocessor holds at once
_PACK = 16  # elements that make one vector of 8-bit codes
_THREAD_VALUES = 32  # finding its place costs a thread as much as 16 values do, so it takes this many
_USUAL_COLS = 128  # of a tile whose blocks ask for no more

# A piece of a row that takes two passes.
LONG_ROW = Tiling(_PACK, threads_across=_MOST_THREADS, thread_packs=2)
FOLD = Tiling(8, threads_across=4, threads_down=64, thread_rows=4)  # down the columns of partial maxima
SIDES = 16, 32, 64, 128  # of the blocks that are cast both ways at once


class Work(Enum):
    """What a kernel does with its tiles."""

    LIGHT = auto()  # a cast with little to do for each value
    HEAVY = auto()  # a cast with a mask, a norm, a rotation, a search or noise
    FIRST_PASS = auto()  # it finds maxima, for which a tile needs whole warps
    MATRIX_SLOTS = auto()  # it writes into a cache, whose slots hold matrices
    ROW_SLOTS = auto()  # or one row each


class Job(NamedTuple):
    """What tiles are chosen for."""

    x: View
    result: View
    block: Block
    work: Work = Work.HEAVY
    finds_scales: bool = True  # or else they are given, and a tile need not hold a block
    gated: bool = False
    rotated: int = 1  # how many columns the tile rotates together

    @property
    def footprint(self) -> Block:
        """The values that one tile should hold together."""
        return self.block if self.finds_scales else (1, _USUAL_COLS)

    @property
    def itemsize(self) -> int:
        """The bytes of registers that each value takes as it is loaded."""
        return min(self.x.dtype.itemsize, 4) * (2 if self.gated else 1)

    def is_aligned(self, pack: int) -> bool:
        return self.x.is_aligned(pack) and self.result.is_aligned(pack)


def choose(gpu: Gpu, job: Job) -> Tiling:
    """Tiles that hold whole blocks, where those fit in registers, and whole rotations."""
    tiles = _staged(gpu, job) or lanes.widened(_for_footprint(job), job.rotated)
    if job.x.masked:
        return tiles._replace(least_threads=FEW_THREADS, looped=True)
    if job.work is Work.LIGHT:
        return _in_short_packs(tiles, job)
    if job.work in (Work.MATRIX_SLOTS, Work.ROW_SLOTS):
        return _for_slots(tiles, job)
    return tiles


def both_ways(height: int | None) -> Tiling:
    """Tiles for a cast both ways. A warp's 32 rows make whole sectors of transposed codes."""
    side, thread_rows = SIDES[-1], 8
    threads_down = (height or side) // thread_rows
    return Tiling(_PACK, side // _PACK, threads_down, thread_rows, least_threads=FEW_THREADS)


def for_norm(y: View) -> Tiling:
    """Tiles for a norm with no cast, in which a thread stores about four vectors."""
    pack = VECTOR_BYTES // y.dtype.itemsize
    return Tiling(pack, min(ceil_pow2(ceil_div(y.shape[2], 4 * pack)), WARP))


def _staged(gpu: Gpu, job: Job) -> Tiling | None:
    """For one-row blocks of a transposed array, if it can pass through shared memory."""
    rows, cols = job.footprint or (None, None)
    if job.gated or job.x.masked or rows != 1 or cols in (1, None):
        return None
    tiles = staged(gpu, job.x, job.result, max(cols or 1, job.rotated))
    if tiles and job.x.is_transposed:
        return tiles._replace(ahead=_STAGED_COLS // tiles.cols * gpu.multiprocessors)
    return tiles


def _for_footprint(job: Job) -> Tiling:
    rows, cols = job.footprint or (None, None)
    if rows == 1 and not (job.x.is_transposed or job.result.is_transposed):
        return _for_whole_rows(job) if cols is None else _for_runs(job, cols)
    return LONG_ROW if job.x.joined else _for_rectangles(job, rows, cols)


def _packs_in_row(job: Job) -> int:
    return ceil_div(max(job.x.shape[2], 1), _PACK)


def _for_runs(job: Job, cols: int) -> Tiling:
    """For blocks of one row and so many columns."""
    aligned = job.is_aligned(_PACK)
    # Where a thread's values make one vector of 4-bit codes, they are one pack.
    one_pack = job.result.bits == 4 and job.result.is_aligned(_THREAD_VALUES)
    if aligned and job.itemsize == 2 and _USUAL_COLS <= cols <= job.x.shape[2]:
        pack = _THREAD_VALUES if one_pack else _PACK
        # Small CTAs spread a few rows over more multiprocessors.
        return Tiling(
            pack, cols // _THREAD_VALUES, thread_packs=_THREAD_VALUES // pack, least_threads=FEW_THREADS
        )
    if aligned and job.itemsize == 2 and _PACK <= cols < _USUAL_COLS:
        if one_pack:
            return Tiling(_THREAD_VALUES, ceil_div(cols, _THREAD_VALUES), least_threads=FEW_THREADS)
        return Tiling(_PACK, cols // _PACK, thread_rows=_THREAD_VALUES // _PACK)
    # Shifted stores pay at both ends of a run of lanes, so those runs are long.
    lanes_in_run = ceil_div(cols, _PACK) if aligned else WARP
    return Tiling(_PACK, min(lanes_in_run, ceil_pow2(_packs_in_row(job))))


def _for_whole_rows(job: Job) -> Tiling:
    if job.x.shape[2] * job.itemsize > _REGISTER_BYTES:
        return LONG_ROW
    packs = max(_packs_in_row(job), WARP if job.work is Work.FIRST_PASS else 1)
    if packs <= WARP:
        return Tiling(_PACK, ceil_pow2(packs))
    most_comfortable = 128 // (_PACK * job.itemsize)  # packs in 32 registers
    thread_packs = clamp(ceil_div(packs, CTA_THREADS), 2, most_comfortable)
    thread_packs = max(thread_packs, ceil_div(packs, _MOST_THREADS))
    return Tiling(_PACK, align(ceil_div(packs, thread_packs), WARP), thread_packs=thread_packs)


def _for_rectangles(job: Job, rows: int | None, cols: int | None) -> Tiling:
    """For blocks of several rows, and for transposed arrays."""
    # Short packs load whole sectors at once, and need fewer divisions where each column has a scale.
    # Long ones have less to shift.
    if cols == 1 or job.x.is_transposed or job.result.is_transposed:
        pack, thread_rows = _PACK // 2, 8
    else:
        pack, thread_rows = _PACK // 2 if job.is_aligned(_PACK) else _PACK, 4
    tile_cols = min(max(cols or 1, _USUAL_COLS), ceil_pow2(_packs_in_row(job)) * _PACK)
    threads_across = tile_cols // pack
    if rows is None or rows == 1:
        return Tiling(pack, threads_across, CTA_THREADS // threads_across, thread_rows)
    if cols is None or rows * tile_cols * job.itemsize > _REGISTER_BYTES:  # a tile is a part of one block
        threads_down = min(CTA_THREADS // threads_across, rows // thread_rows)
        return Tiling(pack, CTA_THREADS // threads_down, threads_down, thread_rows)
    thread_rows = max(thread_rows, rows * threads_across // _MOST_THREADS)
    return Tiling(pack, threads_across, rows // thread_rows, thread_rows)


def _in_short_packs(tiles: Tiling, job: Job) -> Tiling:
    """Tiles of the same shape, whose threads have less to do."""
    if tiles.thread_packs == 2 and tiles.cols == _USUAL_COLS:  # threads of half as many end a few rows sooner
        return tiles._replace(pack=_PACK // 2, threads_across=_USUAL_COLS // _PACK)
    # A round trip's results are wide, and only packs of one vector store whole sectors of them.
    vector, (_, block_cols) = 8 * VECTOR_BYTES // job.result.bits, job.block or (None, None)
    one_block_across = block_cols is None or block_cols >= tiles.cols  # as a thread's packs must share one
    if tiles.pack <= vector or not one_block_across or not job.is_aligned(tiles.pack):
        return tiles
    vectors = tiles.cols // vector
    across = max(tiles.threads_across, min(vectors // 2, 4))
    return tiles._replace(pack=vector, threads_across=across, thread_packs=vectors // across)


def _for_slots(tiles: Tiling, job: Job) -> Tiling:
    """A write to a cache is short, and small CTAs end closer together."""
    rows, _ = job.block or (1, None)
    lies_along_rows = tiles.threads_down == 1 and rows == 1
    if lies_along_rows or (job.work is Work.ROW_SLOTS and tiles.rows > 1):
        return tiles._replace(thread_rows=1, least_threads=FEW_THREADS)
    return tiles
