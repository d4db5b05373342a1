"""What the passes of a cast read, and in which tiles. See kernels/cast/input.cuh."""

from typing import Any, NamedTuple

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.gates import Gate
from ..._formats.matrices import Transform
from ..._formats.schemes import Block
from ..._integers import ceil_div
from ..._launch import Part, Plan, reads
from ..._launch.tiling import Tiling
from ..._launch.views import View
from .. import elementwise
from ..hadamard import passes as hadamard
from ..hadamard import schedules
from ..hadamard.schedules import FEW_THREADS
from . import blocks, tilings


class Input(NamedTuple):
    x: View
    tiles: Tiling
    part: Part
    mask: Part | None = None
    min_ctas: int = 0

    @classmethod
    def plain(cls, x: View, tiles: Tiling, mask: Part | None = None, gate: Gate | None = None) -> "Input":
        """With no rotation."""
        return cls(
            x, tiles, Part({"Gate": gate and gate.type}, {"x": tiles.array(x, reads), "rotation": None}), mask
        )

    @property
    def is_one_tile(self) -> bool:
        """Whether one CTA loads all of it, at once."""
        return not (self.mask or self.tiles.span) and self.tiles.counts(self.x.shape) == (1, 1, 1)

    def ctas(self, plan: Plan) -> int:
        jobs = self.tiles.jobs(self.x.shape, masked=bool(self.mask))
        return plan.persistent_ctas(jobs, self.tiles.cta_threads, self.min_ctas) if self.mask else jobs

    def launch(
        self, plan: Plan, file: str, config: dict[str, Any], arguments: dict[str, Any], **options: Any
    ) -> None:
        options = {
            "ctas": self.ctas(plan),
            "shared_bytes": 4 * self.tiles.span * self.tiles.per_cta,
        } | options
        arguments = {"input": self.part, "mask": self.mask, **arguments}
        self.tiles.launch(plan, file, self.x.shape, config, arguments, min_ctas=self.min_ctas, **options)


def of_cast(
    plan: Plan,
    x: View,
    codes: View,
    mask: Part | None,
    block: Block,
    gate: Gate | None,
    transform: Transform | None,
    two_passes: bool = False,
) -> Input:
    """`x` has both halves if there is a gate. Where a rotation cannot be fused, this launches it."""
    if transform:
        x = elementwise.read_by_rows(plan, x)
    if gate:
        x = x.narrowed(x.shape[2] // 2)
    if transform:
        source = hadamard.Source(x, mask, gate)
        if read := _rotated(plan, source, block, transform, two_passes):
            return read
        x, gate = _rotated_apart(plan, source, transform), None
    tiles = tilings.for_quantize(x, codes, block, bool(gate), two_passes)
    return Input.plain(
        x, tiles._replace(least_threads=FEW_THREADS, looped=True) if mask else tiles, mask, gate
    )


def _rotated(
    plan: Plan, source: hadamard.Source, block: Block, transform: Transform, two_passes: bool
) -> Input | None:
    (x, mask, gate, _), cols = source, block[1] if block else None
    dtype, width = float_dtype(x.dtype, "x"), None if x.joined else x.shape[2]
    if blocks.spans_rows(block) or not (steps := schedules.for_cast(transform, dtype, width, cols, plan.gpu)):
        return None
    if (two_passes or block is None) and steps.threads < 32:
        steps = steps._replace(threads=32)
    prefetches = width and x.is_aligned(16 // dtype.itemsize)
    rows_ahead = ceil_div(steps.prefetch, ceil_div(width, steps.tile)) if width and prefetches else 0
    tiles = Tiling(
        steps.last.run,
        steps.threads,
        span=steps.tile,
        least_threads=FEW_THREADS,
        whole_rows=steps.tile == width,
        looped=bool(mask) or not cols,
    )
    config = {"Gate": gate and gate.type, "GAIN": transform.width**-0.5, "BLOCK_COLS": cols or "WHOLE"}
    arguments = {
        "x": x.part(reads, x.access(steps.first.run, shift=False), TRANSPOSED=False),
        "rotation": steps._replace(prefetch=rows_ahead).part(plan, transform, schedules.signs_of(transform)),
    }
    return Input(x, tiles, Part(config, arguments), mask, steps.min_ctas)


def _rotated_apart(plan: Plan, source: hadamard.Source, transform: Transform) -> View:
    """In float32 scratch."""
    x, block = source.x, transform.width
    if x.joined:  # a transform compiles its width in
        source = source._replace(x=x._replace(shape=(1, x.shape[2] // block, block), strides=(0, block, 1)))
    rotated = View.dense(plan.scratch(source.x.shape, FLOAT32))
    hadamard.along_rows(plan, source, rotated, transform, block**-0.5)
    strides = x.strides if x.joined else rotated.strides
    return x._replace(slot=rotated.slot, dtype=FLOAT32, strides=strides, misalignment=0)
