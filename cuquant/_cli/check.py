"""Holds a sample of the GPU's results to the reference."""

import numpy as np

from .. import Quantized, align, ceil_div, quantize, to_numpy
from .._formats import BLOCK_SIDES, Shape
from .._spec import Array

_SAMPLE = 1 << 16  # values: the reference is far slower than the GPU
_SAMPLE_WIDTH = 2 * max(BLOCK_SIDES)


def mismatch(x: Array, q: Quantized) -> str | None:
    """How a corner of `q`, made from `x`, differs from the reference's bits, or None if it does not."""
    corner = _corner(x.shape, q.scheme.block or (1, 1))
    if q.scheme.block is None:  # its scale depends on values outside the corner
        q = quantize(x[corner], q.scheme)
    expected = quantize(to_numpy(x[corner]), q.scheme)
    for part, want, whole in ("scales", expected.scales, q.scales), ("codes", expected.codes, q.codes):
        got = to_numpy(whole[tuple(map(slice, want.shape))] if want.ndim else whole)
        bits = f"u{want.itemsize}"
        if wrong := np.count_nonzero(got.view(bits) != want.view(bits)):
            return f"{wrong} of {want.size} {part} differ"
    return None


def _corner(shape: Shape, block: tuple[int | None, int | None]) -> tuple[slice, ...]:
    """The start of the first matrix, in whole blocks, so that it quantizes alone as it does in the array."""
    rows, cols = block
    width = min(_SAMPLE_WIDTH, shape[-1]) if cols else shape[-1]
    height = align(ceil_div(_SAMPLE, width), rows) if rows else None
    return (*[slice(1)] * len(shape), slice(height), slice(width))[-len(shape) :]
