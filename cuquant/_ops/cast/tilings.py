"""The tiles in which an array is quantized."""

from ..._formats.schemes import Block
from ..._integers import align, ceil_div, ceil_pow2, clamp
from ..._launch import Gpu
from ..._launch.tiling import CTA_THREADS, Tiling, staged
from ..._launch.views import View
from ..hadamard import lanes

_REGISTER_BYTES = 128 * 1024  # what one CTA can hold of a tile
_STAGED_COLS = 512  # of the staged tiles that a multiprocessor holds at once
_PACK = 16  # elements that make one vector of codes

LONG_ROW = Tiling(_PACK, threads_across=512, thread_packs=2)  # a piece of a row that takes two passes
FOLD = Tiling(8, threads_across=4, threads_down=64, thread_rows=4)  # down the columns of partial maxima
SIDES = 16, 32, 64, 128  # of the blocks that are cast both ways at once


def both_ways(height: int | None) -> Tiling:
    """A warp's 32 rows make whole sectors of the transposed codes."""
    return Tiling(_PACK, SIDES[-1] // _PACK, (height or SIDES[-1]) // 8, 8, least_threads=CTA_THREADS // 2)


def in_short_packs(tiles: Tiling, x: View, result: View, block: Block) -> Tiling:
    """Tiles of the same shape, for a cast with little to do for each value."""
    if tiles.thread_packs == 2 and tiles.cols == 128:  # threads of half as many end a few rows sooner
        return tiles._replace(pack=_PACK // 2, threads_across=8)
    # A round trip's results are wide, and only packs of one vector store whole sectors of them.
    vector, (_, block_cols) = 128 // result.bits, block or (None, None)
    one_block_across = block_cols is None or block_cols >= tiles.cols  # as a thread's packs must share one
    if (
        tiles.pack > vector
        and one_block_across
        and x.is_aligned(tiles.pack)
        and result.is_aligned(tiles.pack)
    ):
        vectors = tiles.cols // vector
        across = max(tiles.threads_across, min(vectors // 2, 4))
        return tiles._replace(pack=vector, threads_across=across, thread_packs=vectors // across)
    return tiles


def for_norm(y: View) -> Tiling:
    pack = 16 // y.dtype.itemsize
    return Tiling(pack, min(ceil_pow2(ceil_div(y.shape[2], 4 * pack)), 32))


def down_columns(gpu: Gpu, x: View, codes: View, block: Block, rotated: int) -> Tiling | None:
    """For one-row blocks of a transposed array, if it can be staged."""
    rows, cols = block or (None, None)
    tiles = staged(gpu, x, codes, max(cols, rotated)) if rows == 1 and cols and cols > 1 else None
    if tiles and x.is_transposed:
        return tiles._replace(ahead=_STAGED_COLS // tiles.cols * gpu.multiprocessors)
    return tiles


def for_quantize(x: View, codes: View, block: Block, gated: bool, two_passes: bool, rotated: int) -> Tiling:
    """A tiling that holds whole blocks, where they fit in registers, and those that are `rotated` together.

    `two_passes` need whole warps.
    """
    return lanes.widened(_for_blocks(x, codes, block, gated, two_passes), rotated)


def _for_blocks(x: View, codes: View, block: Block, gated: bool, two_passes: bool) -> Tiling:
    rows, cols = block or (None, None)
    width, itemsize = x.shape[2], min(x.dtype.itemsize, 4) * (2 if gated else 1)
    packs = ceil_div(max(width, 1), _PACK)
    transposed = x.is_transposed or codes.is_transposed
    aligned = x.is_aligned(_PACK) and codes.is_aligned(_PACK)
    if rows == 1 and not transposed:
        if cols is not None:
            if aligned and itemsize == 2 and 128 <= cols <= width:
                # A pack is a vector of codes. Small CTAs spread a few rows over more multiprocessors.
                pack = 2 * _PACK if codes.bits == 4 and codes.is_aligned(2 * _PACK) else _PACK
                return Tiling(pack, cols // 32, thread_packs=32 // pack, least_threads=CTA_THREADS // 2)
            if aligned and itemsize == 2 and 16 <= cols < 128:
                return _small_blocks(cols, codes)
            # Shifted stores pay at both ends of a run of lanes, so those runs are long.
            return Tiling(_PACK, min(ceil_div(cols, _PACK) if aligned else 32, ceil_pow2(packs)))
        if width * itemsize > _REGISTER_BYTES:
            return LONG_ROW
        return _one_row(max(packs, 32) if two_passes else packs, itemsize)
    if x.joined:
        return LONG_ROW

    # Short packs load whole sectors at once, and need fewer divisions where each column has a scale.
    # Long ones have less to shift.
    pack, thread_rows = (8, 8) if cols == 1 or transposed else (8 if aligned else _PACK, 4)
    threads_across = min(max(cols or 1, 128), ceil_pow2(packs) * _PACK) // pack
    if rows in (1, None) or cols is None or rows * threads_across * pack * itemsize > _REGISTER_BYTES:
        threads_down = CTA_THREADS // threads_across
        if rows not in (1, None):
            threads_down = min(threads_down, rows // thread_rows)
            threads_across = CTA_THREADS // threads_down
        return Tiling(pack, threads_across, threads_down, thread_rows)
    thread_rows = max(thread_rows, rows * threads_across // 512)
    return Tiling(pack, threads_across, rows // thread_rows, thread_rows)


def _small_blocks(cols: int, codes: View) -> Tiling:
    """Finding its place costs a thread as much as 16 elements do, so it takes 32."""
    if codes.bits == 4 and codes.is_aligned(2 * _PACK):
        return Tiling(2 * _PACK, ceil_div(cols, 2 * _PACK), least_threads=CTA_THREADS // 2)
    return Tiling(_PACK, cols // _PACK, thread_rows=2)


def _one_row(packs: int, itemsize: int) -> Tiling:
    if packs <= 32:
        return Tiling(_PACK, ceil_pow2(packs))
    thread_packs = clamp(ceil_div(packs, CTA_THREADS), 2, 8 // itemsize)
    thread_packs = max(thread_packs, ceil_div(packs, 512))
    return Tiling(_PACK, align(ceil_div(packs, thread_packs), 32), thread_packs=thread_packs)
