"""The values and layouts that the strategies draw. They also serve for plain parametrized tests."""

from typing import Any

import ml_dtypes
import numpy as np

from .._checks import check_choice
from .._formats.dtypes import float_dtype
from .._spec import Array, Shape
from ._arguments import on_host
from ._dtypes import as_dtype

FINITE = ("outliers", "ties", "4-bit ties", "one-sided", "binades", "zeros", "tiny", "huge")
KINDS = (*FINITE, "nonfinite")
VIEWS = [
    "whole",
    "columns",
    "offset",
    "odd bytes",
    "transposed",
    "permuted",
    "reversed",
    "every other",
    "padded",
]


def awkward_values(rng: np.random.Generator, shape: Shape, dtype: Any, kind: str) -> Array:
    """A NumPy array of values that are hard to scale or round.

    Parameters
    ----------
    rng : numpy.random.Generator
    shape : tuple of int
        Of rank 1 or more.
    dtype : dtype or str
        bfloat16, float16, float32 or float64. float64 values stay within the range of float32.
    kind : str
        - "outliers": normal values, one in a hundred of them 100 times as large.
        - "ties": halves, among maxima of 127 or 448 that make the scale of int8 or e4m3 exactly 1.
        - "4-bit ties": halves from -7.5 to 7.5, whose ends make the scale of int4 or uint4 exactly 1.
        - "one-sided": rows that lie to one side of zero, which puts a zero point at an end of its range.
        - "binades": each run of 16 has a magnitude of its own, from anywhere in the dtype's range.
        - "zeros": all or nearly all runs of 16 are zero, of either sign.
        - "tiny": subnormal values, or little more.
        - "huge": up to the largest finite value.
        - "nonfinite": normal values, with up to two NaNs or infinities.

    Examples
    --------
    >>> from cuquant.testing.strategies import awkward_values
    >>> float(awkward_values(np.random.default_rng(0), (4, 128), "float16", "huge").max())
    65504.0
    """
    if not isinstance(rng, np.random.Generator):
        raise TypeError(f"rng must be a numpy.random.Generator, got {rng!r}")
    check_choice("kind", kind, KINDS)
    dtype = as_dtype(dtype, "dtype")
    info = ml_dtypes.finfo(float_dtype(dtype, "dtype"))
    values = rng.standard_normal(shape)
    if not values.ndim:
        raise ValueError(f"shape must have at least one axis, got {shape!r}")
    runs = np.repeat(rng.random(values.size // 16 + 1), 16)[: values.size].reshape(shape)
    if kind == "outliers":
        values *= np.where(rng.random(shape) < 0.01, 100, 1)
    elif kind == "ties":
        values = np.where(rng.random(shape) < 0.2, rng.choice([127, 448]), rng.integers(-250, 250, shape) / 2)
    elif kind == "4-bit ties":
        values = rng.integers(-20, 21, shape).clip(-15, 15) / 2
    elif kind == "one-sided":
        values = (abs(values) + rng.choice([0, 3])) * rng.choice([-1, 1], (*values.shape[:-1], 1))
    elif kind == "binades":
        values *= 2.0 ** np.floor(info.minexp - 12 + runs * (info.maxexp - info.minexp + 9))
    elif kind == "zeros":
        values *= runs < rng.choice([0, 0.05])
    elif kind == "tiny":
        values *= float(info.smallest_subnormal) * 2.0 ** rng.integers(0, 20)
    elif kind == "huge":
        values *= float(info.max) / 2
    values = values.clip(-float(info.max), float(info.max))
    if kind == "nonfinite" and values.size:
        values.flat[rng.integers(values.size, size=2)] = rng.choice([np.nan, -np.nan, np.inf, -np.inf], 2)
    return values.astype(dtype)


def laid_out(values: Array, view: str) -> Array:
    """The same values in a NumPy array with another layout.

    Parameters
    ----------
    values : array
        Of rank 1 or more.
    view : str
        - "whole": C order, as are "transposed" and "permuted" with too few axes.
        - "columns": a slice of wider rows that starts on a multiple of 16 bytes.
        - "offset": a slice of wider rows that starts one element in.
        - "odd bytes": C order, at an odd address.
        - "transposed": the last two axes are swapped in memory.
        - "permuted": the first axis and the rows are swapped in memory.
        - "reversed": every stride is negative.
        - "every other": the last axis steps by two elements.
        - "padded": a corner of an array with 16 more rows and columns.

    Examples
    --------
    >>> cuquant.testing.strategies.laid_out(np.ones((2, 3), np.float32), "reversed").strides
    (-12, -4)
    """
    check_choice("view", view, VIEWS)
    values = on_host(values, "values")
    if not values.ndim:
        raise ValueError("values must have at least one axis, got shape ()")
    *leading, width = values.shape
    if view == "columns":
        result = np.zeros((*leading, width + 48), values.dtype)[..., 16:-32]
    elif view == "offset":
        result = np.zeros((*leading, width + 4), values.dtype)[..., 1:-3]
    elif view == "odd bytes":
        result = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    elif view == "transposed" and leading:
        result = values.swapaxes(-1, -2).copy().swapaxes(-1, -2)
    elif view == "permuted" and len(leading) > 1:
        result = values.swapaxes(0, -2).copy().swapaxes(0, -2)
    elif view == "reversed":
        result = np.flip(values.copy())
    elif view == "every other":
        result = np.zeros((*leading, 2 * width), values.dtype)[..., ::2]
    elif view == "padded":
        padded = (*values.shape[:-2], *(size + 16 for size in values.shape[-2:]))
        result = np.zeros(padded, values.dtype)[tuple(map(slice, values.shape))]
    else:
        result = values.copy()
    result[...] = values
    return result
