"""Launches kernels/matmul/portable.cu."""

from math import prod
from typing import NamedTuple

from ..._formats.dtypes import BFLOAT16
from ..._launch import Gpu, Plan
from ..._spec import DType
from .operands import STEP_BYTES, Product

_WARPS, _MOST_STAGES = 8, 3
_EPILOGUE_BYTES = 2048


class Tiling(NamedTuple):
    rows: int
    cols: int
    down: int  # warps, along the columns. Those that `down` and `across` leave over go along the sum
    across: int

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.cols) * STEP_BYTES * _WARPS // (self.down * self.across)


_FEW, _SOME, _MANY = Tiling(16, 32, 2, 1), Tiling(64, 32, 1, 4), Tiling(128, 128, 2, 4)


def launch(plan: Plan, product: Product) -> None:
    tiling = choose(plan.gpu, product)
    stages = min((plan.gpu.shared_bytes - _EPILOGUE_BYTES) // tiling.stage_bytes, _MOST_STAGES)
    native = _has_instruction(plan.gpu, product.a.view.dtype)
    config = {"DOWN": tiling.down, "ACROSS": tiling.across, "STAGES": stages, "NATIVE": native}
    schedule = product.schedule(tiling.rows, tiling.cols)
    sides = {"a": product.a.part(tiling.rows), "b": product.b.part(tiling.cols)}
    product.launch(
        plan,
        "portable",
        config,
        {**sides, "schedule": schedule, "depth": product.depth},
        ctas=schedule["jobs"],
        threads=32 * _WARPS,
        shared_bytes=stages * tiling.stage_bytes + _EPILOGUE_BYTES,
    )


def choose(gpu: Gpu, product: Product) -> Tiling:
    """The largest tile that the rows fill, and of which there are enough for half the multiprocessors."""
    if product.a.rows <= _FEW.rows:
        return _FEW
    fits = _MOST_STAGES * _MANY.stage_bytes + _EPILOGUE_BYTES <= gpu.shared_bytes
    enough = 2 * prod(product.tiles(_MANY.rows, _MANY.cols)) >= gpu.multiprocessors
    return _MANY if product.a.rows > _SOME.rows and fits and enough else _SOME


def _has_instruction(gpu: Gpu, dtype: DType) -> bool:
    if dtype.itemsize == 1:
        return dtype.kind == "i" or (gpu.arch >= 89 and gpu.cuda >= 12040)
    return dtype.itemsize == 2 and (dtype != BFLOAT16 or gpu.arch >= 80)
