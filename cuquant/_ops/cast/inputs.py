"""What the passes of a cast read, and in which tiles. See kernels/cast/input.cuh."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.gates import Gate, gate_config
from ..._formats.matrices import Transform
from ..._formats.schemes import Block
from ..._integers import ceil_div
from ..._launch import Part, Plan, reads
from ..._launch.tiling import FEW_THREADS, Tiling
from ..._launch.views import View
from .. import elementwise
from ..hadamard import fused, lanes, schedules, staged
from ..hadamard import passes as hadamard
from . import blocks, tilings
from .norm import Normed

_VECTOR = 8  # values of a `VectorTile`, in kernels/cast/rotated_input.cuh


class Input(NamedTuple):
    x: View
    tiles: Tiling
    mask: Part | None = None
    gate: Gate | None = None
    steps: Part = Part({}, {})  # what else is done to x
    min_ctas: int = 0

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
        options = {"ctas": self.ctas(plan)} | options
        members = {"x": self.tiles.array(self.x, reads), "norm": None, "lanes": None, "rotation": None}
        part = Part(
            {"Gate": gate_config(self.gate), **self.steps.config}, {**members, **self.steps.arguments}
        )
        arguments = {"input": part, "mask": self.mask, **arguments}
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
    in_lanes: bool = False,
) -> Input:
    """`x` has both halves if there is a gate. Where a rotation cannot be fused, this launches it.

    With `in_lanes`, a narrow rotation stays in the tiles' registers, where it can be undone.
    """
    # Tensor cores take no float32, whose shuffles cost more than stages in shared memory do.
    by_rows = not x.is_transposed and block and block[0] == 1 and block[1]
    in_stages = by_rows and x.dtype.itemsize > 2 and not in_lanes
    wide = transform if transform and (in_stages or not lanes.takes(transform)) else None
    if wide:
        x = elementwise.read_by_rows(plan, x)
    if gate:
        x = x.narrowed(x.shape[2] // 2)._replace(paired=gate.interleaved)
    if wide:
        source = hadamard.Source(x, mask, gate)
        if read := _rotated(plan, source, block, wide, two_passes):
            return read
        x, gate, transform = _rotated_apart(plan, source, wide), None, None
    rotated = transform.width if transform else 1
    tiles = None if gate or mask else tilings.down_columns(plan.gpu, x, codes, block, rotated)
    tiles = tiles or tilings.for_quantize(x, codes, block, bool(gate), two_passes, rotated)
    tiles = tiles._replace(least_threads=FEW_THREADS, looped=True) if mask else tiles
    return Input(x, tiles, mask, gate, Part({}, _lanes(plan, transform, tiles)))


def of_norm(
    plan: Plan, x: View, codes: View, normed: Normed, block: tuple[Any, Any], transform: Transform | None
) -> Input | None:
    """For blocks of one row, if a CTA can hold them."""
    if x.is_transposed or codes.is_transposed:
        return None
    if transform and not lanes.takes(transform):
        read = _rotated(plan, hadamard.Source(x), block, transform, False, normed)
    else:
        tiles = tilings.for_quantize(x, codes, block, False, False, transform.width if transform else 1)
        tiles, norm, min_ctas = normed.in_tiles(x, tiles, busy=codes.bits == 4 or bool(transform))
        steps = Part({}, {"norm": norm, **_lanes(plan, transform, tiles)})
        read = Input(x, tiles, steps=steps, min_ctas=min_ctas)
    return read if read and read.tiles.holds(block, x.shape[2]) else None


def _lanes(plan: Plan, transform: Transform | None, tiles: Tiling) -> Mapping[str, Part]:
    return {"lanes": lanes.part(plan, transform, tiles.pack)} if transform else {}


def _rotated(
    plan: Plan,
    source: hadamard.Source,
    block: Block,
    transform: Transform,
    two_passes: bool,
    normed: Normed | None = None,
) -> Input | None:
    (x, mask, gate, _), cols = source, block[1] if block else None
    dtype, width = float_dtype(x.dtype, "x"), None if x.joined else x.shape[2]
    whole_row = bool(normed) or not cols
    steps = staged.for_cast(transform, dtype, width, cols, whole_row, plan.gpu)
    steps = steps or fused.for_cast(transform, dtype, width, cols, whole_row, plan.gpu)
    if blocks.spans_rows(block) or not steps or (normed and steps.tile < x.shape[2]):
        return None
    if (two_passes or block is None) and steps.threads < 32:
        steps = steps._replace(threads=32)
    arrays = [x, *(normed.added if normed else ())]
    prefetches = all(array.is_aligned(16 // dtype.itemsize) for array in arrays)
    rows_ahead = ceil_div(steps.prefetch, ceil_div(width, steps.tile)) if width and prefetches else 0
    tiles = Tiling(
        steps.last.run,
        steps.threads,
        span=steps.tile,
        least_threads=FEW_THREADS,
        whole_rows=steps.tile == width,
        looped=bool(mask) or not (cols or normed),
    )

    def array(view: View, pointer: Any) -> Part:
        # A norm reads in vectors too, and one kind of access must suit both.
        run = _VECTOR if normed and view.is_aligned(steps.first.run) else steps.first.run
        return view.part(pointer, view.access(run, shift=False), TRANSPOSED=False)

    arguments = {
        "x": array(x, reads),
        "norm": normed and normed.part(x, steps.threads, _VECTOR, array),
        "rotation": steps._replace(prefetch=rows_ahead).part(plan, transform, schedules.signs_of(transform)),
    }
    config = {"GAIN": transform.width**-0.5, "BLOCK_COLS": cols or "WHOLE"}
    return Input(x, tiles, mask, gate, Part(config, arguments), steps.min_ctas)


def _rotated_apart(plan: Plan, source: hadamard.Source, transform: Transform) -> View:
    """In float32 scratch."""
    x, block = source.x, transform.width
    if x.joined:  # a transform compiles its width in
        source = source._replace(x=x._replace(shape=(1, x.shape[2] // block, block), strides=(0, block, 1)))
    rotated = View.dense(plan.scratch(source.x.shape, FLOAT32))
    hadamard.along_rows(plan, source, rotated, transform, block**-0.5)
    strides = x.strides if x.joined else rotated.strides
    return x._replace(slot=rotated.slot, dtype=FLOAT32, strides=strides, misalignment=0, paired=False)
