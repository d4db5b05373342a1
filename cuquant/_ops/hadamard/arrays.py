"""The arrays of a transform along rows, as kernels/hadamard/rows.cuh sees them: padded to whole blocks."""

from collections.abc import Callable
from typing import NamedTuple

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.gates import Gate, gate_config
from ..._launch import Part, fast_divmod, index_type, reads
from ..._launch.entry import Pointer
from ..._launch.views import View
from ..._spec import VECTOR_BYTES, DType


class Source(NamedTuple):
    """The input: values, perhaps with a gate, or codes with their scales. Masked rows read as zeros."""

    x: View
    mask: Part | None = None
    gate: Gate | None = None
    scales: Part | None = None  # if x holds codes

    @property
    def dtype(self) -> DType:
        """The dtype in which threads hold the values."""
        return FLOAT32 if self.scales else float_dtype(self.x.dtype, "x")

    def has_packs_of_codes(self, pack: int) -> bool:
        """Return whether x is aligned packs of so many codes, in which neighbours share a scale."""
        if self.scales is None:
            return False
        return self.scales.config["Block"]["COLS"] != 1 and self.x.is_aligned(pack)

    def is_dense(self, width: int) -> bool:
        """Return whether, with rows padded to `width`, each position is its own offset in x."""
        return self.x.is_flat and self.x.shape[2] == width and not self.gate and not self.mask

    def can_prefetch(self, width: int, tile: int) -> bool:
        """Return whether each tile is one range of whole vectors, which is all that a prefetch takes."""
        whole_vectors = tile * self.x.bits % (8 * VECTOR_BYTES) == 0
        return self.is_dense(width) and not self.x.misalignment and whole_vectors

    def part(self, run: int, width: int) -> Part:
        """Return the kernels' `Source`, for threads that load runs of rows that are padded to `width`."""
        batches, rows, _ = self.x.shape
        access = self.x.access(run, shift=False)  # shifted loads would wait for one another
        is_flat = self.is_dense(width) and not self.scales
        config = {"WIDTH": width, "Index": index_type(batches * rows), "Gate": gate_config(self.gate)}
        arguments = {
            "rows": {"positions": batches * rows * width, "per_batch": fast_divmod(rows)},
            "x": padded(self.x, reads, access, width, is_flat=is_flat),
            "scales": self.scales,
            "mask": self.mask,
        }
        return Part(config, arguments)


def padded(view: View, pointer: Callable[[int], Pointer], access: str, width: int, *, is_flat: bool) -> Part:
    """Return the kernels' `PaddedArray`, for a view whose rows count as `width` wide."""
    cols = view.shape[2]
    is_full = cols == width and access != "Shifted"  # shifting needs the ends of each row
    array = view.part(pointer, access, FULL=is_full, DENSE=is_full and is_flat)
    return Part(array.config, {**array.arguments, "cols": cols})
