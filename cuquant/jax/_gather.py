"""Gathers fully sharded weights before they are cast.

XLA would cast each shard, and then gather codes and scales, for each of two products: four collectives, where
bfloat16 needs one.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .._spec import Array

_primitive = Primitive("cuquant_gather")


def gathered(w: Array, x: Array) -> Array:
    """`w`, cut among devices as ``x @ w`` wants it. Call this under `jit`."""
    result: Array = _primitive.bind(w, x)
    return result


def _joining(rule: str, function: Callable[..., Array]) -> Any:
    """Shardings pass through it by the rule, and its first operand gets its result's."""

    def partition(mesh: Any, inputs: Any, result: Any) -> tuple[Any, ...]:
        return mesh, function, result.sharding, (result.sharding, *(a.sharding for a in inputs[1:]))

    joined: Any = custom_partitioning(function)
    joined.def_partition(partition, sharding_rule=rule)
    return joined


_product = _joining("... m n, ... m k, ... n -> ... m n", lambda y, x, row: y)
_weights = _joining("... i j, ... m k, ... m n -> ... k n", lambda w, x, y: w)


def _beside_product(w: Array, x: Array) -> Any:
    """The result is cut as x and y are, and y is never computed."""
    y = jnp.zeros((*x.shape[:-1], w.shape[-1]), w.dtype)
    # Where cuts conflict, those of the larger array win. So one row stands for w.
    return _weights(w, x, _product(y, x, w.sum(-2)))


def _lower(context: Any, w: Any, x: Any) -> Any:
    meshes = (a.sharding.mesh for a in context.avals_in)
    if any(mesh.manual_axes for mesh in meshes) or not jax.config.values["jax_use_shardy_partitioner"]:
        return [w]
    return mlir.lower_fun(_beside_product, multiple_results=False)(context, w, x)


def _vmap(arrays: Any, axes: Any) -> tuple[Array, Any]:
    return arrays[0], axes[0]


prim_requires_devices_during_lowering.add(_primitive)
_primitive.def_abstract_eval(lambda w, x: w)
_primitive.def_impl(lambda w, x: w)
batching.primitive_batchers[_primitive] = _vmap
mlir.register_lowering(_primitive, _lower)
