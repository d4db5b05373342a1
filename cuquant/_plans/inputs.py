"""What the passes of a cast read, and in which tiles. See kernels/input.cuh."""

from typing import NamedTuple

from .._formats import FLOAT32, Block, float_dtype
from .._integers import ceil_div
from .._matrices import Transform
from . import elementwise, hadamard, parts, schedules, tiling
from .launch import Plan
from .operands import View
from .parts import Part
from .schedules import FEW_THREADS
from .tiling import Tiling


class Input(NamedTuple):
    x: View
    tiles: Tiling
    mask: Part = parts.mask(None)
    gated: bool = False
    rotation: Part = Part(None, {"ROTATED": False, "GAIN": 1}, 0)
    resident: int = 0

    @property
    def defines(self) -> dict[str, object]:
        own = {"GATED": self.gated, "REVISITS": self.x.masked}
        return self.tiles.defines(X=self.x) | self.mask.defines | own | self.rotation.defines

    @property
    def slots(self) -> list[int | None]:
        return [self.x.slot, self.rotation.slot, self.mask.slot]

    @property
    def is_one_tile(self) -> bool:
        """Whether one team loads all of it, at once."""
        return not (self.x.masked or self.tiles.span) and self.tiles.counts(self.x.shape) == (1, 1, 1)

    def shared_bytes(self, threads: int) -> int:
        return 4 * self.tiles.span * (threads // self.tiles.team)

    def dealt_blocks(self, plan: Plan) -> int:
        return plan.dealt_blocks(
            self.tiles.jobs(self.x.shape, masked=True), self.tiles.threads, self.resident
        )


def of_cast(
    plan: Plan,
    x: View,
    codes: View,
    counts: View | None,
    block: Block,
    *,
    gated: bool,
    transform: Transform | None,
    two_passes: bool = False,
) -> Input:
    """`x` has both halves if it is gated. Where a rotation cannot be fused, this launches it."""
    mask = parts.mask(counts)
    if transform:
        x = elementwise.read_by_rows(plan, x)
    if gated:
        x = x.narrowed(x.shape[2] // 2)
    if transform:
        if read := _rotated(plan, Input(x, tiling.LONG_ROW, mask, gated), block, transform, two_passes):
            return read
        x, gated = _rotated_apart(plan, hadamard.Source(x, mask, gated), transform), False
    tiles = tiling.for_quantize(x, codes, block, gated, two_passes)
    return Input(x, tiles._replace(least_threads=FEW_THREADS) if x.masked else tiles, mask, gated)


def _rotated(plan: Plan, read: Input, block: Block, transform: Transform, two_passes: bool) -> Input | None:
    x, cols = read.x, block[1] if block else None
    dtype, width = float_dtype(x.dtype, "x"), None if x.joined else x.shape[2]
    if parts.spans_rows(block) or not (steps := schedules.for_cast(transform, dtype, width, cols, plan.gpu)):
        return None
    if (two_passes or block is None) and steps.crew < 32:
        steps = steps._replace(crew=32)
    prefetches = width and x.access(16 // dtype.itemsize) == "Access::Aligned"
    steps = steps._replace(
        ahead=ceil_div(steps.ahead, ceil_div(width, steps.tile)) if width and prefetches else 0
    )
    tiles = Tiling(
        steps.last.run, steps.crew, span=steps.tile, least_threads=FEW_THREADS, whole_rows=steps.tile == width
    )
    defines, table = steps.constants(transform, schedules.signs_of(transform))
    defines |= {
        "ROTATED": True,
        "GAIN": f"{transform.width**-0.5!r}f",
        "X_ACCESS": x.access(steps.first.run, shift=False),
        "REVISITS": x.masked or not cols,
    }
    return read._replace(tiles=tiles, rotation=Part(plan.table(table), defines, 0), resident=steps.resident)


def _rotated_apart(plan: Plan, source: hadamard.Source, transform: Transform) -> View:
    """In float32 scratch."""
    x, block = source.x, transform.width
    if x.joined:  # a transform compiles its width in
        source = source._replace(x=x._replace(shape=(1, x.shape[2] // block, block), strides=(0, block, 1)))
    rotated = View.dense(plan.scratch(source.x.shape, FLOAT32))
    hadamard.of_views(plan, source, rotated, transform, block**-0.5)
    strides = x.strides if x.joined else rotated.strides
    return x._replace(slot=rotated.slot, dtype=FLOAT32, strides=strides, misalignment=0)
