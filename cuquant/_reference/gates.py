"""Gated activations."""

import math
import sys
from typing import Any

import numpy as np

from .._formats.gates import Gate
from .._spec import Array
from .floats import as_is


def _silu(xp: Any, g: Array, alpha: float) -> Array:
    return g / (1 + xp.exp(-alpha * g))


def _gelu_tanh(xp: Any, g: Array, _: float) -> Array:
    """(1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel below zero."""
    return g / (1 + xp.exp(-math.sqrt(8 / math.pi) * (g + 0.044715 * g * g * g)))


def _gelu(xp: Any, g: Array, _: float) -> Array:
    erfc = np.vectorize(math.erfc, [np.float32]) if xp is np else sys.modules["jax"].lax.erfc
    return g * (erfc(-math.sqrt(0.5) * g) / 2)


_FUNCTIONS = {"silu": _silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}


def gated(xp: Any, x: Array, gate: Gate) -> Array:
    def rounded(values: Array) -> Array:
        return as_is(xp, values.astype(x.dtype))

    halves = (x[..., ::2], x[..., 1::2]) if gate.interleaved else xp.split(x, 2, axis=-1)
    g, up = (half.astype(np.float32) for half in halves)
    if gate.limit is not None:
        g, up = xp.minimum(g, gate.limit), xp.clip(up, -gate.limit, gate.limit)
    factors = _FUNCTIONS[gate.function](xp, g, gate.alpha), up + gate.beta if gate.beta else up
    first, second = (rounded(factor).astype(np.float32) for factor in factors)
    return rounded(first * second)
