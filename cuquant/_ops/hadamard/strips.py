"""The plan for tall blocks of 16-bit values, down columns. See kernels/hadamard/hadamard_strips.cu."""

from math import prod

import numpy as np

from ..._formats.matrices import Transform
from ..._integers import ceil_div
from ..._launch import Gpu, Plan, reads, writes
from ..._launch.tiling import grid
from ..._launch.views import View
from ..._spec import DType
from .levels import CHUNK
from .schedules import signs_of

_BREADTH = 16  # the columns of a strip
_ROW_BYTES = 2 * _BREADTH  # of a strip, in shared memory
_HIGH = 32  # the rows of which a thread loads a chunk each
_SHORTEST = 2048  # with less, hadamard_columns.cu holds two sectors of each row, and is the faster


def takes(transform: Transform, dtype: DType, gpu: Gpu) -> bool:
    """Return whether the kernel suits a transform, given aligned rows."""
    if transform.order > 1 or dtype.itemsize != 2 or gpu.arch < 80:
        return False
    return _SHORTEST <= transform.width <= gpu.shared_bytes // _ROW_BYTES


def launch(plan: Plan, x: View, y: View, transform: Transform, scale: float) -> None:
    """Launch a CTA for each strip."""
    batches, rows, cols = x.shape
    block = transform.width
    strips = batches, rows // block, ceil_div(cols, _BREADTH)
    arguments = {
        "shape": x.shape,
        "grid": grid(strips),
        "x": x.part(reads, "Aligned"),
        "scale": scale,
        "y": y.part(writes, "Aligned"),
    }
    if transform.seed is not None:
        arguments["signs"] = reads(plan.table(_sign_table(transform)))
    chunks = block * _BREADTH // CHUNK  # of a strip
    plan.launch(
        "hadamard/hadamard_strips",
        {"SIGNS": signs_of(transform).constant},
        arguments,
        ctas=prod(strips),
        threads=chunks // _HIGH,
        shared_bytes=block * _ROW_BYTES,
    )


def _sign_table(transform: Transform) -> bytes:
    """Return a word for each `low`, whose bit `high` is set if row `high * LOW + low` is negated."""
    by_low = transform.flips().reshape(_HIGH, -1).T
    return np.packbits(by_low, axis=1, bitorder="little").tobytes()
