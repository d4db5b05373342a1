"""Plans for a cast's first pass, where a scale depends on more than a tile."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from ..._formats.dtypes import FLOAT32
from ..._formats.schemes import Block, scales_shape
from ..._integers import ceil_div, clamp
from ..._launch import WARP, Plan, fast_divmod, writes
from ..._launch.tiling import grid
from ..._launch.views import View
from ..._spec import Shape
from ..common import blocks
from . import tilings
from .inputs import Input

_CTAS_PER_MULTIPROCESSOR = 4
_FINITE_THREADS_PER_MULTIPROCESSOR = 3840  # several waves, whose warps' maxima one tile holds


class Maxima(NamedTuple):
    """Partial maxima: `parts` arrays, each of some planes that are laid out like the scales."""

    slot: int
    strides: Shape
    plane_stride: int
    part_stride: int
    parts: int

    @classmethod
    def dense(cls, slot: int, x_shape: Shape, block: Block, parts: int, planes: int) -> "Maxima":
        shape = scales_shape(x_shape, block) or (1, 1, 1)
        strides = 0 if block is None else shape[1] * shape[2], shape[2], 1
        return cls(slot, strides, prod(shape), planes * prod(shape), parts)

    def argument(self, access: Callable[[int], Any]) -> dict[str, Any]:
        return {
            "data": access(self.slot),
            "strides": self.strides,
            "plane_stride": self.plane_stride,
            "part_stride": self.part_stride,
            "parts": self.parts,
        }


def partial(plan: Plan, read: Input, block: Block, sides: int, needed: bool = True) -> Maxima:
    """Find the maxima of blocks that are larger than a tile. Unless they are `needed`, they have no parts."""
    ctas, tiles = _CTAS_PER_MULTIPROCESSOR * plan.gpu.multiprocessors, read.tiles
    maxima = _launch(plan, read, block, ctas if needed else 0, sides=sides)
    if block not in ((None, 1), (1, None)) or tiles.thread_rows == 1:
        return maxima
    # Here a thread of the second pass reads the parts of several blocks. Where the width alone allows too
    # many parts, they are folded first.
    across = tiles.counts(read.x.shape)[2]
    if block == (None, 1):
        most_parts, threads_per_block = ctas // across, tiles.threads_down
    else:
        most_parts, threads_per_block = across, tiles.threads_across
    return maxima if most_parts <= threads_per_block else fold(plan, maxima)


def fold(plan: Plan, maxima: Maxima, slot: int | None = None) -> Maxima:
    """Reduce partial maxima to one part, in `slot` or in scratch."""
    count = maxima.part_stride
    view = View(maxima.slot, FLOAT32, (1, maxima.parts, count), (0, count, 1), misalignment=0, divisibility=1)
    folded = _launch(plan, Input(view, tilings.FOLD), block=(None, 1), ctas=1, slot=slot)
    return maxima._replace(slot=folded.slot, parts=1)


def of_finite_blocks(plan: Plan, read: Input, block: Block, sharing: int, slot: int | None = None) -> Maxima:
    """Find the largest magnitude in the finite blocks, into `slot` or into scratch.

    There is one for the whole array or, in a stack, for each run of `sharing` batches.
    """
    read, batches = read._replace(tiles=read.tiles._replace(looped=True)), read.x.shape[0]
    most_ctas = _FINITE_THREADS_PER_MULTIPROCESSOR // read.tiles.cta_threads * plan.gpu.multiprocessors
    if sharing:
        jobs = read.tiles.jobs((1, *read.x.shape[1:]))
        ctas_per_batch = clamp(most_ctas // batches, 1, jobs)
        ctas, results = ctas_per_batch * batches, batches // sharing
    else:
        jobs = read.tiles.jobs(read.x.shape)
        ctas, ctas_per_batch, results = min(read.ctas(plan), most_ctas), 1, 1
    warps_per_result = ctas // results * read.tiles.cta_threads // WARP
    of_warps = View.dense(plan.scratch((1, results, warps_per_result), FLOAT32))
    arguments = {"jobs": jobs, "parts": fast_divmod(ctas_per_batch), "maxima": writes(of_warps.slot)}
    config = {"Block": blocks.config(block), "STACKED": bool(sharing)}
    read.launch(plan, "cast/finite_amax", config, arguments, ctas=ctas)

    rows = of_warps._replace(strides=(0, warps_per_result if sharing else 0, 1), divisibility=1)
    return _launch(plan, Input(rows, tilings.LONG_ROW), (1, None) if sharing else None, ctas=1, slot=slot)


def _launch(
    plan: Plan, read: Input, block: Block, ctas: int, slot: int | None = None, sides: int = 1
) -> Maxima:
    return over_regions(plan, read, block, "cast/amax", {"SIDES": sides}, {}, sides, ctas, slot)


def over_regions(
    plan: Plan,
    read: Input,
    block: Block,
    file: str,
    config: dict[str, Any],
    arguments: dict[str, Any],
    planes: int,
    ctas: int | None = None,
    slot: int | None = None,
) -> Maxima:
    """Launch a kernel of kernels/cast/regions.cuh, with about so many CTAs, or enough to fill the GPU."""
    ctas = _CTAS_PER_MULTIPROCESSOR * plan.gpu.multiprocessors if ctas is None else ctas
    x, tiles, (rows, cols) = read.x, read.tiles._replace(least_threads=1), block or (None, None)
    counts = tiles.counts(x.shape)
    # How many tiles a region has along each axis.
    region = (
        counts[0] if block is None else 1,
        ceil_div(rows, tiles.rows) if rows else counts[1],
        ceil_div(min(cols, x.shape[2]), tiles.cols) if cols else counts[2],
    )
    regions = tuple(map(ceil_div, counts, region))
    parts = clamp(ctas // prod(regions), 1, prod(region)) if ctas else 0
    if slot is None:
        slot = plan.scratch((parts, planes, *scales_shape(x.shape, block)), FLOAT32).slot
    maxima = Maxima.dense(slot, x.shape, block, parts, planes)
    arguments = {
        **arguments,
        "regions": fast_divmod(prod(regions)),
        "region_grid": grid(regions),
        "tiles": prod(region),
        "grid": grid(region),
        "results": maxima.argument(writes),
    }
    config = {"Block": blocks.config(block), **config}
    read._replace(tiles=tiles).launch(plan, file, config, arguments, ctas=parts * prod(regions))
    return maxima
