"""The stand-ins for JAX's products, against `quantize` and float64."""

import pickle
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cuquant import Rotation, Scheme, quantize
from cuquant.jax import RECIPES, Recipe, dot_general, ragged_dot

from ..support.checks import BF16, assert_same_bits, normal
from ..support.products import _assert_sums, assert_product, exact, uneven

LINEAR = ((1,), (0,)), ((), ())
linear = partial(dot_general, dimension_numbers=LINEAR)
ROTATED = Recipe(("nvfp4", "nvfp4"), (None, "int4"), ("mxfp4", "nvfp4"), Rotation(16, seed=0))
NEAREST = {name: recipe for name, recipe in RECIPES.items() if not recipe.stochastic} | {"rotated": ROTATED}


def three_products(product, x, w, dy):
    def run(x, w, dy):
        y, back = jax.vjp(product, x, w)
        return y, *back(dy)

    return jax.jit(run)(x, w, dy)


def cast(x, scheme, axis, rotation=None):
    if rotation:
        x = np.pad(x, [(0, -len(x) % rotation.block), (0, 0)])
    return quantize(x, scheme, axis=axis, rotation=rotation) if scheme else x


def error(got, want):
    got, want = exact(got), exact(want)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.sampled("jaxcpu90")
@pytest.mark.parametrize("name", NEAREST)
def test_each_product_quantizes_along_its_own_sum(in_jax, name):
    recipe, x, w, dy = NEAREST[name], uneven((150, 256)), uneven((256, 136)), uneven((150, 136))
    y, dx, dw = three_products(partial(linear, recipe=recipe), *map(in_jax.put, (x, w, dy)))
    assert y.dtype == dx.dtype == dw.dtype == BF16
    assert_product(y, cast(x, recipe.forward[0], 1), cast(w, recipe.forward[1], 0))
    assert_product(dx, cast(dy, recipe.dgrad[0], 1), cast(w, recipe.dgrad[1], 1).T)
    x, dy = (cast(a, s, 0, recipe.wgrad_rotation) for a, s in zip((x, dy), recipe.wgrad, strict=True))
    assert_product(dw, x.T, dy)


@pytest.mark.parametrize(
    ("left", "right", "numbers"),
    [
        ((3, 5, 40), (7, 40), (((2,), (1,)), ((), ()))),
        ((6, 30, 9), (30, 2, 6, 4), (((1, 0), (0, 2)), ((), ()))),
        ((9, 2, 33, 3), (3, 33, 2), (((2,), (1,)), ((3, 1), (0, 2)))),
        ((20,), (9,), (([], []), ([], []))),
    ],
)
def test_any_dimension_numbers_give_what_their_matrices_do(left, right, numbers):
    summed, batch = numbers
    x, w = uneven((1, *left), np.float32)[0], uneven((1, *right), np.float32)[0]
    dy = normal(lax.dot_general(x, w, numbers).shape, np.float32)

    def by_matrices(x, w):
        x, w = (
            jnp.moveaxis(a, (*b, *s), (*range(len(b)), *range(-len(s), 0))).reshape(
                int(np.prod([a.shape[i] for i in b])), -1, int(np.prod([a.shape[i] for i in s]))
            )
            for a, s, b in zip((x, w), summed, batch, strict=True)
        )
        return jax.vmap(linear)(x, w.mT).reshape(dy.shape)

    ours = partial(dot_general, dimension_numbers=numbers)
    for got, want in zip(*(three_products(f, x, w, dy) for f in (ours, by_matrices)), strict=True):
        assert got.shape == want.shape
        assert error(got, want) < 1e-6


@pytest.mark.parametrize(
    ("x", "w", "y"),
    [("bfloat16", "bfloat16", "float32"), ("bfloat16", "float32", None), ("float16", "float16", None)],
)
@pytest.mark.parametrize("recipe", ["fp8", "int8", "nvfp4"])
def test_results_have_the_dtypes_that_lax_gives(recipe, x, w, y):
    def types(product):
        run = partial(product, dimension_numbers=LINEAR, preferred_element_type=y)
        operands = jnp.ones((8, 32), x), jnp.ones((32, 4), w)
        return jax.eval_shape(
            three_products, jax.tree_util.Partial(run), *operands, jax.eval_shape(run, *operands)
        )

    assert types(partial(dot_general, recipe=recipe, key=jax.random.key(0))) == types(lax.dot_general)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensor"])
def test_vmap_scan_and_checkpoint_change_nothing(in_jax, recipe):
    xs, w = in_jax.put(uneven((2, 24, 128), np.float32)), in_jax.put(uneven((128, 16), np.float32))
    slope = jax.grad(lambda x, w: (jax.checkpoint(partial(linear, recipe=recipe))(x, w) ** 2).sum(), (0, 1))
    plain = jax.jit(jax.grad(lambda x, w: (linear(x, w, recipe=recipe) ** 2).sum(), (0, 1)))
    want = jax.tree.map(lambda *each: jnp.stack(each), *(plain(x, w) for x in xs))
    for got in jax.jit(jax.vmap(slope, (0, None)))(xs, w), lax.scan(lambda w, x: (w, slope(x, w)), w, xs)[1]:
        assert max(map(error, got, want)) < 1e-5


@pytest.mark.parametrize(("recipe", "share"), [("fp8", 0.52), ("fp8_tensor", 0.51), ("nvfp4", 0.29)])
def test_the_backward_pass_keeps_codes(recipe, share):
    x, w = jnp.ones((512, 256), BF16), jnp.ones((256, 384), BF16)

    def kept(function, *moving):
        back = jax.eval_shape(lambda *moving: jax.vjp(function, *moving)[1], *moving)
        return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(back))

    product = partial(linear, recipe=recipe, key=jax.random.key(0))
    assert kept(product, x, w) < share * (x.nbytes + w.nbytes)


@pytest.mark.parametrize("recipe", ["fp8", "int8"])
def test_layers_of_one_shape_may_want_different_gradients(recipe):
    x, *weights = (normal((32, 32), np.float32, seed) for seed in range(4))

    def slopes(product):
        layer = jax.checkpoint(
            product
        )  # the first layer's input is data, and the second's weights are frozen
        return jax.jit(jax.grad(lambda u, v: layer(layer(layer(x, u), weights[1]), v).sum(), (0, 1)))(
            *weights[::2]
        )

    assert max(map(error, slopes(partial(linear, recipe=recipe)), slopes(jnp.matmul))) < 0.1


def test_operands_that_are_left_alone_are_not_narrowed():
    x = jnp.full((4, 4), 1000, np.float16)
    slope = jax.grad(lambda w: (linear(x, w, recipe="int8") * 1e-8).sum())(jnp.ones((4, 4)))
    np.testing.assert_allclose(slope, 4e-5, rtol=1e-6)


def test_it_takes_the_short_forms_that_lax_takes():
    assert dot_general(ONES, ONES, ((1, 0), ((), ())), ["highest", "highest"]).shape == (4, 4)
    assert ragged_dot(ONES, jnp.ones((2, 4, 4)), jnp.uint32([1, 2**32 - 1])).all()


def test_stochastic_gradients_are_unbiased():
    """Their mean nears the product with dy as it is, where rounding to nearest keeps its error."""
    x, w, dy = (normal(shape, np.float32, i) for i, shape in enumerate([(32, 16), (16, 32), (32, 32)]))
    nvfp4, draws = RECIPES["nvfp4"], 1024

    def slopes(recipe, key):
        return jax.vjp(partial(linear, recipe=recipe, key=key), x, w)[1](dy)

    unrounded = Recipe(nvfp4.forward, (None, nvfp4.dgrad[1]), (nvfp4.wgrad[0], None), nvfp4.wgrad_rotation)
    want = jax.jit(partial(slopes, unrounded))(None)
    each = jax.jit(jax.vmap(partial(slopes, nvfp4)))(jax.random.split(jax.random.key(0), draws))
    for drawn, target in zip(each, want, strict=True):
        assert error(drawn[0], target) > 0.1
        assert error(drawn.mean(0), target) < 0.012


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_any_kind_of_key_rounds(kind):
    x, keys = jnp.array(normal((4, 64))), [jax.random.key(seed, impl=kind) for seed in (1, 2)]
    codes = jax.jit(lambda key: quantize(x, stochastic_seed=key).codes)
    assert (codes(keys[0]) != codes(keys[1])).mean() > 0.1
    assert_same_bits(codes(keys[0]), codes(jax.random.key_data(keys[0])))
    for key in lambda: keys[0], jax.random.key_data(keys[0]):
        jax.eval_shape(jax.grad(lambda x, key=key: linear(x, x.T, recipe="nvfp4", key=key).sum()), x)


@pytest.mark.sampled("jaxcpu90")
@pytest.mark.parametrize("name", NEAREST)
def test_each_group_is_a_layer_of_its_own(in_jax, name):
    recipe, sizes = NEAREST[name], np.int32([0, 131, 5, 0, 70])
    x, w, dy = uneven((210, 128)), uneven((5, 128, 136)), uneven((210, 136))
    x[206:] = dy[206:] = np.nan
    product = partial(ragged_dot, group_sizes=in_jax.put(sizes), recipe=recipe)
    y, dx, dw = map(np.asarray, three_products(product, *map(in_jax.put, (x, w, dy))))
    assert not any(zeros.any() for zeros in (y[206:], dx[206:], dw[sizes == 0]))
    x, dy, wgrad = (
        x[:206],
        dy[:206],
        [s and Scheme(s.element, s.block or (128, 128), s.scale) for s in recipe.wgrad],
    )
    for group in np.flatnonzero(sizes):
        rows = slice(sizes[:group].sum(), sizes[: group + 1].sum())
        for got, a, b in [
            (y, cast(x, recipe.forward[0], 1), cast(w, recipe.forward[1], 1)),
            (dx, cast(dy, recipe.dgrad[0], 1), cast(w, recipe.dgrad[1], 2).mT),
        ]:
            _assert_sums(got[rows], a, b, exact(a)[rows], exact(b)[group], 0)
        if name == "rotated":  # whose tensor scales are those of all the groups
            assert error(dw[group], exact(x[rows]).T @ exact(dy[rows])) < 0.2
        else:
            assert_product(dw[group], cast(x[rows], wgrad[0], 0).T, cast(dy[rows], wgrad[1], 0))


def test_empty_operands_give_zeros():
    x, w = jnp.ones((3, 0)), jnp.ones((0, 2))
    assert_same_bits(np.zeros((3, 2), np.float32), linear(x, w))
    slope = jax.grad(lambda w: ragged_dot(x.T, w, jnp.int32([0, 0])).sum())(jnp.ones((2, 3, 4)))
    assert_same_bits(np.zeros((2, 3, 4), np.float32), slope)


ONES, PAIR = jnp.ones((4, 4)), ("fp8", "fp8")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: linear(ONES, ONES, recipe="nvfp4"), ValueError, "needs key="),
        (lambda: linear(ONES, ONES, recipe="nvfp4", key=3), TypeError, "key must be"),
        (lambda: linear(ONES, ONES, recipe="nvfp4", key=ONES[0, 0]), TypeError, "key must be"),
        (lambda: linear(ONES, ONES, recipe="fp4"), ValueError, "recipe.*fp8_tensor"),
        (lambda: linear(ONES, ONES.astype(int)), TypeError, "rhs must be float"),
        (lambda: linear(ONES, ONES[:3]), TypeError, "contracting dimensions"),
        (lambda: ragged_dot(ONES, ONES[None], jnp.int32([4]), group_offset=0), ValueError, "group_offset"),
        (lambda: Recipe("fp8", PAIR, PAIR), TypeError, "forward must be a pair"),
        (lambda: Recipe(PAIR, PAIR, ("fp8", "fp9")), ValueError, "fp9"),
        (lambda: Recipe(PAIR, PAIR, PAIR, Rotation()), ValueError, "block that is a number"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_recipes_are_values():
    assert Recipe(["fp8", "fp8_block"], (Scheme(), "fp8_block"), PAIR) == RECIPES["fp8"]
    stored = pickle.dumps(partial(dot_general, recipe=RECIPES["nvfp4"]))
    assert b"._" not in stored
    assert hash(pickle.loads(stored).keywords["recipe"]) == hash(RECIPES["nvfp4"])


def test_jax_is_imported_only_when_it_is_asked_for():
    code = "import sys, cuquant; assert 'jax' not in sys.modules; cuquant.jax.dot_general"
    subprocess.run([sys.executable, "-c", code], check=True)
