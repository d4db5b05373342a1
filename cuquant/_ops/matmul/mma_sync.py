"""Plans kernels/matmul/mma_sync.cu, the product for GPUs without wgmma, and add_pieces.cu."""

from typing import NamedTuple

from ..._formats.dtypes import FLOAT32
from ..._integers import ceil_div
from ..._launch import WARP, Gpu, Plan, reads, writes
from .arguments import STEP_BYTES, Product, has_mma
from .fusion import Fusion

_WARP_COLS = 32
_TILE_ROWS = 128, 64, 32
_EPILOGUE_BYTES = 3072  # of shared memory, for a tile's outer scales and biases
_ADDING_THREADS, _ADDING_COLS = 256, 4


class Tiles(NamedTuple):
    rows: int
    warps: int
    stages: int
    resident_ctas: int
    least_share: int = 2
    divides: bool = True
    run: int = 4
    lane_chunks: int = 2
    late: bool = False

    @property
    def cols(self) -> int:
        return self.warps * _WARP_COLS


class StreamK(NamedTuple):
    """As in kernels/matmul/stream_k.cuh."""

    whole_tiles: int
    divided_steps: int = 0
    share_steps: int = 1

    @property
    def shares(self) -> int:
        return ceil_div(self.divided_steps, self.share_steps)


def takes(gpu: Gpu, product: Product) -> bool:
    """Whether the tensor cores take the product's type, as it is or widened."""
    dtype = product.a.view.dtype
    return not product.is_empty and (dtype.itemsize == 1 or has_mma(gpu, dtype))


def _stage_bytes(product: Product, rows: int, lane_chunks: int) -> int:
    scale_bytes = FLOAT32.itemsize if product.a.block[1] else 0
    return rows * (product.a_panels * lane_chunks * STEP_BYTES // 2 + scale_bytes)


def choose_tiles(gpu: Gpu, product: Product) -> Tiles:
    least_chunks = 1 if product.decoding else 2
    lightest = product.workloads[-1]
    fitting = [
        r
        for r in _TILE_ROWS
        if 2 * _stage_bytes(product, r, least_chunks) + _EPILOGUE_BYTES <= gpu.shared_bytes
    ]
    rows = min(fitting, key=lambda r: lightest.tiles_down(r) * (r + 24))
    stages = min((gpu.shared_bytes - _EPILOGUE_BYTES) // _stage_bytes(product, rows, least_chunks), 3)
    return Tiles(rows, 8, stages, 1, lane_chunks=least_chunks)


def fuses(fusion: Fusion) -> bool:
    """Whether the kernel can do this beside the product."""
    return fusion == Fusion()


def launch(plan: Plan, product: Product) -> None:
    """Add the launches to the plan."""
    tiles = choose_tiles(plan.gpu, product)
    jobs, room = product.most_jobs(tiles.rows, tiles.cols), plan.gpu.multiprocessors * tiles.resident_ctas
    stream_k = StreamK(jobs)
    if not (product.counts or product.ranges) and tiles.divides and (left := jobs % room):
        share = max(ceil_div(left * product.steps, room), tiles.least_share)
        if share + 4 < product.steps:
            stream_k = StreamK(jobs - left, left * product.steps, share)
    divided_tiles = jobs - stream_k.whole_tiles
    common = {
        "a": product.a_part(tiles.rows),
        "b": product.b_part(tiles.cols),
        "schedule": product.schedule_part(tiles.rows, tiles.cols),
        "stream_k": tuple(stream_k),
    }
    slots = stream_k.shares + divided_tiles - 1
    partial_sums = plan.scratch((slots, tiles.rows, tiles.cols) if divided_tiles else (1,), FLOAT32)
    config = {
        "STAGES": tiles.stages,
        "RUN": tiles.run,
        "LANE_CHUNKS": tiles.lane_chunks,
        "LATE": tiles.late,
        "NATIVE_MMA": has_mma(plan.gpu, product.a.view.dtype),
        "ROW_END": product.row_end,
    }
    product.launch(
        plan,
        "mma_sync",
        config,
        {**common, "partial_sums": writes(partial_sums.slot)},
        ctas=min(jobs, room) if product.counts else stream_k.whole_tiles + stream_k.shares,
        threads=tiles.warps * WARP,
        shared_bytes=tiles.stages * _stage_bytes(product, tiles.rows, tiles.lane_chunks) + _EPILOGUE_BYTES,
        min_ctas=tiles.resident_ctas,
    )
    if divided_tiles:
        product.launch(
            plan,
            "add_pieces",
            {},
            {**common, "partial_sums": reads(partial_sums.slot)},
            ctas=divided_tiles * tiles.rows * tiles.cols // (_ADDING_THREADS * _ADDING_COLS),
            threads=_ADDING_THREADS,
            shared_bytes=_EPILOGUE_BYTES,
            keeps_out=True,
        )
