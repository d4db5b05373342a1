"""The first of two passes over a block that no CTA can hold. See kernels/hadamard/hadamard_outer.cu."""

from ..._formats.dtypes import FLOAT32
from ..._formats.matrices import Transform
from ..._integers import align, ceil_div, floor_pow2
from ..._launch import WARP, Gpu, Plan, writes
from ..._launch.views import View
from ..._spec import DType
from . import levels, sizes
from .arrays import Source
from .levels import IDLE, SMALL_ORDERS, MmaLevel, RegisterLevel
from .schedules import Schedule
from .tables import Signs

_CTA_THREADS = 128
_SYLVESTER_RADIX = 32  # that a thread takes in its registers
_RUN = 2


def launch(plan: Plan, source: Source, transform: Transform, signs: Signs) -> tuple[Source, int]:
    """Take the top radix of each block, into float32 scratch.

    Return that scratch, and the width of the blocks of Sylvester's that are still to be transformed in it.
    """
    schedule = _schedule(transform.order, transform.width, source.dtype, plan.gpu)
    batches, rows, cols = source.x.shape
    width = align(cols, transform.width)
    scratch = plan.scratch((batches, rows, width), FLOAT32)
    arguments = {
        "source": source.part(schedule.first.run, width),
        "transform": schedule.part(plan, transform, signs),
        "y": writes(scratch.slot),
    }
    blocks = scratch.spec.size // transform.width
    ctas = ceil_div(blocks * schedule.threads, _CTA_THREADS)
    plan.launch("hadamard/hadamard_outer", {}, arguments, ctas=ctas, threads=_CTA_THREADS)
    return Source(View.dense(scratch)), schedule.first.stride


def _schedule(order: int, block: int, x: DType, gpu: Gpu) -> Schedule:
    """Return one level, whose radix leaves blocks that fit in a CTA. Its threads may span several CTAs."""
    usual_radix = order if order > 1 else _SYLVESTER_RADIX
    widest_left = floor_pow2(sizes.capacity(gpu))
    radix = max(usual_radix, block // widest_left)
    stride = block // radix

    first: RegisterLevel | MmaLevel
    if radix == usual_radix and (order == 1 or order in SMALL_ORDERS):
        first = RegisterLevel(run=_RUN, radix=radix, stride=stride, matrix=order > 1)
        threads = block // first.values
    else:
        first = levels.on_tensor_cores(radix, stride, x, gpu, columns=stride, butterflies=False)
        threads = WARP * first.jobs(block)
    return Schedule(first=first, middle=IDLE, last=IDLE, unit=block, tile=block, threads=threads)
