"""Gated activations."""

from typing import Any

import numpy as np

from .._formats.gates import Gate
from .._spec import Array
from .floats import as_is


def _silu(xp: Any, gate: Array) -> Array:
    return gate / (1 + xp.exp(-gate))


_FUNCTIONS = {"silu": _silu}


def gated(xp: Any, x: Array, gate: Gate) -> Array:
    first, up = (half.astype(np.float32) for half in xp.split(x, 2, axis=-1))
    activated = as_is(xp, _FUNCTIONS[gate.function](xp, first).astype(x.dtype))
    return as_is(xp, (activated.astype(np.float32) * up).astype(x.dtype))
