"""Arithmetic in float64, on the device of its arrays. Only a sum comes to the host."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import ml_dtypes
import numpy as np

from .._formats.dtypes import BFLOAT16, FLOAT32
from .._spec import Array

_SLAB = 1 << 20  # values widened at a time


def squared_distance(x: Array, y: Array | None, tiny: bool) -> float:
    """From zero, if there is no `y`. `tiny` says that subnormals matter."""
    arrays = [x] if y is None else [x, y]
    with arithmetic_on(x):
        if jax := _jax_of(x):  # XLA fuses the widening into the sum, and slabs would cut across shards
            return float(jax.jit(_squares, static_argnums=0)(tiny, *arrays))
        flat = [array.reshape(-1) for array in arrays]
        slabs = ([array[start : start + _SLAB] for array in flat] for start in range(0, x.size, _SLAB))
        return float(sum(_squares(tiny, *slab) for slab in slabs))  # only the end waits for the device


def product(x: Array, weight: Array, tiny: bool) -> Array:
    """``x @ weight``, which in float64 neither overflows nor is left to TF32."""
    with arithmetic_on(x):
        rows = x if _jax_of(x) else x.reshape(-1, x.shape[-1])  # one product, and not a batch of small ones
        return _widened(rows, tiny) @ _widened(weight, tiny)


def arithmetic_on(x: Array) -> AbstractContextManager[Any]:
    """In this context the library of `x` has float64, uses the GPU of `x`, and warns of nothing."""
    if isinstance(x, np.ndarray):
        return np.errstate(all="ignore")
    context: AbstractContextManager[Any] = jax.enable_x64(True) if (jax := _jax_of(x)) else x.device
    return context


def _jax_of(x: Array) -> Any:
    jax = sys.modules.get("jax")
    return jax if jax and isinstance(x, jax.Array) else None


def _squares(tiny: bool, x: Array, y: Array | None = None) -> Array:
    wide = _widened(x, tiny)
    if y is not None:
        wide -= _widened(y, tiny)
    wide *= wide
    return wide.sum()


def _widened(x: Array, tiny: bool) -> Array:
    wide = x.astype(np.float64)
    if not tiny or x.dtype not in (FLOAT32, BFLOAT16):
        return wide
    # CuPy's kernels, and XLA's on a CPU, flush subnormals to zero. Their bits count the smallest one.
    info, bits = ml_dtypes.finfo(x.dtype), x.view(np.dtype(f"i{x.itemsize}"))
    steps = bits & np.iinfo(bits.dtype).max
    subnormal = steps < 1 << info.nmant
    signed = (steps * subnormal).astype(np.float64) * (1 - 2 * (bits < 0))
    return wide * ~subnormal + signed * 2.0 ** (info.minexp - info.nmant)
