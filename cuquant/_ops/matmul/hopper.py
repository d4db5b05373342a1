"""Launches kernels/matmul/hopper.cu."""

from ..._integers import ceil_div
from ..._launch import Gpu, Plan
from ..._spec import VECTOR_BYTES
from . import tilings
from .arguments import Product, is_mappable

_THREADS = 384
_RESERVED_BYTES = 1024  # of shared memory, for each CTA


def serves(gpu: Gpu, product: Product) -> bool:
    """XLA's kernels complete their tensor maps themselves, which takes CUDA 12.3."""
    return gpu.arch == 90 and gpu.cuda >= 12030 and product.a.view.dtype.itemsize < 4 and product.steps > 0


def launch(plan: Plan, product: Product) -> None:
    gpu, out, tiling = plan.gpu, product.out, tilings.choose(plan.gpu, product)
    schedule = product.schedule(*tiling.cluster_tile, tiling.sharers, tiling.splits)
    clusters = schedule["jobs"]
    if tiling.splits == 1:  # the fewest that need no more waves, and so all end together
        clusters = ceil_div(clusters, tiling.waves(gpu, clusters))
    (rows, cols), (a_ways, b_ways) = tiling.tile, tiling.ways
    arguments = {
        "a": product.a.part(rows, rows // a_ways),
        "b": product.b_part(cols, cols // b_ways, VECTOR_BYTES),
        "schedule": schedule | {"share_a": tiling.share_a},
    }
    whole_vectors = out.shape[2] * out.dtype.itemsize % VECTOR_BYTES == 0 and out.shape[2] < 2**28
    mapped = not tiling.swapped and tiling.wide % 64 == 0 and is_mappable(out) and whole_vectors
    # The narrowest tile leaves room for the next kernel's CTA, which then prefetches.
    together = 2 if tiling.wide == 16 and not product.decoding else 1
    product.launch(
        plan,
        "hopper",
        {"SWAPPED": tiling.swapped},
        arguments,
        mapped,
        ctas=clusters * tiling.cluster_size,
        threads=_THREADS,
        shared_bytes=(gpu.shared_bytes + _RESERVED_BYTES) // together - _RESERVED_BYTES,
        min_ctas=together,
        cluster=tiling.cluster_size,
        arch_specific=True,
    )
