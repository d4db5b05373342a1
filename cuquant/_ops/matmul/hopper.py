"""Plans kernels/matmul/hopper.cu, the product by TMA and wgmma."""

from ..._integers import ceil_div
from ..._launch import Gpu, Plan
from ..._spec import VECTOR_BYTES
from . import tilings
from .arguments import STEP_BYTES, Product, is_mappable
from .fusion import Fusion
from .tilings import TileConfig

_THREADS = 384  # two warpgroups of consumers, and one of producers
_EXPERT_BOX_ROWS = 32  # an expert's rows of a are loaded so many at a time, as far as they are live
_LEAST_CUDA = 12030  # under XLA the kernel completes its own tensor maps, which takes CUDA 12.3
_MOST_TMA_COLS = 2**28  # TMA's coordinates count a row's bytes in an int32
_OUTPUT_BOX_COLS = 64  # of 16-bit results


def takes(gpu: Gpu, product: Product) -> bool:
    """Whether this kernel can compute the product on this GPU."""
    is_narrow = product.a.view.dtype.itemsize <= 2
    return has_wgmma(gpu) and is_narrow and not product.is_empty  # as no tensor map can be


def fuses(fusion: Fusion) -> bool:
    """This kernel can only add a residual, whose rows it copies in whole chunks."""
    if fusion.norm or fusion.gate:
        return False
    return not fusion.residual or fusion.residual.is_aligned(VECTOR_BYTES // fusion.residual.dtype.itemsize)


def has_wgmma(gpu: Gpu) -> bool:
    return gpu.arch == 90 and gpu.cuda >= _LEAST_CUDA


def launch(plan: Plan, product: Product) -> None:
    """Add the kernel's launch to the plan."""
    gpu = plan.gpu
    tiles = tilings.choose(gpu, product)
    tile_rows, tile_cols = tiles.tile_shape
    a_slices, b_slices = tiles.slices
    expert_box_rows = min(_EXPERT_BOX_ROWS, tile_rows)
    a_box_rows = expert_box_rows if product.counts else tile_rows // a_slices
    all_a_panels = ceil_div(product.a.row_bytes, STEP_BYTES)

    config = {
        "SWAP_AB": tiles.swap_ab,
        "EXPERT_BOX_ROWS": expert_box_rows,
        "LAST_STEP_PANELS": all_a_panels - (product.steps - 1) * product.a_panels,
    }
    arguments = {
        "a": product.a_part(tile_rows, a_box_rows),
        "b": product.b_part(tile_cols, tile_cols // b_slices),
        "schedule": product.schedule_part(
            *tiles.job_shape, tiles.multicast_ctas, tiles.splits, tiles.multicast_a
        ),
    }
    product.launch(
        plan,
        "hopper",
        config,
        arguments,
        stores_by_tma=_stores_by_tma(product, tiles),
        ctas=_clusters(gpu, product, tiles) * tiles.cluster_size,
        threads=_THREADS,
        shared_bytes=gpu.shared_bytes,
        min_ctas=1,
        cluster=tiles.cluster_size,
        arch_specific=True,
    )


def _clusters(gpu: Gpu, product: Product, tiles: TileConfig) -> int:
    """Choose how many clusters the grid has."""
    jobs = product.most_jobs(*tiles.job_shape)
    if tiles.splits > 1:
        return jobs  # with split-K, a cluster takes only one
    if product.counts:
        return min(jobs, tiles.resident_clusters(gpu))
    # These are the fewest that need no more waves, and so they all end together.
    return ceil_div(jobs, tiles.waves(gpu, jobs))


def _stores_by_tma(product: Product, tiles: TileConfig) -> bool:
    """Whether the tile is whole boxes of the result's rows, and TMA can write those rows."""
    out = product.out
    cols = out.shape[2]
    whole_boxes = not tiles.swap_ab and tiles.rhs_rows % _OUTPUT_BOX_COLS == 0
    whole_vectors = cols * out.dtype.itemsize % VECTOR_BYTES == 0
    return whole_boxes and whole_vectors and cols < _MOST_TMA_COLS and is_mappable(out)
