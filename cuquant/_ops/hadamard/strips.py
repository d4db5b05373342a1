"""The plan for tall blocks of 16-bit values, down columns. See kernels/hadamard/hadamard_strips.cu."""

from math import prod

import numpy as np

from ..._formats.matrices import Transform
from ..._integers import ceil_div
from ..._launch import Gpu, Plan, reads, writes
from ..._launch.tiling import grid
from ..._launch.views import View
from ..._spec import DType
from .schedules import signs_of

_HIGH, _BREADTH = 32, 16
_SHORTEST = 2048  # with less, hadamard_columns.cu holds two sectors of each row, and is the faster


def takes(transform: Transform, dtype: DType, gpu: Gpu) -> bool:
    """Whether the kernel suits a block, given aligned rows."""
    fits = _SHORTEST <= transform.width <= gpu.shared_bytes // (2 * _BREADTH)
    return fits and transform.order == 1 and dtype.itemsize == 2 and gpu.arch >= 80


def launch(plan: Plan, x: View, y: View, transform: Transform, scale: float) -> None:
    (batches, rows, cols), block = x.shape, transform.width
    counts = batches, rows // block, ceil_div(cols, _BREADTH)
    arguments = {
        "shape": x.shape,
        "grid": grid(counts),
        "x": x.part(reads, "Aligned"),
        "scale": scale,
        "y": y.part(writes, "Aligned"),
    }
    if transform.seed is not None:
        words = np.packbits(transform.flips().reshape(_HIGH, -1).T, axis=1, bitorder="little")
        arguments["signs"] = reads(plan.table(words.tobytes()))
    plan.launch(
        "hadamard/hadamard_strips",
        {"SIGNS": f"Signs::{signs_of(transform)}"},
        arguments,
        ctas=prod(counts),
        threads=2 * block // _HIGH,
        shared_bytes=2 * _BREADTH * block,
    )
