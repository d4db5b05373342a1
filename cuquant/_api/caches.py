"""Writing into a KV cache."""

from functools import lru_cache

import numpy as np

from .. import _backends
from .._backends.base import Addressable, Backend
from .._backends.foreign import keeps_type
from .._backends.regions import refuse_frozen
from .._formats.layouts import LAYOUTS
from .._formats.rotations import Rotation, resolved
from .._formats.schemes import Scheme, scale_names
from .._ops import Cast, WritePlainRows, WriteRows
from .._ops.cast.cast import MATRIX_AXES, Prologue, ScaleChoice
from .._ops.cast.options import TENSOR_SCALE, TENSOR_ZERO_POINT
from .._spec import Array, Arrays, Shape
from . import scales, sharing
from .axes import moved_last
from .fields import backend_of, check_shapes, is_stacked, per_matrix
from .quantized import Quantized

_WRITE_PLAIN_ROWS = WritePlainRows()


@keeps_type
def write_rows(cache: Quantized | Array, rows: Array, x: Array) -> Quantized | Array:
    """Quantize ``x[i]`` into slot ``rows[i]`` of a cache, without touching the other slots.

    Parameters
    ----------
    cache : Quantized or array
        Of shape ``(slots, ..., width)``, with no block that spans slots. Its scheme, rotation and layout are
        used. Its tensor or whole-array scale never changes, so values beyond that saturate. For a
        plain cache, `x` is rounded to its dtype.
    rows : array
        int32 or int64, on the cache's device, and read when the kernel runs. A row that is negative or too
        large is skipped. One that is given twice has unspecified contents.
    x : array
        Of shape ``(len(rows), ..., width)``.

    Returns
    -------
    Quantized or array
        `cache`, written in place. In JAX it is a new value, for which nothing is copied if the cache is
        donated or carried by a loop.

    Examples
    --------
    >>> cache = cuquant.quantize(np.zeros((3, 2), np.float32), "fp8_row")
    >>> cuquant.dequantize(cuquant.write_rows(cache, np.array([2, -1]), np.ones((2, 2), np.float32)))
    array([[0., 0.],
           [0., 0.],
           [1., 1.]], dtype=float32)
    """
    if not isinstance(cache, Quantized):
        return _write_plain_rows(cache, rows, x)
    _check(cache)
    backend = _backend_of_entries(cache, x)
    x, order = moved_last(x, cache.axis, "x")
    fixed = scales.tensor_names(cache.scheme)
    scale_per_matrix = bool(fixed) and is_stacked(getattr(cache, fixed[0]), cache.codes)
    operation = _operation(cache.scheme, cache.layout, cache.rotation, order, scale_per_matrix)
    written = {
        name: getattr(cache, name) for name in ("codes", *scale_names(cache.scheme)) if name not in fixed
    }
    inputs = {"x": x, "rows": rows, **_fixed_scales(cache, fixed, scale_per_matrix)}
    arrays = _backends.run(operation, inputs | {f"cache.{name}": array for name, array in written.items()})
    if arrays[0] is cache.codes:
        return cache
    result = cache._twin()
    for (name, old), new in zip(written.items(), arrays, strict=True):
        setattr(result, name, backend.placed_as(new, old))
    return result


def _write_plain_rows(cache: Array, rows: Array, x: Array) -> Array:
    _backends.backend_of(cache, "cache, unless it is a Quantized,")
    if cache.ndim < 2:
        raise ValueError(f"cache must have shape (slots, ..., width), got {cache.shape}")
    backend = _backend_of_entries(cache, x)
    if isinstance(backend, Addressable):
        _backends.common_backend({"x": x, "cache": cache})
        refuse_frozen(backend, "cache", cache)
    (written,) = _backends.run(_WRITE_PLAIN_ROWS, {"x": x, "rows": rows, "cache": cache})
    return backend.placed_as(written, cache)


def _backend_of_entries(cache: Quantized | Array, x: Array) -> Backend:
    """Check that `x` is an array of entries that fit the cache's slots."""
    backend = _backends.backend_of(x, "x")
    if x.ndim != cache.ndim or x.shape[1:] != cache.shape[1:]:
        raise ValueError(f"x must have the cache's shape {cache.shape} but for its first axis, got {x.shape}")
    return backend


@lru_cache(maxsize=1024)
def _operation(
    scheme: Scheme, layout: str, rotation: Rotation | None, order: Shape | None, scale_per_matrix: bool
) -> WriteRows:
    prologue = Prologue(transform=resolved(rotation, 0)[1] if rotation else None)
    choice = ScaleChoice(tensor_axes=MATRIX_AXES if scale_per_matrix else 0)
    return WriteRows(Cast(scheme, prologue, choice), LAYOUTS[layout], order)


def _fixed_scales(cache: Quantized, names: tuple[str, ...], scale_per_matrix: bool) -> Arrays:
    """The cache's tensor scale, and any zero point beside it, as inputs of the operation."""
    if not names:
        return {}
    backend, scale = backend_of(cache), getattr(cache, names[0])
    if scale.dtype != np.float32:
        with backend.current():
            scale = scales.as_float32(scale)
    fixed, on_host = {TENSOR_SCALE.name: scale}, backend.peek(scale)
    if on_host is not None and not (np.isfinite(on_host) & (on_host > 0)).all():
        raise ValueError(f"cache must have a positive and finite tensor scale, got {on_host}")
    if "zero_points" in names:
        fixed[TENSOR_ZERO_POINT] = cache.zero_points
    return {name: per_matrix(a, cache.codes) for name, a in fixed.items()} if scale_per_matrix else fixed


def _check(cache: Quantized) -> None:
    check_shapes(cache)
    if cache.ndim < 2 or cache.axis % cache.ndim == 0:
        raise ValueError(f"cache must have its slots before its quantized axis, got {cache}")
    if cache.scheme.block and scales.block_sides(cache)[0] != 1:
        raise ValueError(f"cache must have no block that spans slots, got {cache.scheme}")
    if cache.masked_m is not None:
        raise ValueError("cache must have no masked_m")
    sharing.check_writable(cache, "cache", keeps_tensor_scale=True)
