"""The three products of a linear layer, whose operands are matrices or stacks of them."""

from dataclasses import replace
from functools import partial
from math import lcm
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._api.matmul import matmul
from .._api.products import multiply_in_ranges
from .._api.quantized import Quantized
from .._backends.xla.primitive import varying_alike
from .._formats.dtypes import float_dtype
from .._formats.schemes import Scheme, as_scheme, element_of, tensor_scale_name
from .._ops.matmul.arguments import STEP_BYTES
from .._reference import experts
from .._spec import Array, DType
from ._casts import Operand, Quantizer, Slabs, both_ways
from ._gather import gathered
from ._recipes import Recipe

_BLOCK_TOKENS = 128  # of a block that would span all the groups


class Layer(NamedTuple):
    """`y = x @ w`. With `sizes`, each group of the rows of x has one of the matrices of w."""

    recipe: Recipe
    precision: Any
    dtypes: tuple[DType, DType, DType]  # of x, w and y
    transposed: tuple[bool, bool] = False, False  # whether x and w are contiguous down their columns

    def __call__(self, x: Array, w: Array, sizes: Array | None, key: Array | None) -> Array:
        # Under shard_map, this gives each gradient the sum over the devices that share its operand.
        x, w, *_ = varying_alike(x, w, *(a for a in (sizes, key) if a is not None))
        y: Array = _differentiable(self, x, w, sizes, key)
        return y

    def forward(self, x: Array, w: Array, sizes: Array | None, keeps: bool) -> tuple[Array, Any, Any]:
        """If it `keeps` them: with the x that the gradient of w needs, and the w for that of x."""
        if sizes is None:
            w = gathered(w, x)
        (of_x, of_w), (x_transposed, w_transposed) = self.recipe.forward, self.transposed
        for_dw, for_dx = (
            (self._down_tokens(0, sizes), Quantizer(self.recipe.dgrad[1])) if keeps else (None, None)
        )
        x, kept_x = self._tokens_both_ways(x, Quantizer(of_x), for_dw, sizes, x_transposed)
        kept_w, w = both_ways(w, for_dx, Quantizer(of_w), transposed=w_transposed)
        return self._product(x, w, self.dtypes[2], sizes), kept_x, kept_w

    def backward(
        self, x: Operand, w: Operand, sizes: Array | None, key: Array | None, dy: Array
    ) -> tuple[Array, Array]:
        keys = (None, None) if key is None else jax.random.split(key)
        casts = Quantizer(self.recipe.dgrad[0], keys[0]), self._down_tokens(1, sizes, keys[1])
        along, down = self._tokens_both_ways(dy, *casts, sizes)
        dx, dtype = self._product(along, w.mT, self.dtypes[0], sizes), self.dtypes[1]
        if sizes is not None:
            _, ranges = experts.slabs(jnp, sizes, len(dy), self._slab_height)
            return dx, multiply_in_ranges(x.mT, down, ranges, float_dtype(dtype, "rhs")).astype(dtype)
        if self.transposed[1]:
            return dx, self._product(down.mT, x, dtype).mT
        return dx, self._product(x.mT, down, dtype)

    def _product(self, a: Operand, b: Operand, dtype: DType, sizes: Array | None = None) -> Array:
        if sizes is not None or isinstance(a, Quantized) or isinstance(b, Quantized):
            return matmul(a, b, group_sizes=sizes, dtype=dtype).astype(dtype)
        *batch, rows, cols = range(a.ndim)
        numbers, both = (((cols,), (rows,)), (batch, batch)), jnp.promote_types(a.dtype, b.dtype)
        wide = jnp.promote_types(both, dtype)
        return jax.lax.dot_general(a.astype(both), b.astype(both), numbers, self.precision, wide).astype(
            dtype
        )

    def _down_tokens(self, side: int, sizes: Array | None, key: Array | None = None) -> Quantizer:
        """The cast of one of the operands of `wgrad`."""
        scheme = self.recipe.wgrad[side]
        scheme = _within_groups(scheme) if scheme and sizes is not None else scheme
        return Quantizer(scheme, key, self.recipe.wgrad_rotation)

    def _tokens_both_ways(
        self,
        x: Array,
        along: Quantizer,
        down: Quantizer | None,
        sizes: Array | None,
        transposed: bool = False,
    ) -> tuple[Any, Any]:
        if sizes is None:
            return both_ways(x, along, down, transposed=transposed)
        if any(
            cast and cast.scheme and _spans_groups(as_scheme(cast.scheme), cast is along)
            for cast in (along, down)
        ):
            # The rows in no group hold anything.
            x = jnp.where(experts.in_a_group(jnp, experts.bounds_of(jnp, sizes, len(x)), len(x)), x, 0)
        bounds, _ = experts.slabs(jnp, sizes, len(x), self._slab_height)
        return both_ways(x, along, down, slabs=Slabs(bounds, self._slab_height))

    @property
    def _slab_height(self) -> int:
        """Whole blocks, of the schemes and the rotation, and whole steps of the product."""
        rotation, sides = self.recipe.wgrad_rotation, [_BLOCK_TOKENS]
        for scheme in map(as_scheme, filter(None, self.recipe.wgrad)):
            sides += (scheme.block and scheme.block[1]) or 1, STEP_BYTES * element_of(scheme).per_byte
        return lcm(*sides, int(rotation.block or 1) if rotation else 1)


def _within_groups(scheme: str | Scheme) -> Scheme:
    rows, cols = as_scheme(scheme).block or (_BLOCK_TOKENS, None)
    return replace(as_scheme(scheme), block=(rows, cols or _BLOCK_TOKENS))


def _spans_groups(scheme: Scheme, along_rows: bool) -> bool:
    """Whether some scale depends on the rows of several groups."""
    if scheme.block is None:
        return along_rows
    return tensor_scale_name(scheme) is not None or (along_rows and scheme.block[0] != 1)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(layer: Layer, x: Array, w: Array, sizes: Array | None, key: Array | None) -> Array:
    return layer.forward(x, w, sizes, keeps=False)[0]


# What is kept must not depend on which gradients are wanted: calls that share a trace share its structure.
def _forward(layer: Layer, x: Array, w: Array, sizes: Array | None, key: Array | None) -> tuple[Array, Any]:
    y, *kept = layer.forward(x, w, sizes, keeps=True)
    return y, (*kept, sizes, key)


def _backward(layer: Layer, kept: Any, dy: Array) -> tuple[Any, ...]:
    x, w, sizes, key = kept
    return *layer.backward(x, w, sizes, key, dy), None, None


_differentiable.defvjp(_forward, _backward)
