"""Plans for Hadamard transforms from one array to another."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.gates import Gate, gate_config
from ..._formats.matrices import Transform
from ..._integers import align, ceil_div
from ..._launch import Part, Plan, fast_divmod, index_type, reads, writes
from ..._launch.tiling import grid
from ..._launch.views import View
from ..._spec import DType
from ..common import elementwise
from . import clusters, plain, schedules, staged, strips
from .levels import RegisterLevel
from .schedules import Schedule

_OUTER_THREADS = 128


class Source(NamedTuple):
    """kernels/hadamard/rows.cuh."""

    x: View
    mask: Part | None = None
    gate: Gate | None = None
    scales: Part | None = None  # if x holds codes

    @property
    def dtype(self) -> DType:
        """In which values are held."""
        return FLOAT32 if self.scales else float_dtype(self.x.dtype, "x")

    @property
    def has_packs_of_codes(self) -> bool:
        """Whether x is aligned packs of codes, in which neighbours share a scale."""
        shared = self.scales is not None and self.scales.config["Block"]["COLS"] != 1
        return shared and self.x.is_aligned(plain.CODES)

    def is_dense(self, width: int) -> bool:
        return self.x.is_flat and self.x.shape[2] == width and not self.gate and not self.mask

    def part(self, run: int, width: int) -> Part:
        batches, rows, _ = self.x.shape
        access = self.x.access(run, shift=False)  # shifted loads would wait for one another
        config = {"WIDTH": width, "Index": index_type(batches * rows), "Gate": gate_config(self.gate)}
        arguments = {
            "rows": {"positions": batches * rows * width, "per_batch": fast_divmod(rows)},
            "x": _padded(self.x, reads, access, width, flat=self.is_dense(width) and not self.scales),
            "scales": self.scales,
            "mask": self.mask,
        }
        return Part(config, arguments)


def _padded(view: View, pointer: Callable[[int], Any], access: str, width: int, flat: bool) -> Part:
    """The kernels' `PaddedArray`."""
    full = view.shape[2] == width and access != "Shifted"
    config, arguments = view.part(pointer, access, FULL=full, DENSE=full and flat)
    return Part(config, {**arguments, "cols": view.shape[2]})


def along_last_axis(plan: Plan, x: View, y: View, transform: Transform, scale: float) -> None:
    if x.is_transposed and y.is_transposed and x.shape[2] % transform.width == 0:
        aligned = all(view.transposed.is_aligned(16 // y.dtype.itemsize) for view in (x, y))
        if aligned and strips.takes(transform, y.dtype, plan.gpu):
            return strips.launch(plan, x.transposed, y.transposed, transform, scale)
        question = transform.order, transform.width, y.dtype, aligned, plan.gpu
        if steps := clusters.for_columns(*question) or plain.for_columns(*question):
            return _down_columns(plan, x.transposed, y.transposed, steps, transform, scale)
    return along_rows(plan, Source(elementwise.read_by_rows(plan, x)), y, transform, scale)


def _down_columns(plan: Plan, x: View, y: View, steps: Schedule, transform: Transform, scale: float) -> None:
    batches, rows, cols = x.shape
    down, across = ceil_div(rows * steps.breadth, steps.tile), ceil_div(cols, steps.breadth)
    arguments = {
        "shape": x.shape,
        "grid": grid((batches, down // steps.cluster, across)),
        "x": x.part(reads, x.access(steps.first.run, shift=False)),
        "transform": steps.part(plan, transform, schedules.signs_of(transform)),
        "scale": scale,
        "y": y.part(writes, y.access(steps.last.run, shift=False)),
    }
    steps.launch(
        plan, "hadamard/hadamard_columns", {"BREADTH": steps.breadth}, arguments, batches * down * across
    )


def along_rows(plan: Plan, source: Source, y: View, transform: Transform, scale: float) -> None:
    """Pad rows to whole blocks, multiply each by scale * transform, and crop them."""
    (order, block, transposed, _), signs = transform, schedules.signs_of(transform)
    (batches, rows, cols), span, finite = source.x.shape, block, source.scales is not None
    steps = clusters.for_rows(order, block, source.dtype, plan.gpu)
    if not steps and (outer := plain.outer(order, block, source.dtype, plan.gpu)):
        source = _outer_pass(plan, source, outer, transform, "None" if transposed else signs)
        order, span, signs = 1, outer.first.stride, signs if transposed else "None"

    if not steps and source.has_packs_of_codes:
        steps = plain.for_codes(order, span, y.dtype, plan.gpu)
    steps = steps or staged.for_rows(order, span, source.dtype, plan.gpu)
    steps = steps or plain.for_rows(order, span, source.dtype, y.dtype, plan.gpu)
    width = align(align(cols, block), steps.unit)
    if not source.is_dense(width) or source.x.misalignment or steps.tile * source.x.bits % 128:
        steps = steps._replace(prefetch=0)  # it takes one range of whole vectors
    with elementwise.written_by_rows(plan, y) as target:
        if steps.last.radix >= 8 and steps.last.done == 1 and not target.is_aligned(steps.last.run):
            steps = steps._replace(last=steps.last._replace(run=1))  # cheaper than so many shifted stores
        access = target.access(steps.last.run, shift=steps.tile % (32 * steps.last.values) == 0)
        arguments = {
            "source": source.part(steps.first.run, width),
            "transform": steps._replace(live=_live(steps, width, cols)).part(plan, transform, signs),
            "scale": scale,
            "y": _padded(target, writes, access, width, flat=target.is_flat),
        }
        ctas = ceil_div(batches * rows * width, steps.tile)
        steps.launch(plan, "hadamard/hadamard_rows", {"FINITE": finite}, arguments, ctas)


def _live(steps: Schedule, width: int, cols: int) -> int:
    """How much of a padded row matters once the top radix is done."""
    first, warps = steps.first, (32 * level.values for level in (steps.middle, steps.last))
    whole = isinstance(first, RegisterLevel) and first.radix * first.stride == steps.unit == width
    return align(cols, first.stride) if whole and all(width % warp == 0 for warp in warps) else steps.unit


def _outer_pass(plan: Plan, source: Source, steps: Schedule, transform: Transform, signs: str) -> Source:
    batches, rows, cols = source.x.shape
    width = align(cols, steps.unit)
    scratch = plan.scratch((batches, rows, width), FLOAT32)
    arguments = {
        "source": source.part(steps.first.run, width),
        "transform": steps.part(plan, transform, signs),
        "y": writes(scratch.slot),
    }
    ctas = ceil_div(scratch.spec.size // steps.unit * steps.threads, _OUTER_THREADS)
    plan.launch("hadamard/hadamard_outer", {}, arguments, ctas=ctas, threads=_OUTER_THREADS)
    return Source(View.dense(scratch))
