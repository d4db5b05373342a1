"""Plans kernels/matmul/portable.cu, the product by cp.async and mma.sync."""

from typing import NamedTuple

from ..._integers import ceil_div
from ..._launch import WARP, Gpu, Plan
from .arguments import STEP_BYTES, Product, has_mma
from .fusion import Fusion

_WARPS = 8
_THREADS = WARP * _WARPS
_LEAST_STAGES = 2
_MOST_STAGES = 3
_EPILOGUE_BYTES = 2048  # of shared memory, for a tile's outer scales and biases
_LEAST_BUSY = 0.75  # a tile is too large if it leaves less than this share of the multiprocessors with work


class TileLayout(NamedTuple):
    """The size of a tile of the result, and how many warps divide it along N and along M."""

    rows: int
    cols: int
    n_warps: int
    m_warps: int

    @property
    def k_warps(self) -> int:
        """The warps that N and M leave over take turns along K."""
        return _WARPS // (self.n_warps * self.m_warps)

    def stage_bytes(self, product: Product) -> int:
        """A stage holds a step of both operands for each warp along K."""
        return (self.rows * product.a_panels + self.cols) * STEP_BYTES * self.k_warps

    def stages(self, gpu: Gpu, product: Product) -> int:
        stages_that_fit = (gpu.shared_bytes - _EPILOGUE_BYTES) // self.stage_bytes(product)
        return min(stages_that_fit, _MOST_STAGES)


# Each list goes from the largest tile down.
_DIRECT_LAYOUTS = (
    TileLayout(128, 128, n_warps=2, m_warps=4),
    TileLayout(64, 64, n_warps=2, m_warps=2),
    TileLayout(64, 32, n_warps=1, m_warps=4),
    TileLayout(16, 32, n_warps=2, m_warps=1),
)
# These have one warp along M, so that no two warps decode the same weights.
_DECODING_LAYOUTS = (
    TileLayout(64, 128, n_warps=8, m_warps=1),
    TileLayout(32, 64, n_warps=4, m_warps=1),
    TileLayout(16, 32, n_warps=2, m_warps=1),
)
# In Turing's 64 KB, none of those has room for two stages beside 4-bit weights.
_SMALLEST_DECODING_LAYOUT = TileLayout(16, 128, n_warps=8, m_warps=1)


def takes(gpu: Gpu, product: Product) -> bool:
    """This kernel computes any product on any GPU."""
    return True


def fuses(fusion: Fusion) -> bool:
    """This kernel does nothing beside the product."""
    return fusion == Fusion()


def launch(plan: Plan, product: Product) -> None:
    """Add the kernel's launch to the plan."""
    gpu = plan.gpu
    layout = _choose_layout(gpu, product)
    stages = layout.stages(gpu, product)
    pipeline_bytes = stages * layout.stage_bytes(product)
    ctas = product.most_jobs(layout.rows, layout.cols)
    if product.counts:
        ctas = plan.persistent_ctas(ctas, _THREADS, gpu.shared_bytes // pipeline_bytes)

    config = {
        "N_WARPS": layout.n_warps,
        "M_WARPS": layout.m_warps,
        "STAGES": stages,
        "NATIVE_MMA": has_mma(gpu, product.a.view.dtype),
    }
    arguments = {
        "a": product.a_part(layout.rows),
        "b": product.b_part(layout.cols),
        "schedule": product.schedule_part(layout.rows, layout.cols),
    }
    shared_bytes = pipeline_bytes + _EPILOGUE_BYTES
    product.launch(
        plan, "portable", config, arguments, ctas=ctas, threads=_THREADS, shared_bytes=shared_bytes
    )


def _choose_layout(gpu: Gpu, product: Product) -> TileLayout:
    """Take the largest tile that the rows more than half fill, and that keeps most multiprocessors busy."""
    layouts = _DECODING_LAYOUTS if product.decoding else _DIRECT_LAYOUTS
    fitting = [layout for layout in layouts if layout.stages(gpu, product) >= _LEAST_STAGES]
    if not fitting:
        return _SMALLEST_DECODING_LAYOUT
    lightest = product.workloads[-1]
    for layout in fitting:
        tiles = lightest.tiles_down(layout.rows) * ceil_div(product.b.rows, layout.cols)
        if lightest.rows > layout.rows / 2 and tiles >= _LEAST_BUSY * gpu.multiprocessors:
            return layout
    return fitting[-1]
