"""RMSNorm."""

from typing import Any

import numpy as np

from .._spec import Array
from .floats import as_is


def summed(xp: Any, x: Array, residual: Array | None) -> Array:
    x = x.astype(np.float32) if x.dtype == np.float64 else x
    return (
        x
        if residual is None
        else as_is(xp, (x.astype(np.float32) + residual.astype(np.float32)).astype(x.dtype))
    )


def normalized(xp: Any, h: Array, weight: Array | None, eps: float, offset: float) -> Array:
    wide = h.astype(np.float32, **({"order": "C"} if xp is np else {}))  # NumPy sums such rows pairwise
    mean = (wide * wide).sum(-1, keepdims=True) / max(h.shape[-1], 1)
    n = wide * (mean + eps) ** -0.5
    if weight is not None:
        n = n * (weight.astype(np.float32) + offset if offset else weight.astype(np.float32))
    return as_is(xp, n.astype(h.dtype))
