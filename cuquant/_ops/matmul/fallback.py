"""Plans kernels/matmul/fallback.cu, the product by plain multiply-adds."""

from ..._integers import ceil_div
from ..._launch import Gpu, Plan
from .arguments import STEP_BYTES, Product
from .fusion import Fusion

_THREADS, _STAGES = 256, 2
_TILES = (128, 64), (64, 64), (16, 16)  # rows and columns, from the largest down
_EPILOGUE_BYTES = 1024  # of shared memory, for a tile's biases


def takes(gpu: Gpu, product: Product) -> bool:
    """This kernel computes any product of plain values on any GPU."""
    return True


def fuses(fusion: Fusion) -> bool:
    """Whether the kernel can do this beside the product."""
    return fusion == Fusion()


def launch(plan: Plan, product: Product) -> None:
    """Add the kernel's launch to the plan."""
    rows, cols = next((tile for tile in _TILES if _suits(plan.gpu, product, *tile)), _TILES[-1])
    ctas = product.most_jobs(rows, cols)
    arguments = {
        "a": product.a_part(rows),
        "b": product.b_part(cols),
        "schedule": product.schedule_part(rows, cols),
    }
    product.launch(
        plan,
        "fallback",
        {},
        arguments,
        ctas=plan.persistent_ctas(ctas, _THREADS) if product.counts else ctas,
        threads=_THREADS,
        min_ctas=2,
        shared_bytes=_STAGES * (rows + cols) * STEP_BYTES + _EPILOGUE_BYTES,
    )


def _suits(gpu: Gpu, product: Product, rows: int, cols: int) -> bool:
    """Whether the rows more than half fill such a tile, and half the multiprocessors get one."""
    lightest = product.workloads[-1]
    tiles = lightest.tiles_down(rows) * ceil_div(product.b.rows, cols)
    return lightest.rows > rows / 2 and 2 * tiles >= gpu.multiprocessors
