"""Transforms of narrow blocks within a cast's own tiles. See kernels/hadamard/lanes.cuh."""

import numpy as np

from ..._formats.matrices import Transform
from ..._launch import Part, Plan, reads
from ..._launch.tiling import CTA_THREADS, Tiling

_WIDEST = 256  # that the shortest packs of one warp cover
_SIGN_BIT = 0x8000  # of a 16-bit value


def takes(transform: Transform) -> bool:
    """Return whether a transform is narrow: Sylvester's, of a block that one warp can hold."""
    return transform.order == 1 and transform.width <= _WIDEST


def widened(tiles: Tiling, block: int) -> Tiling:
    """Return a cast's tiling, widened if need be until each row of a tile holds whole blocks."""
    while tiles.covered % block != 0:
        if tiles.thread_packs > 1:
            # In a wider tile a thread's packs would no longer share a scale, so each gets its own thread.
            tiles = tiles._replace(threads_across=tiles.threads_across * tiles.thread_packs, thread_packs=1)
        elif tiles.threads_across * tiles.threads_down > CTA_THREADS:
            tiles = tiles._replace(pack=2 * tiles.pack)
        else:
            tiles = tiles._replace(threads_across=2 * tiles.threads_across)
    return tiles


def part(plan: Plan, transform: Transform, pack: int) -> Part:
    """Return the kernels' `LaneTransform`, and add any signs to the plan."""
    block, is_signed = transform.width, transform.seed is not None
    config = {"BLOCK": block, "GAIN": block**-0.5, "SIGNED": is_signed}
    if not is_signed:
        return Part(config, {})
    flips = np.resize(transform.flips(), max(block, pack))  # repeated, if a pack has several blocks
    signs = np.where(flips, _SIGN_BIT, 0).astype("<u2")
    return Part(config, {"signs": reads(plan.table(signs.tobytes()))})
