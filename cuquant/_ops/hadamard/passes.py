"""Plans for Hadamard transforms from one array to another: which kernels run, and with which schedule."""

from ..._formats.matrices import Transform
from ..._integers import align, ceil_div
from ..._launch import WARP, Gpu, Plan, reads, writes
from ..._launch.tiling import grid
from ..._launch.views import View
from ..common import elementwise
from . import clusters, codes, columns, outer, plain, sizes, staged, strips
from .arrays import Source, padded
from .levels import RegisterLevel
from .schedules import Schedule, signs_of
from .tables import Signs

__all__ = ["Source", "along_last_axis", "along_rows"]

_MANY_RUNS = 8  # from so many a thread, storing single elements is cheaper than shifting each run


def along_last_axis(plan: Plan, x: View, y: View, transform: Transform, scale: float) -> None:
    """Transform the last axis of x into y, whatever their layouts.

    Transposed arrays are taken as they lie, down their columns, if a kernel can. If not, they are copied.
    """
    is_padded = x.shape[2] % transform.width != 0
    if x.is_transposed and y.is_transposed and not is_padded:
        order, block, gpu = transform.order, transform.width, plan.gpu
        vector = sizes.per_vector(y.dtype)
        aligned = x.transposed.is_aligned(vector) and y.transposed.is_aligned(vector)
        if aligned and strips.takes(transform, y.dtype, gpu):
            strips.launch(plan, x.transposed, y.transposed, transform, scale)
            return
        in_cluster = clusters.for_columns(order, block, y.dtype, aligned, gpu)
        schedule = in_cluster or columns.for_columns(order, block, y.dtype, aligned, gpu)
        if schedule:
            _launch_columns(plan, x.transposed, y.transposed, schedule, transform, scale)
            return
    along_rows(plan, Source(elementwise.read_by_rows(plan, x)), y, transform, scale)


def along_rows(plan: Plan, source: Source, y: View, transform: Transform, scale: float) -> None:
    """Pad rows to whole blocks, multiply each block by scale * transform, and crop the rows."""
    order, block = transform.order, transform.width
    signs = signs_of(transform)
    saturates = source.scales is not None  # as dequantizing always does

    fits_one_pass = block <= sizes.capacity(plan.gpu) or clusters.for_rows(order, block, plan.gpu)
    if not fits_one_pass:
        # An outer pass takes the matrix, and any signs before it. It leaves smaller blocks of Sylvester's.
        outer_signs, signs = (signs, Signs.NONE) if signs is Signs.BEFORE else (Signs.NONE, signs)
        source, block = outer.launch(plan, source, transform, outer_signs)
        order = 1

    with elementwise.written_by_rows(plan, y) as target:
        schedule = _schedule_for_rows(order, block, source, target, plan.gpu)
        _launch_rows(plan, source, target, schedule, transform, signs, scale, saturates=saturates)


def _schedule_for_rows(order: int, block: int, source: Source, y: View, gpu: Gpu) -> Schedule:
    """Return the first schedule that takes a block. They are tried from the most special to the plainest."""
    has_codes = source.has_packs_of_codes(codes.PACK)
    schedule = (
        clusters.for_rows(order, block, gpu)
        or (codes.for_rows(order, block, y.dtype, gpu) if has_codes else None)
        or staged.for_rows(order, block, source.dtype, gpu)
        or plain.for_rows(order, block, source.dtype, y.dtype, gpu)
    )

    # Alignment has no say in the tile or its threads. It decides only how the last level stores.
    last = schedule.last
    needs_runs = last.to_stride > 1  # for the butterflies within them
    if last.radix >= _MANY_RUNS and not needs_runs and not y.is_aligned(last.run):
        return schedule._replace(last=last._replace(run=1))
    return schedule


def _launch_rows(
    plan: Plan,
    source: Source,
    y: View,
    schedule: Schedule,
    transform: Transform,
    signs: Signs,
    scale: float,
    *,
    saturates: bool,
) -> None:
    batches, rows, cols = source.x.shape
    width = align(align(cols, transform.width), schedule.unit)
    prefetch = schedule.prefetch if source.can_prefetch(width, schedule.tile) else 0
    live = _live(schedule, width, cols)
    whole_warps = schedule.tile % (WARP * schedule.last.values) == 0  # which shifted stores need
    access = y.access(schedule.last.run, shift=whole_warps)
    arguments = {
        "source": source.part(schedule.first.run, width),
        "transform": schedule.part(plan, transform, signs, prefetch=prefetch, live=live),
        "scale": scale,
        "y": padded(y, writes, access, width, is_flat=y.is_flat),
    }
    tiles = ceil_div(batches * rows * width, schedule.tile)
    schedule.launch(plan, "hadamard/hadamard_rows", {"FINITE": saturates}, arguments, tiles)


def _live(schedule: Schedule, width: int, cols: int) -> int:
    """Return how much of a unit is needed after the first level, if rows of `cols` are padded to `width`.

    Where that level takes the top radix of a whole row, the later ones stay within its stride. Their warps
    can then skip the strides that will be cropped.
    """
    first = schedule.first
    takes_top = isinstance(first, RegisterLevel) and first.radix * first.stride == schedule.unit == width
    whole_warps = all(width % (WARP * level.values) == 0 for level in (schedule.middle, schedule.last))
    return align(cols, first.stride) if takes_top and whole_warps else schedule.unit


def _launch_columns(
    plan: Plan, x: View, y: View, schedule: Schedule, transform: Transform, scale: float
) -> None:
    batches, rows, cols = x.shape
    down = ceil_div(rows * schedule.breadth, schedule.tile)
    across = ceil_div(cols, schedule.breadth)
    arguments = {
        "shape": x.shape,
        "grid": grid((batches, down // schedule.cluster, across)),
        "x": x.part(reads, x.access(schedule.first.run, shift=False)),
        "transform": schedule.part(plan, transform, signs_of(transform)),
        "scale": scale,
        "y": y.part(writes, y.access(schedule.last.run, shift=False)),
    }
    config = {"BREADTH": schedule.breadth}
    schedule.launch(plan, "hadamard/hadamard_columns", config, arguments, tiles=batches * down * across)
