"""Plans kernels/matmul/mma_sync.cu, the product for GPUs without wgmma, and add_pieces.cu."""

from math import gcd
from typing import NamedTuple

from ..._formats.dtypes import FLOAT32
from ..._integers import align, ceil_div, floor_log2
from ..._launch import REGISTER_FILE, WARP, Gpu, Plan, reads, writes
from .arguments import STEP_BYTES, Product, has_mma, suits_mma
from .fusion import Fusion

_WARP_COLS = 32
_TILE_ROWS = 128, 64, 32
_LOADING_ROWS = 32  # loading and decoding a tile of b takes about as long as multiplying it by so many rows
_MOST_PROMOTED_ROWS = 64  # partial sums leave no registers for more
_OTHER_REGISTERS = 128  # that a thread needs beside its sums, which are as many as the tile has rows
_PROMOTING_REGISTERS = 32
# A CTA's warps, and how many CTAs a multiprocessor holds, from the fastest down.
_CTAS = (4, 3), (4, 2), (8, 1)
_STAGES = 3, 2
_NARROW_COST = 1.05  # of the tallest tile, if it has four warps
_PANEL_ALIGNMENT = 1024  # in bytes
# These hold a tile and a job, and stand in for the scales and biases that a product does not have.
_OTHER_WORDS = 24
_LEAST_STEPS_SAVED = 4  # for dividing tiles to pay for the kernel that adds them up
_LARGEST_GANG = 16  # it divides the height of a band of tiles
_ADDING_THREADS, _ADDING_COLS = 256, 4


class Tiles(NamedTuple):
    rows: int
    warps: int
    stages: int
    resident_ctas: int  # on a multiprocessor

    @property
    def cols(self) -> int:
        return self.warps * _WARP_COLS

    @property
    def epilogue_bytes(self) -> int:
        """Of shared memory, for the outer scales and biases, with the padding that aligns the panels."""
        return align((self.rows + 2 * self.cols + _OTHER_WORDS) * FLOAT32.itemsize, _PANEL_ALIGNMENT)

    def stage_bytes(self, product: Product) -> int:
        scale_bytes = FLOAT32.itemsize if product.a.block[1] else 0
        return self.rows * (ceil_div(product.a_panels, 2) * STEP_BYTES + scale_bytes)

    def shared_bytes(self, product: Product) -> int:
        return align(self.stages * self.stage_bytes(product), _PANEL_ALIGNMENT) + self.epilogue_bytes

    def fits(self, gpu: Gpu, product: Product) -> bool:
        registers = self.rows + _OTHER_REGISTERS + _PROMOTING_REGISTERS * product.promotes
        has_registers = self.resident_ctas * self.warps * WARP * registers <= REGISTER_FILE
        return has_registers and gpu.has_shared_memory_for(self.resident_ctas, self.shared_bytes(product))


class StreamK(NamedTuple):
    """As in kernels/matmul/stream_k.cuh."""

    whole_tiles: int
    log2_gang: int = 0
    divided_steps: int = 0
    share_steps: int = 1
    member_slots: int = 0

    @property
    def gang(self) -> int:
        return 1 << self.log2_gang

    @property
    def ctas(self) -> int:
        return self.whole_tiles + self.gang * ceil_div(self.divided_steps, self.share_steps)


def takes(gpu: Gpu, product: Product) -> bool:
    """Whether there is something to sum, of a type that the tensor cores take."""
    return not product.is_empty and suits_mma(gpu, product.a.view.dtype)


def choose_tiles(gpu: Gpu, product: Product) -> Tiles:
    """Take the first of the tiles that waste the least, among those that fit the GPU."""
    lightest = product.workloads[-1]

    def cost(tiles: Tiles) -> float:
        work = (
            lightest.tiles_down(tiles.rows) * (tiles.rows + _LOADING_ROWS) * align(product.b.rows, tiles.cols)
        )
        # Twice as many CTAs load the same rows of a. If those are few, it matters more that they drift apart.
        return work * (_NARROW_COST if tiles.rows == _TILE_ROWS[0] and tiles.warps == 4 else 1)

    most_rows = _MOST_PROMOTED_ROWS if product.promotes else _TILE_ROWS[0]
    candidates = (
        Tiles(rows, warps, stages, resident_ctas)
        for rows in _TILE_ROWS
        for warps, resident_ctas in _CTAS
        for stages in _STAGES
        if rows <= most_rows
    )
    return min((tiles for tiles in candidates if tiles.fits(gpu, product)), key=cost)


def divide_last_wave(product: Product, tiles: Tiles, jobs: int, room: int) -> StreamK:
    """Share the steps of a last wave that is not full among all the CTAs that there is `room` for."""
    if product.counts or product.ranges:  # only the kernel knows their tiles and steps
        return StreamK(jobs)
    left = jobs % room
    share_steps = ceil_div(left * product.steps, room)
    if not left or product.steps - share_steps < _LEAST_STEPS_SAVED:
        return StreamK(jobs)
    gang = gcd(ceil_div(product.a.rows, tiles.rows), room, _LARGEST_GANG)
    gangs = left // gang
    shares = ceil_div(gangs * product.steps, share_steps)
    return StreamK(
        jobs - left, floor_log2(gang), gangs * product.steps, share_steps, member_slots=shares + gangs - 1
    )


def fuses(fusion: Fusion) -> bool:
    """Whether the kernel can do this beside the product."""
    return fusion == Fusion()


def launch(plan: Plan, product: Product) -> None:
    """Add the launches to the plan."""
    tiles = choose_tiles(plan.gpu, product)
    jobs, room = product.most_jobs(tiles.rows, tiles.cols), plan.gpu.multiprocessors * tiles.resident_ctas
    stream_k = divide_last_wave(product, tiles, jobs, room)
    divided_tiles = jobs - stream_k.whole_tiles
    common = {
        "a": product.a_part(tiles.rows),
        "b": product.b_part(tiles.cols),
        "schedule": product.schedule_part(tiles.rows, tiles.cols),
        "stream_k": stream_k._asdict(),
    }
    slots = stream_k.gang * stream_k.member_slots
    partial_sums = plan.scratch((slots, tiles.rows, tiles.cols) if divided_tiles else (1,), FLOAT32)
    config = {
        "STAGES": tiles.stages,
        "NATIVE_MMA": has_mma(plan.gpu, product.a.view.dtype),
        "ROW_END": product.row_end,
    }
    product.launch(
        plan,
        "mma_sync",
        config,
        {**common, "partial_sums": writes(partial_sums.slot)},
        ctas=min(jobs, room) if product.counts else stream_k.ctas,
        threads=tiles.warps * WARP,
        shared_bytes=tiles.shared_bytes(product),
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
            shared_bytes=tiles.epilogue_bytes,
            keeps_out=True,
        )
