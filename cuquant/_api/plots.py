"""`Quantized.plot`: the codes in use, and maps of the scales and the error. All is computed on the host."""

from typing import Any

import numpy as np

from .._backends import to_numpy
from .._display import pyplot
from .._formats.dtypes import FLOAT32, float_dtype
from .._formats.schemes import element_of, scheme_name
from .._integers import ceil_div
from .._reference import elements
from .._spec import Array, Shape
from . import scales
from .axes import run_and_move_back
from .fields import Fields, check_shapes, dequantizing, per_matrix, stored_shape

_MOST_PIXELS = 256  # along a side of a map. With more, the screen would drop some, and an outlier with them
_WIDEST_LINEAR_RANGE, _WIDEST_RANGE = 10, 1000  # of a map's colours, as a ratio
_CODE_LABELS = 7
_PANEL_INCHES = 4.2, 3.4


def plot(q: Any, original: Array | None) -> Any:
    check_shapes(q)
    if 0 in q.shape:
        raise ValueError(f"plot needs an array that is not empty, got shape {q.shape}")
    original = None if original is None else on_host(original, q.shape)
    q = q.to(np)
    panels, (width, height) = 2 if original is None else 3, _PANEL_INCHES
    figure, axes = pyplot().subplots(1, panels, figsize=(panels * width, height), layout="constrained")
    figure.suptitle(f"{q.shape} in {scheme_name(q.scheme)}" + (f", after {q.rotation}" if q.rotation else ""))
    live = _live_rows(q)
    with np.errstate(all="ignore"):  # NaN and infinity show as gaps
        _draw_codes(axes[0], q, live)
        _draw_scales(axes[1], q, live)
        if original is not None:
            _draw_error(axes[2], q, live, np.moveaxis(original, q.axis, -1))
    return axes


def on_host(original: Array, shape: Shape) -> Array:
    if getattr(original, "shape", None) != shape:
        found = getattr(original, "shape", type(original).__name__)
        raise ValueError(f"original must be an array of shape {shape}, got {found}")
    array = to_numpy(original)
    float_dtype(array.dtype, "original")
    return array


def _live_rows(q: Fields) -> Array:
    """A flag for each row, with all the leading axes as one. A masked row holds anything."""
    shape = 1, *stored_shape(q)
    if q.masked_m is None:
        return np.ones(shape[:-1], bool).ravel()
    return (np.arange(shape[-2]) < q.masked_m[..., None]).ravel()


def _draw_codes(ax: Any, q: Fields, live: Array) -> None:
    """A bar for each code, in the order of their values. Floats are not evenly spaced."""
    element = element_of(q.scheme)
    every_code = np.arange(2 ** (8 // element.per_byte), dtype=np.uint8)
    used = q.codes.view(np.uint8).reshape(len(live), -1)[live]
    counts = np.zeros(len(every_code))
    for rows in np.array_split(used, _MOST_PIXELS):  # bincount widens what it is given eightfold
        if element.per_byte == 2:
            rows = np.stack([rows & 15, rows >> 4], -1).reshape(len(rows), 2 * used.shape[1])
        counts += np.bincount(rows[:, : stored_shape(q)[-1]].ravel(), minlength=len(counts))

    meanings = elements.decode_singly(np, every_code.view(element.dtype), element)
    is_number = np.isfinite(meanings)
    values, bars = np.unique(meanings[is_number] + 0, return_inverse=True)  # -0 joins 0
    shares = 100 * np.bincount(bars, counts[is_number]) / max(counts.sum(), 1)
    ax.bar(range(len(values)), shares, width=0.8 if element.per_byte == 2 else 1)
    labelled = np.linspace(0, len(values) - 1, _CODE_LABELS).round().astype(int)
    labelled = np.arange(len(values)) if element.per_byte == 2 else labelled
    ax.set_xticks(labelled, [f"{value:.3g}" for value in values[labelled]], fontsize="x-small")
    ax.set(title="codes", xlabel="code", ylabel="share of the values (%)")


def _draw_scales(ax: Any, q: Fields, live: Array) -> None:
    shape = (1, *stored_shape(q))
    if q.scheme.block is None:
        steps, height = per_matrix(q.scales, q.codes)[..., None, None].astype(FLOAT32), shape[-2]
    else:
        steps, height = np.atleast_2d(scales.as_float32(scales.by_rows(q))), q.scheme.block[0] or shape[-2]
    if q.tensor_scale is not None:
        steps = steps * per_matrix(q.tensor_scale, q.codes)[..., None, None]
    of_rows = abs(steps)[..., np.arange(shape[-2]) // height, :].reshape(len(live), -1)
    largest = _pooled(np.maximum, np.where(live[:, None], of_rows, 0))
    block_width = (q.scheme.block and q.scheme.block[1]) or shape[-1]
    _draw_map(ax, q, largest, block_width * of_rows.shape[1], "viridis")
    ax.set_title("scales")


def _draw_error(ax: Any, q: Fields, live: Array, original: Array) -> None:
    restored = run_and_move_back(*dequantizing(q, FLOAT32, unrotate=True), None).reshape(len(live), -1)
    exact = np.where(live[:, None], original.reshape(restored.shape), 0).astype(FLOAT32)
    errors = np.square(restored - exact, dtype=np.float64)
    counts = _pooled(np.add, np.broadcast_to(1.0, errors.shape))
    _draw_map(ax, q, np.sqrt(_pooled(np.add, errors) / counts), errors.shape[1], "magma")
    noise = errors.sum()
    relative = np.sqrt(noise / np.square(exact, dtype=np.float64).sum()) if noise else 0
    ax.set_title(f"error, {relative:.2%} overall" if np.isfinite(relative) else "error, not all finite")


def _pooled(join: np.ufunc, matrix: Array) -> Array:
    """Join neighbours, until each side has few enough pixels."""
    for axis, size in enumerate(matrix.shape):
        matrix = join.reduceat(matrix, np.arange(0, size, ceil_div(size, _MOST_PIXELS)), axis)
    return matrix


def _draw_map(ax: Any, q: Fields, pixels: Array, width: int, colours: str) -> None:
    """The pixels span `width` columns, which is more than there are if the last block is short."""
    rows, columns = q.codes.size // q.codes.shape[-1], stored_shape(q)[-1]
    finite = pixels[np.isfinite(pixels)]
    least, most = finite.min(initial=np.inf), finite.max(initial=0)
    norm = "log" if most > _WIDEST_LINEAR_RANGE * least else "linear"
    pixels = np.maximum(pixels, most / _WIDEST_RANGE)  # a block of zeros would leave all others one colour
    extent = 0, width, rows, 0
    image = ax.imshow(pixels, colours, norm, aspect="auto", interpolation="nearest", extent=extent)
    ax.figure.colorbar(image, ax=ax)
    ax.set(xlim=(0, columns), xlabel=f"axis {q.axis % q.ndim}, which is quantized")
    ax.set_ylabel(f"axis {1 - q.axis % 2}" if q.ndim == 2 else "the other axes")
