"""Inside Flax's layers."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

from cuquant.jax import dot_general

from ..support.checks import normal
from .test_training import error

X = jnp.array(normal((2, 24, 64), "float32"))
BOUNDS = pytest.mark.parametrize(("recipe", "least", "most"), [("fp8", 0.01, 0.08), ("nvfp4", 0.05, 0.3)])


@BOUNDS
def test_nnx(recipe, least, most):
    def slope(product):
        layer = nnx.Linear(64, 48, dot_general=product, rngs=nnx.Rngs(0))
        return nnx.jit(nnx.grad(lambda layer: (layer(X) ** 2).sum()))(layer).kernel[...]

    ours = partial(dot_general, recipe=recipe, key=jax.random.key(1))
    assert least < error(slope(ours), slope(jax.lax.dot_general)) < most


def test_an_nnx_stream_gives_each_step_its_own_noise():
    rngs = nnx.Rngs(0)
    product = nnx.data(jax.tree_util.Partial(partial(dot_general, recipe="nvfp4"), key=rngs.default.fork()))
    layer = nnx.Linear(64, 16, dot_general=product, rngs=rngs)
    step = nnx.jit(nnx.grad(lambda layer: (layer(X) * X[..., :16]).sum()))
    assert 0.05 < error(step(layer).kernel[...], step(layer).kernel[...]) < 0.4


@BOUNDS
def test_linen(recipe, least, most):
    class Heads(linen.Module):
        recipe: str | None

        @linen.compact
        def __call__(self, x):
            ours = partial(dot_general, recipe=self.recipe, key=partial(self.make_rng, "rounding"))
            return linen.DenseGeneral((3, 16), dot_general=self.recipe and ours)(x)

    weights = jax.jit(Heads(None).init)(jax.random.key(0), X)

    def slope(recipe):
        def loss(weights):
            return (Heads(recipe).apply(weights, X, rngs={"rounding": jax.random.key(1)}) ** 2).sum()

        return jax.jit(jax.grad(loss))(weights)["params"]["DenseGeneral_0"]["kernel"]

    assert least < error(slope(recipe), slope(None)) < most
