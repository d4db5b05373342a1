"""Launches kernels/matmul/portable.cu."""

from typing import NamedTuple

from ..._formats.dtypes import BFLOAT16
from ..._integers import ceil_div
from ..._launch import Gpu, Plan
from ..._spec import DType
from .arguments import STEP_BYTES, Product

_WARPS, _MOST_STAGES, _EPILOGUE_BYTES = 8, 3, 2048


class Tiling(NamedTuple):
    rows: int
    cols: int
    tall_warps: int  # along the columns
    wide_warps: int  # along the rows. Any that these two leave over go along the sum

    def stage_bytes(self, product: Product) -> int:
        deep = _WARPS // (self.tall_warps * self.wide_warps)
        return (self.rows * product.panels + self.cols) * STEP_BYTES * deep

    def stages(self, gpu: Gpu, product: Product) -> int:
        return min((gpu.shared_bytes - _EPILOGUE_BYTES) // self.stage_bytes(product), _MOST_STAGES)


# From the largest down. No two warps decode the same weights.
_DIRECT = Tiling(128, 128, 2, 4), Tiling(64, 64, 2, 2), Tiling(64, 32, 1, 4), Tiling(16, 32, 2, 1)
_DECODING = Tiling(64, 128, 8, 1), Tiling(32, 64, 4, 1), Tiling(16, 32, 2, 1)
_DECODING_IN_64_KB = Tiling(16, 128, 8, 1)


def takes(gpu: Gpu, product: Product) -> bool:
    return True


def launch(plan: Plan, product: Product) -> None:
    tiling = choose(plan.gpu, product)
    stages, native = tiling.stages(plan.gpu, product), _has_instruction(plan.gpu, product.a.view.dtype)
    schedule, ctas = product.schedule(tiling.rows, tiling.cols), product.most_tiles(tiling.rows, tiling.cols)
    if product.counts:
        ctas = plan.persistent_ctas(
            ctas, 32 * _WARPS, plan.gpu.shared_bytes // (stages * tiling.stage_bytes(product))
        )
    product.launch(
        plan,
        "portable",
        {
            "N_WARPS": tiling.tall_warps,
            "M_WARPS": tiling.wide_warps,
            "STAGES": stages,
            "NATIVE_MMA": native,
        },
        {"a": product.a_part(tiling.rows), "b": product.b_part(tiling.cols), "schedule": schedule},
        ctas=ctas,
        threads=32 * _WARPS,
        shared_bytes=stages * tiling.stage_bytes(product) + _EPILOGUE_BYTES,
    )


def choose(gpu: Gpu, product: Product) -> Tiling:
    """The largest tile that the rows half fill, and of which there are enough for most multiprocessors."""
    load = product.loads[-1]
    fitting = [t for t in (_DECODING if product.decoding else _DIRECT) if t.stages(gpu, product) >= 2]
    for tiling in fitting:
        count = load.tiles(tiling.rows) * ceil_div(product.b.rows, tiling.cols)
        if 2 * load.rows > tiling.rows and count >= 0.75 * gpu.multiprocessors:
            return tiling
    return fitting[-1] if fitting else _DECODING_IN_64_KB


def _has_instruction(gpu: Gpu, dtype: DType) -> bool:
    if dtype.itemsize == 1:
        return dtype.kind == "i" or (gpu.arch >= 89 and gpu.cuda >= 12040)
    return dtype.itemsize == 2 and (dtype != BFLOAT16 or gpu.arch >= 80)
