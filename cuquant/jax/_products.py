"""From the arguments of the products in `jax.lax` to a `Layer` of matrices."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._api.seeds import words_of
from .._formats.dtypes import float_dtype
from .._spec import Array
from ._layer import Layer
from ._recipes import Recipe, as_recipe

Key: TypeAlias = Array | Callable[[], Array] | None


def dot_general(
    lhs: Array,
    rhs: Array,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
    recipe: str | Recipe = "fp8",
    key: Key = None,
) -> Array:
    """As `jax.lax.dot_general`, with its operands quantized, and those of its gradients too.

    `lhs` counts as the activations and `rhs` as the weights. Several summed axes count as one, in the order
    given. `precision` matters only to a product of which neither operand is quantized.

    Parameters
    ----------
    recipe : str or Recipe
        A name in `RECIPES`: "fp8", "fp8_tensor", "int8", "mxfp8" or "nvfp4".
    key : JAX key or callable, optional
        For a stochastic recipe: a new key at each step, or a function that returns one at each call.

    Examples
    --------
    >>> import jax
    >>> def loss(w, x):
    ...     return cuquant.jax.dot_general(x, w, (((1,), (0,)), ((), ()))).sum()
    >>> jax.grad(loss)(jax.numpy.ones((2, 1)), jax.numpy.array([[7.0, 3.3], [-3.5, 7.0]])).round(2)
    Array([[ 3.5 ],
           [10.25]], dtype=float32)
    """
    exact = partial(
        jax.lax.dot_general,
        dimension_numbers=dimension_numbers,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    (x, w), recipe = _checked(lhs, rhs), as_recipe(recipe)
    key, like = _key_for(recipe, key), jax.eval_shape(exact, x, w)
    if not (x.size and w.size):
        return exact(x, w)
    precision = tuple(precision) if isinstance(precision, list) else precision
    layer = Layer(recipe, precision, (x.dtype, w.dtype, like.dtype))
    numbers = tuple(tuple(tuple(map(int, np.ravel(axes))) for axes in pair) for pair in dimension_numbers)
    return placed_as(like, partial(_dense, layer, numbers, like.shape), x, w, key)


def ragged_dot(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    precision: Any = None,
    preferred_element_type: Any = None,
    group_offset: Array | None = None,
    out_sharding: Any = None,
    *,
    recipe: str | Recipe = "fp8",
    key: Key = None,
) -> Array:
    """As `jax.lax.ragged_dot`, with its operands quantized, and those of its gradients too.

    `recipe` and `key` are as in `dot_general`. `precision` has no effect, and `group_offset` must be None.
    In the gradient of `rhs`, no block spans two groups.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> x, w = jnp.full((3, 1), 7.0), jnp.array([[[1.0]], [[2.0]]])
    >>> cuquant.jax.ragged_dot(x, w, jnp.array([1, 1])).round(2).ravel()
    Array([ 7., 14.,  0.], dtype=float32)
    """
    if group_offset is not None:
        raise ValueError("group_offset must be None: cut rhs and group_sizes to the groups that you want")
    exact = partial(
        jax.lax.ragged_dot,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    (x, w), sizes, recipe = _checked(lhs, rhs), jnp.asarray(group_sizes), as_recipe(recipe)
    key, like = _key_for(recipe, key), jax.eval_shape(exact, x, w, sizes)
    if not (x.size and w.size):
        return exact(x, w, sizes)
    layer = Layer(recipe, None, (x.dtype, w.dtype, like.dtype))
    return placed_as(like, partial(_ragged, layer), x, w, sizes, key)


def _checked(lhs: Array, rhs: Array) -> tuple[Array, Array]:
    x, w = jnp.asarray(lhs), jnp.asarray(rhs)
    float_dtype(x.dtype, "lhs")
    float_dtype(w.dtype, "rhs")
    return x, w


def _key_for(recipe: Recipe, key: Key) -> Array | None:
    if not recipe.stochastic:
        return None
    if key is None:
        raise ValueError(
            "this recipe rounds at random, so it needs key=: a JAX key, or a function that returns one"
        )
    key = key() if callable(key) else key
    try:  # threefry splits alike everywhere
        return jax.random.wrap_key_data(words_of(key[...]), impl="threefry2x32")
    except (AttributeError, TypeError, ValueError):
        raise TypeError(f"key must be one JAX key, or a function that returns one, got {key!r}") from None


def placed_as(like: Any, function: Callable[..., Array], *arguments: Any) -> Array:
    """Explicit mesh axes give the result the sharding that `jax.lax` would. XLA shards the steps to it."""
    mesh = like.sharding and like.sharding.mesh
    if mesh and mesh.explicit_axes and not mesh.manual_axes:  # beside those, no axis can be automatic
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=like.sharding)
    return function(*arguments)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _dense(layer: Layer, numbers: Any, shape: Sequence[int], x: Array, w: Array, key: Array | None) -> Array:
    summed, batch = numbers
    (x, x_transposed), (turned, turned_transposed) = map(_as_matrices, (x, w), summed, batch)
    layer = layer._replace(transposed=(x_transposed, not turned_transposed))
    return layer(x, turned.mT, None, key).reshape(shape)


@partial(jax.jit, static_argnums=0)
def _ragged(layer: Layer, x: Array, w: Array, sizes: Array, key: Array | None) -> Array:
    most = min(len(x), jnp.iinfo(sizes.dtype).max)
    return layer(x, w, sizes.clip(0, most).astype(np.int32), key)


def _as_matrices(array: Array, summed: Sequence[int], batch: Sequence[int]) -> tuple[Array, bool]:
    """As (*batch, free, summed), and whether that is contiguous down its columns."""
    free = [axis for axis in range(array.ndim) if axis not in (*summed, *batch)]
    transposed = max(free, default=-1) > max(summed, default=-1)
    rows, cols = (summed, free) if transposed else (free, summed)
    sizes = [prod(array.shape[axis] for axis in axes) for axes in (*zip(batch), rows, cols)]
    matrices = array.transpose(*batch, *rows, *cols).reshape(sizes)
    return matrices.mT if transposed else matrices, transposed
