"""JAX arrays: the kernels as part of the XLA program on an NVIDIA GPU, and elsewhere the traced reference."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._ops import Operation
from ..._spec import Array, Arrays, Spec
from ..base import Backend, Function
from . import primitive, sharding

_apply = jax.jit(primitive.apply, static_argnums=(0, 1, 2), inline=True)


class Xla(Backend):
    xp = jnp
    is_traced = True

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

    def compiled(self, function: Callable[..., Array], *arrays: Array, **static: Any) -> Array:
        return _jitted(function, tuple(static))(*arrays, **static)

    def key_data(self, array: Array) -> Array:
        return jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array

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


@cache
def _jitted(function: Callable[..., Array], static_names: tuple[str, ...]) -> Callable[..., Array]:
    return jax.jit(partial(function, jnp), static_argnames=static_names, inline=True)


@jax.custom_jvp
def _with_slope(y: Array, like: Array) -> Array:
    return y


_with_slope.defjvp(lambda primals, tangents: (_with_slope(*primals), tangents[1]))

XLA = Xla()
