"""From shapes, strides and the GPU's limits to launches of kernels. Nothing here holds an array."""

from .entry import Part, TensorMap, fast_divmod, index_type, reads, updates, writes
from .plan import REGISTER_FILE, WARP, Buffer, Gpu, Kernel, Launch, LibraryProduct, Matrix, Plan

__all__ = [
    "REGISTER_FILE",
    "WARP",
    "Buffer",
    "Gpu",
    "Kernel",
    "Launch",
    "LibraryProduct",
    "Matrix",
    "Part",
    "Plan",
    "TensorMap",
    "fast_divmod",
    "index_type",
    "reads",
    "updates",
    "writes",
]
