"""Holds a sample of the GPU's results to the reference."""

import numpy as np

from .._api.quantize import dequantize, quantize
from .._api.quantized import Quantized
from .._backends import to_numpy
from .._formats.schemes import BLOCK_SIDES, Scheme
from .._integers import align, ceil_div
from .._spec import Array, Shape
from . import MeasureError
from .hardware import Device

_SAMPLE = 1 << 16  # values: the reference is far slower than the GPU
_SAMPLE_WIDTH = 2 * max(BLOCK_SIDES)


def require_match(device: Device, name: str, x: Array, q: Quantized, scheme: str | Scheme) -> None:
    if device.is_gpu and (problem := mismatch(x, q)):
        raise MeasureError(
            f"{name}: MISMATCH between {device.name} and the reference in {scheme}: {problem}. "
            "This is a bug, so please report it. CUQUANT_INTERPRET=1 uses the reference alone"
        )


def mismatch(x: Array, q: Quantized) -> str | None:
    """How a corner of `q`, made from `x`, differs from the reference's bits, or None if it does not."""
    if q.rotation:
        return _rotated_mismatch(x[_corner(x.shape, (1, None))], q)
    corner = _corner(x.shape, q.scheme.block or (1, 1))
    if q.scheme.block is None or q.tensor_scale is not None:  # a scale depends on values outside the corner
        q = quantize(x[corner], q.scheme)
    expected = quantize(to_numpy(x[corner]), q.scheme)
    for part in "scales", "zero_points", "codes":
        if (want := getattr(expected, part)) is None:
            continue
        whole = getattr(q, part)
        got = to_numpy(whole[tuple(map(slice, want.shape))] if want.ndim else whole)
        bits = f"u{want.itemsize}"
        if wrong := np.count_nonzero(got.view(bits) != want.view(bits)):
            return f"{wrong} of {want.size} {part} differ"
    return None


def _rotated_mismatch(rows: Array, like: Quantized) -> str | None:
    """Sums come in another order, so only the size of the error can be held to the reference's."""
    exact = to_numpy(rows)
    trips = (dequantize(quantize(a, like.scheme, rotation=like.rotation), np.float32) for a in (exact, rows))
    want, got = (np.linalg.norm(to_numpy(y).astype(np.float64) - exact.astype(np.float64)) for y in trips)
    noise = 1e-5 * np.linalg.norm(exact.astype(np.float64)) + 2.0**-126 * exact.size
    return None if got <= 1.5 * want + noise else f"after a rotation the error is {got:.3g}, not {want:.3g}"


def _corner(shape: Shape, block: tuple[int | None, int | None]) -> tuple[slice, ...]:
    """The start of the first matrix, in whole blocks, so that it quantizes alone as it does in the array."""
    rows, cols = block
    width = min(_SAMPLE_WIDTH, shape[-1]) if cols else shape[-1]
    height = align(ceil_div(_SAMPLE, width), rows) if rows else None
    return (*[slice(1)] * len(shape), slice(height), slice(width))[-len(shape) :]
