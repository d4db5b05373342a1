"""Plans for Hadamard transforms from one array to another."""

from typing import NamedTuple

from .._formats import FLOAT32, DType, float_dtype
from .._integers import align, ceil_div
from .._matrices import Transform
from . import elementwise, parts, schedules
from .launch import Arguments, Buffer, Plan, divisor, float_bits, index_type
from .operands import View, folded
from .parts import Part
from .schedules import Schedule
from .stages import Stage

_OUTER_THREADS = 128


class Source(NamedTuple):
    """kernels/rows.cuh."""

    x: View
    mask: Part = parts.mask(None)
    gated: bool = False
    scales: Part | None = None  # if x holds codes
    tensor_scale: int | None = None

    @property
    def dtype(self) -> DType:
        """In which values are held."""
        return FLOAT32 if self.scales else float_dtype(self.x.dtype, "x")

    @property
    def slots(self) -> list[int | None]:
        return [self.x.slot, self.scales.slot if self.scales else None, self.tensor_scale, self.mask.slot]

    @property
    def has_packs_of_codes(self) -> bool:
        """Whether x is aligned packs of codes, in which neighbours share a scale."""
        shared = self.scales is not None and self.scales.defines["BLOCK_COLS"] != 1
        return shared and self.x.access(schedules.CODES) == "Access::Aligned"

    def is_dense(self, width: int) -> bool:
        return _is_dense(self.x, width) and not self.gated and not self.x.masked

    def defines(self, run: int, width: int) -> dict[str, object]:
        return {
            "WIDTH": width,
            "ROW_INDEX": index_type(self.x.shape[0] * self.x.shape[1]),
            "X_TYPE": self.x.dtype,
            "X_ACCESS": self.x.access(run, shift=False),  # shifted loads would wait for one another
            "X_DENSE": self.is_dense(width) and not self.scales,
            "X_FULL": self.x.shape[2] == width,
            "GATED": self.gated,
            "ENCODED": self.scales is not None,
            **self.mask.defines,
            **(self.scales.defines if self.scales else {}),
        }

    def arguments(self, width: int) -> Arguments:
        batches, rows, cols = self.x.shape
        scaling = self.scales.arguments if self.scales else 0
        return [batches * rows * width, divisor(rows), self.x.strides, cols, self.mask.arguments, scaling]


def of_buffers(plan: Plan, x: Buffer, y: Buffer, transform: Transform, scale: float) -> None:
    if y.spec.size:
        with folded(plan, [x], [y]) as (source, target):
            if steps := _column_steps(plan, source, target, transform):
                _down_columns(plan, source.transposed, target.transposed, steps, transform, scale)
            else:
                of_views(plan, Source(elementwise.read_by_rows(plan, source)), target, transform, scale)


def _column_steps(plan: Plan, x: View, y: View, transform: Transform) -> Schedule | None:
    if not (x.is_transposed and y.is_transposed) or x.shape[2] % transform.width:
        return None
    aligned = all(view.transposed.access(16 // y.dtype.itemsize) == "Access::Aligned" for view in (x, y))
    return schedules.for_columns(transform.order, transform.width, y.dtype, aligned, plan.gpu)


def _down_columns(plan: Plan, x: View, y: View, steps: Schedule, transform: Transform, scale: float) -> None:
    batches, rows, cols = x.shape
    down, across = ceil_div(rows * steps.breadth, steps.tile), ceil_div(cols, steps.breadth)
    defines, table = steps.constants(transform, schedules.signs_of(transform))
    for name, view, stage in ("X", x, steps.first), ("Y", y, steps.last):
        defines |= {f"{name}_TYPE": view.dtype, f"{name}_ACCESS": view.access(stage.run, shift=False)}
    plan.launch(
        "hadamard_columns",
        defines | {"BREADTH": steps.breadth},
        blocks=batches * down * across,
        threads=steps.crew,
        shared_bytes=steps.shared_bytes,
        reads=[x.slot, plan.table(table)],
        writes=[y.slot],
        arguments=[x.shape, divisor(down), divisor(across), x.strides, y.strides, float_bits(scale)],
    )


def of_views(plan: Plan, source: Source, y: View, transform: Transform, scale: float) -> None:
    """Pad rows to whole blocks, multiply each by scale * transform, and crop them."""
    (order, block, transposed, _), signs = transform, schedules.signs_of(transform)
    (batches, rows, cols), span, finite = source.x.shape, block, source.scales is not None
    if outer := schedules.outer(order, block, source.dtype, plan.gpu):
        source = _outer_pass(plan, source, outer, transform, "None" if transposed else signs)
        order, span, signs = 1, outer.first.stride, signs if transposed else "None"

    steps = schedules.for_codes(order, span, y.dtype, plan.gpu) if source.has_packs_of_codes else None
    steps = steps or schedules.for_rows(order, span, source.dtype, y.dtype, plan.gpu)
    width = align(align(cols, block), steps.unit)
    if not source.is_dense(width) or source.x.misalignment or steps.tile * source.x.bits % 128:
        steps = steps._replace(ahead=0)  # a prefetch takes one range of whole vectors
    with elementwise.written_by_rows(plan, y) as target:
        if steps.last.digit >= 8 and target.access(steps.last.run) != "Access::Aligned":
            steps = steps._replace(last=steps.last._replace(run=1))  # cheaper than so many shifted stores
        access = target.access(steps.last.run, shift=steps.tile % (32 * steps.last.values) == 0)
        dense = _is_dense(target, width) and access != "Access::Shifted"
        defines, table = steps.constants(transform, signs)
        defines |= source.defines(steps.first.run, width) | {"LIVE": _live(steps, width, cols)}
        plan.launch(
            "hadamard",
            defines
            | {
                "Y_TYPE": target.dtype,
                "Y_ACCESS": access,
                "Y_DENSE": dense,
                "Y_FULL": cols == width and access != "Access::Shifted",
                "FINITE": finite,
            },
            blocks=ceil_div(batches * rows * width, steps.tile),
            threads=steps.crew,
            shared_bytes=steps.shared_bytes,
            reads=[*source.slots, plan.table(table)],
            writes=[target.slot],
            arguments=[source.arguments(width), target.strides, cols, float_bits(scale)],
        )


def _live(steps: Schedule, width: int, cols: int) -> int:
    """How much of a padded row matters once the top digit is done."""
    first, warps = steps.first, (32 * stage.values for stage in (steps.middle, steps.last))
    whole = isinstance(first, Stage) and first.digit * first.stride == steps.unit == width
    return align(cols, first.stride) if whole and all(width % warp == 0 for warp in warps) else steps.unit


def _outer_pass(plan: Plan, source: Source, steps: Schedule, transform: Transform, signs: str) -> Source:
    batches, rows, cols = source.x.shape
    width = align(cols, steps.unit)
    scratch = plan.scratch((batches, rows, width), FLOAT32)
    defines, table = steps.constants(transform, signs)
    plan.launch(
        "hadamard_outer",
        defines | source.defines(steps.first.run, width),
        blocks=ceil_div(scratch.spec.size // steps.unit * steps.crew, _OUTER_THREADS),
        threads=_OUTER_THREADS,
        reads=[*source.slots, plan.table(table)],
        writes=[scratch.slot],
        arguments=source.arguments(width),
    )
    return Source(View.dense(scratch))


def _is_dense(view: View, width: int) -> bool:
    return view.is_flat and view.shape[2] == width
