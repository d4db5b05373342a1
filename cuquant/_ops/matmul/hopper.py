"""Launches kernels/matmul/hopper.cu."""

from ..._integers import ceil_div
from ..._launch import Gpu, Plan
from ..._spec import VECTOR_BYTES
from . import tilings
from .arguments import STEP_BYTES, Product, is_mappable

_THREADS = 384
_LIVE_BOX = 32  # rows of an expert that are fetched at once
_RESERVED_BYTES = 1024  # of shared memory, for each CTA


def takes(gpu: Gpu, product: Product) -> bool:
    """XLA's kernels complete their tensor maps themselves, which takes CUDA 12.3."""
    has_work = product.steps > 0 and product.batches > 0  # and a map cannot be empty
    return gpu.arch == 90 and gpu.cuda >= 12030 and product.a.view.dtype.itemsize < 4 and has_work


def launch(plan: Plan, product: Product) -> None:
    gpu, out, tiling = plan.gpu, product.out, tilings.choose(plan.gpu, product)
    clusters = product.most_tiles(*tiling.cluster_tile)
    if tiling.splits == 1 and product.counts:
        clusters = min(clusters, tiling.resident(gpu))
    elif tiling.splits == 1:  # the fewest that need no more waves, and so all end together
        clusters = ceil_div(clusters, tiling.waves(gpu, clusters))
    (rows, cols), (a_ways, b_ways) = tiling.tile, tiling.ways
    live_box = min(_LIVE_BOX, rows)
    last_panels = ceil_div(product.a.bytes, STEP_BYTES) - (product.steps - 1) * product.panels
    arguments = {
        "a": product.a_part(rows, live_box if product.counts else rows // a_ways),
        "b": product.b_part(cols, cols // b_ways),
        "schedule": product.schedule(*tiling.cluster_tile, tiling.sharers, tiling.splits, tiling.share_a),
    }
    whole_vectors = out.shape[2] * out.dtype.itemsize % VECTOR_BYTES == 0 and out.shape[2] < 2**28
    mapped = not tiling.swapped and tiling.wide % 64 == 0 and is_mappable(out) and whole_vectors
    together = tiling.ctas_together(product)
    product.launch(
        plan,
        "hopper",
        {"SWAP_AB": tiling.swapped, "EXPERT_BOX_ROWS": live_box, "LAST_STEP_PANELS": last_panels},
        arguments,
        mapped,
        ctas=clusters * tiling.cluster_size,
        threads=_THREADS,
        shared_bytes=(gpu.shared_bytes + _RESERVED_BYTES) // together - _RESERVED_BYTES,
        min_ctas=together,
        cluster=tiling.cluster_size,
        arch_specific=True,
    )
