"""What the passes of a cast read, and in which tiles. See kernels/cast/input.cuh."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.gates import Gate, gate_config
from ..._formats.matrices import Transform
from ..._integers import ceil_div
from ..._launch import Part, Plan, reads
from ..._launch.tiling import FEW_THREADS, Tiling
from ..._launch.views import View
from ..._spec import VECTOR_BYTES
from ..common import blocks, elementwise
from ..hadamard import fused, lanes, schedules
from ..hadamard import passes as hadamard
from . import tilings
from .norm import Normed
from .tilings import Job, Work

_VECTOR = 8  # values of a `VectorTile`, in kernels/cast/rotated_input.cuh


class Input(NamedTuple):
    """The kernels' `Input`, with the tiles that it is read in."""

    x: View
    tiles: Tiling
    mask: Part | None = None
    gate: Gate | None = None
    prologue: Part = Part({}, {})  # any norm and rotation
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
        """Launch a kernel that has this input."""
        members = {"x": self.tiles.array(self.x, reads), "norm": None, "lanes": None, "rotation": None}
        own_config = {"Gate": gate_config(self.gate), **self.prologue.config}
        arguments = {
            "input": Part(own_config, members | dict(self.prologue.arguments)),
            "mask": self.mask,
            **arguments,
        }
        options = {"ctas": self.ctas(plan), "min_ctas": self.min_ctas} | options
        self.tiles.launch(plan, file, self.x.shape, config, arguments, **options)


def of_cast(
    plan: Plan,
    job: Job,
    mask: Part | None,
    gate: Gate | None,
    transform: Transform | None,
    in_lanes: bool = False,
) -> Input:
    """The input of a job whose `x` has both halves, if there is a gate.

    A rotation that cannot be fused is launched here. With `in_lanes` a narrow one stays in the tiles'
    registers, where it can be undone.
    """
    x = job.x
    in_shared_memory = transform is not None and not _suits_lanes(job, transform, in_lanes)
    if in_shared_memory:
        x = elementwise.read_by_rows(plan, x)
    if gate:
        x = x.narrowed(x.shape[2] // 2)._replace(paired=gate.interleaved)
    if transform and in_shared_memory:
        source = hadamard.Source(x, mask, gate)
        if read := _rotated(plan, source, job, transform):
            return read
        x, gate, transform = _rotated_apart(plan, source, transform), None, None
    tiles = tilings.choose(plan.gpu, job._replace(x=x, gated=bool(gate), rotated=_width(transform)))
    return Input(x, tiles, mask, gate, Part({}, _lanes(plan, transform, tiles)))


def of_norm(plan: Plan, job: Job, normed: Normed, transform: Transform | None) -> Input | None:
    """The input of a job that is fused with a norm, if its blocks lie in one row and a CTA can hold them."""
    x, (rows, _) = job.x, job.footprint or (None, None)
    if rows != 1 or x.is_transposed or job.result.is_transposed:
        return None
    if transform and not lanes.takes(transform):
        read = _rotated(plan, hadamard.Source(x), job, transform, normed)
    else:
        of_cast = tilings.choose(plan.gpu, job._replace(rotated=_width(transform)))
        tiles, norm, min_ctas = normed.in_tiles(x, of_cast, busy=job.result.bits == 4 or bool(transform))
        prologue = Part({}, {"norm": norm, **_lanes(plan, transform, tiles)})
        read = Input(x, tiles, prologue=prologue, min_ctas=min_ctas)
    return read if read and read.tiles.holds(job.footprint, x.shape[2]) else None


def _width(transform: Transform | None) -> int:
    return transform.width if transform else 1


def _suits_lanes(job: Job, transform: Transform, must: bool) -> bool:
    """Whether the tiles rotate their own registers."""
    rows, cols = job.footprint or (None, None)
    # Tensor cores take no float32, whose shuffles cost more than passing it through shared memory does.
    is_float32_in_runs = job.x.dtype.itemsize > 2 and not job.x.is_transposed and rows == 1 and bool(cols)
    return lanes.takes(transform) and (must or not is_float32_in_runs)


def _lanes(plan: Plan, transform: Transform | None, tiles: Tiling) -> Mapping[str, Part]:
    return {"lanes": lanes.part(plan, transform, tiles.pack)} if transform else {}


def _rotated(
    plan: Plan, source: hadamard.Source, job: Job, transform: Transform, normed: Normed | None = None
) -> Input | None:
    """An input that takes its fragments from the last level of a transform, if one CTA can hold that."""
    x, (_, cols) = source.x, job.footprint or (None, None)
    dtype, width = float_dtype(x.dtype, "x"), None if x.joined else x.shape[2]
    whole_row = bool(normed) or not cols
    whole_warps = job.work is Work.FIRST_PASS or job.footprint is None
    schedule = fused.for_cast(transform, dtype, width, cols, whole_row, plan.gpu, whole_warps=whole_warps)
    if blocks.spans_rows(job.footprint) or not schedule or (normed and schedule.tile < x.shape[2]):
        return None
    arrays = [x, *(normed.added if normed else ())]
    prefetches = all(array.is_aligned(VECTOR_BYTES // dtype.itemsize) for array in arrays)
    rows_ahead = ceil_div(schedule.prefetch, ceil_div(width, schedule.tile)) if width and prefetches else 0
    tiles = Tiling(
        schedule.last.run,
        schedule.threads,
        span=schedule.tile,
        least_threads=FEW_THREADS,
        whole_rows=schedule.tile == width,
        looped=bool(source.mask) or not (cols or normed),
    )

    def array(view: View, pointer: Any) -> Part:
        # A norm reads in vectors too, and one kind of access must suit both.
        run = _VECTOR if normed and view.is_aligned(schedule.first.run) else schedule.first.run
        return view.part(pointer, view.access(run, shift=False), TRANSPOSED=False)

    arguments = {
        "x": array(x, reads),
        "norm": normed and normed.part(x, schedule.threads, _VECTOR, array),
        "rotation": schedule.part(plan, transform, schedules.signs_of(transform), prefetch=rows_ahead),
    }
    config = {"GAIN": transform.width**-0.5, "BLOCK_COLS": cols or "WHOLE"}
    return Input(x, tiles, source.mask, source.gate, Part(config, arguments), schedule.min_ctas)


def _rotated_apart(plan: Plan, source: hadamard.Source, transform: Transform) -> View:
    """Launch the rotation on its own, into float32 scratch."""
    x, block = source.x, transform.width
    if x.joined:  # a transform compiles its width in
        source = source._replace(x=x._replace(shape=(1, x.shape[2] // block, block), strides=(0, block, 1)))
    rotated = View.dense(plan.scratch(source.x.shape, FLOAT32))
    hadamard.along_rows(plan, source, rotated, transform, block**-0.5)
    strides = x.strides if x.joined else rotated.strides
    return x._replace(slot=rotated.slot, dtype=FLOAT32, strides=strides, misalignment=0, paired=False)
