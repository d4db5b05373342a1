"""Hypothesis strategies for awkward inputs."""

from math import prod

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from cuquant import Scheme

FLOATS = [np.dtype(t) for t in (ml_dtypes.bfloat16, np.float16, np.float32)]
SIDES = [1, 16, 32, 64, 128, 256, None]

dtypes = st.sampled_from([*FLOATS, *FLOATS, np.dtype(np.float64)])
blocks = st.tuples(st.sampled_from([1, 1, *SIDES]), st.sampled_from(SIDES)) | st.sampled_from(
    [(1, 128), None]
)
schemes = st.builds(
    Scheme, st.sampled_from(["e4m3", "e5m2", "int8"]), blocks, st.sampled_from(["float32", "pow2"])
)


@st.composite
def shapes(draw, widths=None, most=100_000):
    """Ranks 1 to 4, with sizes on and beside the edges of blocks."""
    edges = st.builds(
        int.__add__, st.sampled_from([16, 32, 128, 256, 384]), st.sampled_from([0, 0, 0, -1, 1, 8])
    )
    sizes = edges | st.integers(1, 20)
    shape = [draw(sizes if widths is None else widths)]
    for size in [sizes, st.integers(1, 3), st.integers(1, 3)][: draw(st.sampled_from([1, 1, 2, 3, 0]))]:
        shape.insert(0, min(draw(size), max(most // prod(shape), 1)))
    return tuple(shape)


def awkward_values(rng, shape, dtype, kind):
    info = ml_dtypes.finfo(np.float32 if dtype == np.float64 else dtype)
    values = rng.standard_normal(shape)
    runs = np.repeat(rng.random(values.size // 16 + 1), 16)[: values.size].reshape(shape)
    if kind == "outliers":
        values *= np.where(rng.random(shape) < 0.01, 100, 1)
    elif kind == "ties":  # the planted maxima make scales powers of two, so that halves stay halves
        values = np.where(rng.random(shape) < 0.2, rng.choice([127, 448]), rng.integers(-250, 250, shape) / 2)
    elif kind == "binades":
        values *= 2.0 ** np.floor(info.minexp - 12 + runs * (info.maxexp - info.minexp + 9))
    elif kind == "zeros":
        values *= runs < rng.choice([0, 0.05])
    elif kind == "tiny":
        values *= float(info.smallest_subnormal) * 2.0 ** rng.integers(0, 20)
    elif kind == "huge":
        values *= float(info.max) / 2
    values = values.clip(-float(info.max), float(info.max))
    if kind == "nonfinite":
        values.flat[rng.integers(values.size, size=2)] = rng.choice([np.nan, -np.nan, np.inf, -np.inf], 2)
    return values.astype(dtype)


FINITE = ["outliers", "ties", "binades", "zeros", "tiny", "huge"]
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


def laid_out(values, view):
    """The same values in other memory."""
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
        result = np.zeros([n + 16 for n in values.shape[-2:]], values.dtype)
        result = np.tile(result, (*values.shape[:-2], *(1,) * result.ndim))[tuple(map(slice, values.shape))]
    else:
        result = values.copy()
    result[...] = values
    return result


views = st.sampled_from(["whole"] * 3 + VIEWS)


@st.composite
def arrays(draw, shapes=shapes(), dtypes=dtypes, kinds=(*FINITE, "nonfinite")):  # noqa: B008
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    values = awkward_values(rng, draw(shapes), draw(dtypes), draw(st.sampled_from(kinds)))
    if draw(st.integers(0, 15)) == 15:
        axis = draw(st.integers(0, values.ndim - 1))
        return np.broadcast_to(values.take([0], axis), values.shape)
    return laid_out(values, draw(views))
