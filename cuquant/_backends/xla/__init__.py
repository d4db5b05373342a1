"""JAX arrays: the kernels as part of the XLA program on an NVIDIA GPU, and elsewhere the traced reference."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._ops import Operation
from ..._ops.cast.options import SEED
from ..._reference import noise
from ..._spec import Array, Arrays, Shape, Spec
from ..base import Backend, Function
from . import primitive, sharding

_apply = jax.jit(primitive.apply, static_argnums=(0, 1, 2), inline=True)


class Xla(Backend):
    xp = jnp

    def __str__(self) -> str:
        return "JAX"

    def run(self, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
        return _results(operation, False, inputs, outs)

    def interpret(self, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
        return _results(operation, True, inputs, outs)

    def spec(self, array: Array) -> Spec:
        return Spec.dense(array.shape, array.dtype)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        return np.asarray(array)

    def peek(self, array: Array) -> np.ndarray[Any, Any] | None:
        if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
            return None
        return np.asarray(array) if all(device.platform == "cpu" for device in array.devices()) else None

    def from_numpy(self, array: np.ndarray[Any, Any], spec: Spec) -> Array:
        return jnp.array(array)

    def relaid(self, array: Array, spec: Spec) -> Array:
        return array

    def placed_as(self, new: Array, old: Array) -> Array:
        """A loop's carry must keep its type, and explicit mesh axes are part of that."""
        like = jax.typeof(old)
        return new if like.sharding.mesh.empty else sharding.placed_as(new, like)

    def counters(self, seed: Any, shape: Shape) -> Array:
        return _counters(noise.seed_words(np, seed) if isinstance(seed, int) else seed_words(seed), shape)

    def with_derivative(self, function: Function, formula: Function, *inputs: Any) -> Sequence[Array]:
        results = function(*(jax.lax.stop_gradient(a) if isinstance(a, jax.Array) else a for a in inputs))
        if not any(isinstance(a, jax.core.Tracer) for a in inputs):
            return results
        with sharding.numpy_rules():
            likes = formula(*(sharding.placed_beside(a, results[0]) for a in inputs))
        return [
            _with_slope(*primitive.varying_alike(y, sharding.placed_as(like.astype(y.dtype), jax.typeof(y))))
            for y, like in zip(results, likes, strict=True)
        ]


def _results(operation: Operation, interpret: bool, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
    if outs:
        raise TypeError("out must be None for JAX arrays, which cannot be written: use the result")
    results: Sequence[Array] = _apply(operation, interpret, tuple(inputs), *inputs.values())
    return results


@partial(jax.jit, static_argnums=1, inline=True)
def _counters(seed: Array, shape: Shape) -> Array:
    return noise.counters(jnp, seed, shape)


@partial(jax.jit, inline=True)
def seed_words(seed: Array) -> Array:
    """Of an integer, or of a key of any kind, with or without its type."""
    is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    seed = jax.random.key_data(seed) if is_key else seed
    if seed.ndim == 1 and seed.dtype == np.uint32 and (seed.size > 2 if is_key else seed.size == 4):
        return noise.folded(jnp, seed)
    SEED.check(Spec.dense(seed.shape, seed.dtype))
    return noise.seed_words(jnp, seed)


@jax.custom_jvp
def _with_slope(y: Array, like: Array) -> Array:
    return y


_with_slope.defjvp(lambda primals, tangents: (_with_slope(*primals), tangents[1]))

XLA = Xla()
