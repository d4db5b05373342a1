"""From the `stochastic_seed` that a user gives to the operand that a cast takes."""

from typing import Any

import numpy as np

from .. import _backends
from .._backends.base import Backend
from .._checks import checked_seed
from .._ops.cast.options import COUNTERS, SEED
from .._reference import noise
from .._spec import Array, Shape, Spec

_THREEFRY_WORDS, _RBG_WORDS = 2, 4  # in JAX's two kinds of key


def as_operand(seed: int | Array, backend: Backend, shape: Shape) -> tuple[int | None, dict[str, Array]]:
    """A number for the operation, or else an input. `shape` is that of the values that are rounded."""
    if isinstance(seed, np.generic) or not hasattr(seed, "dtype"):
        seed = checked_seed(seed, SEED.name, "an integer, an array of one, a JAX key")
    elif (other := _backends.backend_of(seed, SEED.name)) is not backend:
        raise ValueError(f"stochastic_seed must be where x is, in {backend}, got an array in {other}")
    if backend.is_traced:  # the array may be stacked or sharded later, so each row must know its place
        words = noise.seed_words(np, seed) if isinstance(seed, int) else words_of(seed)
        return None, {COUNTERS.name: backend.compiled(noise.counters, words, shape=shape)}
    return (seed, {}) if isinstance(seed, int) else (None, {SEED.name: seed})


def words_of(seed: Array) -> Array:
    """The two 32-bit words of an integer array, or of a JAX key of any kind, with or without its type."""
    backend = _backends.backend_of(seed, SEED.name)
    data = backend.key_data(seed)
    return backend.compiled(_words, data, is_key=data is not seed)


def _words(xp: Any, seed: Array, is_key: bool) -> Array:
    is_long = seed.size > _THREEFRY_WORDS if is_key else seed.size == _RBG_WORDS
    if is_long and seed.ndim == 1 and seed.dtype == np.uint32:
        return noise.folded(xp, seed)
    SEED.check(Spec.dense(seed.shape, seed.dtype))
    return noise.seed_words(xp, seed)
