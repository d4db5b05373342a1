"""Writing into a quantized KV cache."""

import numpy as np

from .. import _backends
from .._backends.base import Addressable
from .._backends.foreign import takes_foreign
from .._formats.layouts import LAYOUTS
from .._formats.rotations import resolved
from .._ops import Quantize, WriteRows
from .._ops.cast.options import TENSOR_SCALE
from .._ops.cast.quantize import TENSOR_ZERO_POINT
from .._spec import Array
from . import scales
from .axes import moved_last
from .quantized import Quantized


@takes_foreign
def write_rows(cache: Quantized, rows: Array, x: Array) -> Quantized:
    """Quantize ``x[i]`` into slot ``rows[i]`` of a cache, without touching the other slots.

    Parameters
    ----------
    cache : Quantized
        Of shape ``(slots, ..., width)``, with no block that spans slots. Its scheme, rotation and layout are
        used. Its tensor or whole-array scale never changes, so values beyond that saturate.
    rows : array
        int32 or int64, on the cache's device, and read when the kernel runs. A row that is negative or too
        large is skipped. One that is given twice has unspecified contents.
    x : array
        Of shape ``(len(rows), ..., width)``.

    Returns
    -------
    Quantized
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
    _check(cache)
    backend = _backends.backend_of(x, "x")
    if x.ndim != cache.ndim or x.shape[1:] != cache.shape[1:]:
        raise ValueError(f"x must have the cache's shape {cache.shape} but for its first axis, got {x.shape}")
    x, order = moved_last(x, cache.axis, "x")
    transform = resolved(cache.rotation, 0)[1] if cache.rotation else None
    cast = Quantize(cache.scheme, LAYOUTS[cache.layout], transform=transform, order=order)

    inputs = {"x": x, "rows": rows}
    if fixed := scales.tensor_names(cache.scheme):
        scale, *zero_point = (getattr(cache, name) for name in fixed)
        given = [scales.as_float32(scale), *zero_point]
        on_host = _backends.backend_of(scale, "scales").peek(given[0])
        if on_host is not None and not (np.isfinite(on_host) & (on_host > 0)).all():
            raise ValueError(f"cache must have a positive and finite tensor scale, got {on_host}")
        if given[0] is not scale:
            _backends.backend_of(scale, "scales").keep_for_graphs(given[0])
        if scales.is_stacked(scale, cache.codes):
            given, cast = [scales.per_matrix(a, cache.codes) for a in given], cast._replace(stacked=True)
        inputs |= zip((TENSOR_SCALE.name, TENSOR_ZERO_POINT), given, strict=False)
    written = {
        name: array
        for name in ("codes", "scales", "zero_points")
        if name not in fixed and (array := getattr(cache, name)) is not None
    }
    arrays = _backends.run(WriteRows(cast), inputs | {f"cache.{name}": a for name, a in written.items()})
    if arrays[0] is cache.codes:
        return cache
    result = cache.__copy__()
    for (name, old), new in zip(written.items(), arrays, strict=True):
        setattr(result, name, backend.placed_as(new, old))
    return result


def _check(cache: Quantized) -> None:
    if not isinstance(cache, Quantized):
        raise TypeError(f"cache must be a Quantized, got {type(cache).__name__}")
    scales.check_shapes(cache)
    if cache.ndim < 2 or cache.axis % cache.ndim == 0:
        raise ValueError(f"cache must have its slots before its quantized axis, got {cache}")
    if cache.scheme.block and scales.sides_of(cache)[0] != 1:
        raise ValueError(f"cache must have no block that spans slots, got {cache.scheme}")
    if cache.masked_m is not None:
        raise ValueError("cache must have no masked_m")
    if cache._shares_blocks and isinstance(_backends.backend_of(cache.codes, "codes"), Addressable):
        raise ValueError(
            "cache shares blocks with the array that it was cut or laid out from, which a write would spoil: "
            "write to that array, or to a copy.deepcopy of this one"
        )
