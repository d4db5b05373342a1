"""The three products of a linear layer, whose operands are matrices or stacks of them."""

from dataclasses import replace
from functools import partial
from math import lcm
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._api.matmul import matmul, matmul_in_ranges
from .._api.quantized import Quantized
from .._backends.xla.primitive import varying_alike
from .._formats.dtypes import float_dtype
from .._formats.schemes import Scheme, as_scheme, element_of, rule_of
from .._ops.matmul import experts
from .._ops.matmul.arguments import STEP_BYTES
from .._spec import Array, DType
from ._casts import Cast, Operand, Slabs, both_ways
from ._gather import gathered
from ._recipes import Recipe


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

    def forward(
        self, x: Array, w: Array, sizes: Array | None, wants_dx: bool = False, wants_dw: bool = False
    ) -> tuple[Array, tuple[Any, Any]]:
        """With the x that the gradient of w needs, and the w for that of x."""
        recipe, w = self.recipe, gathered(w, x) if sizes is None else w
        for_dw = self._down_tokens(0, sizes, None) if wants_dw else None
        x, kept_x = self._tokens_both_ways(x, Cast(recipe.forward[0]), for_dw, sizes, self.transposed[0])
        for_dx = Cast(recipe.dgrad[1]) if wants_dx else None
        kept_w, w = both_ways(w, for_dx, Cast(recipe.forward[1]), transposed=self.transposed[1])
        return self._product(x, w, sizes, self.dtypes[2]), (kept_x, kept_w)

    def backward(self, x: Any, w: Any, sizes: Array | None, key: Array | None, dy: Array) -> tuple[Any, Any]:
        keys = (None, None) if key is None else jax.random.split(key)
        for_dx = None if w is None else Cast(self.recipe.dgrad[0], keys[0])
        for_dw = None if x is None else self._down_tokens(1, sizes, keys[1])
        along, down = self._tokens_both_ways(dy, for_dx, for_dw, sizes)
        dx = None if w is None else self._product(along, w.mT, sizes, self.dtypes[0])
        if x is None:
            return dx, None
        if sizes is not None:
            _, ranges = experts.slabs(jnp, sizes, len(dy), self._slab_height)
            return dx, matmul_in_ranges(x.mT, down, ranges, float_dtype(self.dtypes[1], "rhs")).astype(
                self.dtypes[1]
            )
        if self.transposed[1]:
            return dx, self._product(down.mT, x, None, self.dtypes[1]).mT
        return dx, self._product(x.mT, down, None, self.dtypes[1])

    def _product(self, a: Operand, b: Operand, sizes: Array | None, dtype: DType) -> Array:
        if sizes is None and not isinstance(a, Quantized) and not isinstance(b, Quantized):
            *batch, _, _ = range(a.ndim)
            numbers = ((a.ndim - 1,), (a.ndim - 2,)), (batch, batch)
            return jax.lax.dot_general(a, b.astype(a.dtype), numbers, self.precision, dtype)
        return matmul(a, b, group_sizes=sizes, dtype=dtype).astype(dtype)

    def _down_tokens(self, side: int, sizes: Array | None, key: Array | None) -> Cast:
        """The cast of one of the operands of `wgrad`."""
        scheme = self.recipe.wgrad[side]
        return Cast(
            scheme if sizes is None else scheme and _within_groups(scheme), key, self.recipe.wgrad_rotation
        )

    def _tokens_both_ways(
        self, x: Array, along: Cast | None, down: Cast | None, sizes: Array | None, transposed: bool = False
    ) -> tuple[Any, Any]:
        if sizes is None:
            return both_ways(x, along, down, transposed=transposed)
        if along and along.scheme and _joins_rows(as_scheme(along.scheme)):  # those in no group hold anything
            x = jnp.where(experts.live_rows(jnp, {experts.GROUP_SIZES: sizes}, len(x)), x, 0)
        bounds, _ = experts.slabs(jnp, sizes, len(x), self._slab_height)
        return both_ways(x, along, down, slabs=Slabs(bounds, self._slab_height))

    @property
    def _slab_height(self) -> int:
        """Whole blocks, of the schemes and the rotation, and whole steps of the product."""
        rotation, sides = self.recipe.wgrad_rotation, [STEP_BYTES]
        for scheme in map(as_scheme, filter(None, self.recipe.wgrad)):
            sides += (scheme.block and scheme.block[1]) or 1, STEP_BYTES * element_of(scheme).per_byte
        return lcm(*sides, int(rotation.block or 1) if rotation else 1)


def _within_groups(scheme: str | Scheme) -> Scheme:
    """A block that would span all the tokens takes a step of them."""
    rows, cols = as_scheme(scheme).block or (STEP_BYTES, None)
    return replace(as_scheme(scheme), block=(rows, cols or STEP_BYTES))


def _joins_rows(scheme: Scheme) -> bool:
    return scheme.block is None or scheme.block[0] != 1 or rule_of(scheme).two_levels


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(layer: Layer, x: Array, w: Array, sizes: Array | None, key: Array | None) -> Array:
    return layer.forward(x, w, sizes)[0]


def _forward(layer: Layer, x: Any, w: Any, sizes: Any, key: Any) -> tuple[Array, Any]:
    sizes, key = (a and a.value for a in (sizes, key))
    y, kept = layer.forward(x.value, w.value, sizes, x.perturbed, w.perturbed)
    return y, (*kept, sizes, key)


def _backward(layer: Layer, kept: Any, dy: Any) -> tuple[Any, ...]:
    if isinstance(dy, jax.custom_derivatives.SymbolicZero):
        return (None,) * 4
    x, w, sizes, key = kept
    return *layer.backward(x, w, sizes, key, dy), None, None


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
