"""Launches kernels/matmul/portable.cu."""

from math import prod
from typing import NamedTuple

from ..._formats.dtypes import BFLOAT16
from ..._launch import Gpu, Plan
from ..._spec import DType
from .arguments import STEP_BYTES, Product

_WARPS, _MOST_STAGES = 8, 3
_EPILOGUE_BYTES = 2048


class Tiling(NamedTuple):
    rows: int
    cols: int
    tall_warps: int  # along the columns
    wide_warps: int  # along the rows. Any that these two leave over go along the sum

    def stage_bytes(self, product: Product) -> int:
        return (
            (self.rows * product.panels + self.cols)
            * STEP_BYTES
            * _WARPS
            // (self.tall_warps * self.wide_warps)
        )

    def stages(self, gpu: Gpu, product: Product) -> int:
        return min((gpu.shared_bytes - _EPILOGUE_BYTES) // self.stage_bytes(product), _MOST_STAGES)


_FEW, _SOME, _MANY = Tiling(16, 32, 2, 1), Tiling(64, 32, 1, 4), Tiling(128, 128, 2, 4)
# No two warps decode the same weights.
_DECODING_FEW, _DECODING_MANY, _DECODING_SMALL = (
    Tiling(16, 64, 4, 1),
    Tiling(64, 128, 8, 1),
    Tiling(16, 128, 8, 1),
)


def launch(plan: Plan, product: Product) -> None:
    tiling = choose(plan.gpu, product)
    stages, native = tiling.stages(plan.gpu, product), _has_instruction(plan.gpu, product.a.view.dtype)
    schedule = product.schedule(tiling.rows, tiling.cols)
    product.launch(
        plan,
        "portable",
        {
            "TALL_WARPS": tiling.tall_warps,
            "WIDE_WARPS": tiling.wide_warps,
            "STAGES": stages,
            "NATIVE": native,
        },
        {"a": product.a.part(tiling.rows), "b": product.b_part(tiling.cols), "schedule": schedule},
        ctas=schedule["jobs"],
        threads=32 * _WARPS,
        shared_bytes=stages * tiling.stage_bytes(product) + _EPILOGUE_BYTES,
    )


def choose(gpu: Gpu, product: Product) -> Tiling:
    """The largest tile that the rows fill, and of which there are enough for half the multiprocessors."""
    m = product.a.rows
    if product.decoding:
        tiling = _DECODING_FEW if m <= 2 * _DECODING_FEW.rows else _DECODING_MANY
        return tiling if tiling.stages(gpu, product) >= 2 else _DECODING_SMALL
    if m <= _FEW.rows:
        return _FEW
    enough = 2 * prod(product.tiles(_MANY.rows, _MANY.cols)) >= gpu.multiprocessors
    return _MANY if m > _SOME.rows and _MANY.stages(gpu, product) >= 2 and enough else _SOME


def _has_instruction(gpu: Gpu, dtype: DType) -> bool:
    if dtype.itemsize == 1:
        return dtype.kind == "i" or (gpu.arch >= 89 and gpu.cuda >= 12040)
    return dtype.itemsize == 2 and (dtype != BFLOAT16 or gpu.arch >= 80)
