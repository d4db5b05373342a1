"""Experts' products under JAX's transformations, and on 8 simulated devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from cuquant import matmul

from ..support import targets
from ..support.checks import normal
from ..support.products import assert_groups, assert_masked, exact, mT, operand
from .test_jax_matmul import sharded
from .test_sharding import mesh, mesh_of, run  # noqa: F401

SIZES = np.int32([5, 0, 9, -3, 1, 11, 0, 2])


def grouped(x, w, sizes, bias):
    return matmul(x, mT(w), bias=bias, group_sizes=sizes)


def masked(x, w, counts, bias):
    return matmul(x, mT(w), bias=bias, masked_m=counts)


@pytest.mark.parametrize("axes", [(0, None, 0, None), (None, 0, None, 0), (None, None, 0, None)], ids=str)
@pytest.mark.parametrize(
    ("layer", "rows", "check"), [(grouped, (12,), assert_groups), (masked, (3, 6), assert_masked)]
)
def test_vmap_is_a_loop(in_jax, layer, rows, check, axes):
    stacks = [operand(in_jax, (2, *rows, 128), None), operand(in_jax, (2, 3, 8, 128), "int4")]
    stacks += [in_jax.put(np.int32([[1, 6, 3], [5, 0, 4]])), in_jax.put(normal((2, 3, 8)))]
    mapped = jax.vmap(layer, axes)(*(s if axis == 0 else s[0] for s, axis in zip(stacks, axes, strict=True)))
    for i in range(2):
        x, w, counts, bias = (s[i * (axis == 0)] for s, axis in zip(stacks, axes, strict=True))
        check(mapped[i], x, w.mT, np.asarray(counts), np.asarray(bias))


def test_vmap_does_not_copy_the_experts():
    w, arguments = jnp.ones((8, 256, 256)), (jnp.ones((16, 4, 256)), jnp.ones((16, 8), np.int32))
    jaxpr = jax.make_jaxpr(jax.vmap(lambda x, sizes, w: grouped(x, w, sizes, None), (0, 0, None)))(
        *arguments, w
    )
    assert "[16,8,256,256]" not in str(jaxpr)


def assert_gradients(ours, plain, *arguments):
    def gradients(function):
        y, backward = jax.vjp(function, *arguments)
        return backward(normal(y.shape, y.dtype, 2))

    for want, got in zip(gradients(plain), jax.jit(lambda: gradients(ours))(), strict=True):
        assert got.shape == want.shape
        assert np.linalg.norm(got - want) < 4e-3 * np.linalg.norm(want)


@pytest.mark.parametrize("bias_shape", [(24,), (8, 24)], ids=str)
def test_frozen_experts_have_gradients_in_the_rows_and_the_bias(in_jax, bias_shape):
    w, owners = operand(in_jax, (8, 24, 64), "mxfp4"), np.repeat(range(8), SIZES.clip(0))

    def plain(x, bias):
        y = jnp.einsum("mk,mnk->mn", x[:28], exact(w)[owners].astype(np.float32), precision="highest")
        return jnp.pad(y + jnp.broadcast_to(bias, (8, 24))[owners], ((0, 4), (0, 0)))

    arguments = (in_jax.put(normal(shape, np.float32)) for shape in ((32, 64), bias_shape))
    assert_gradients(lambda x, bias: grouped(x, w, in_jax.put(SIZES), bias), plain, *arguments)


def test_dead_rows_reach_no_gradient(in_jax):
    counts, x = np.int32([2, 0, 5]), normal((3, 5, 32), np.float32)
    live = (np.arange(5) < counts[:, None])[..., None]

    def plain(x, w, bias):
        return jnp.where(
            live, jnp.matmul(jnp.where(live, x, 0), w.mT, precision="highest") + bias[:, None], 0
        )

    arguments = np.where(live, x, np.nan), normal((3, 8, 32), np.float32), normal((3, 8), np.float32)
    assert_gradients(lambda x, w, b: masked(x, w, in_jax.put(counts), b), plain, *map(in_jax.put, arguments))


@pytest.mark.parametrize("layer", [grouped, masked])
def test_gradients_ignore_strict_promotion(layer):
    x, w = jnp.ones((2, 4, 8) if layer is masked else (4, 8)), jnp.ones((2, 8, 8))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        dx, bias = jax.grad(lambda x, b: layer(x, w, jnp.int32([1, 3]), b).sum(), (0, 1))(x, w[:, 0])
    assert (dx.sum(), bias[:, 0].tolist()) == (4 * 64, [1, 3])


def test_sizes_and_bias_may_be_sharded_with_their_experts(mesh):  # noqa: F811
    x, w, bias = (normal(shape, np.float32) for shape in ((32, 64), (8, 16, 64), (8, 16)))
    slope = jax.grad(lambda *arguments: grouped(*arguments).sum(), 3)
    with jax.set_mesh(mesh):
        got, _ = run(slope, mesh, (x, P()), (w, P("a")), (SIZES, P("a")), (bias, P("a")))
    np.testing.assert_array_equal(got, SIZES.clip(0)[:, None].repeat(16, 1))


def test_plain_groups_say_that_their_experts_have_no_derivative():
    with pytest.raises(TypeError, match="no derivative in b under group_sizes"):
        jax.grad(lambda w: grouped(jnp.ones((4, 8)), w, jnp.int32([1, 3]), None).sum())(jnp.ones((2, 8, 8)))


@pytest.mark.sampled("explicit")
@pytest.mark.parametrize("schemes", [("fp8", "fp8_block"), (None, "nvfp4")], ids=str)
@pytest.mark.parametrize(
    ("a", "b", "result", "traffic"),
    [
        (P(), P("a"), P(), ["all-reduce"]),
        (P("b"), P("a"), P("b"), ["all-reduce"]),
        (P("a"), P(None, "b"), P("a", "b"), []),
        (P(None, "b"), P(None, None, "b"), P(), ["all-reduce"]),
        (P(None, "b"), P("a", None, "b"), P(), ["all-reduce"] * 2),
    ],
    ids=["experts", "rows and experts", "rows and columns", "the sum", "the sum and experts"],
)
def test_groups_shards_stay_where_they_are(mesh, schemes, a, b, result, traffic):  # noqa: F811
    host, bias = targets.get("numpy"), normal((8, 512))
    x, w = operand(host, (32, 512), schemes[0]), operand(host, (8, 512, 512), schemes[1])
    y, took = sharded(grouped, mesh, (x, a), (w, b), (SIZES, P()), (bias, P()))
    assert_groups(y, x, w.mT, SIZES, bias)
    assert took == traffic
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, result), 2)


def test_experts_stay_when_the_rows_are_cut_along_the_same_axis(mesh):  # noqa: F811
    x, w = normal((32, 128)), operand(targets.get("numpy"), (8, 16, 128), "int4")
    y, took = sharded(grouped, mesh, (x, P("a")), (w, P("a")), (SIZES, P()), (None, P()))
    assert_groups(y, x, w.mT, SIZES)
    assert took == ["all-gather", "all-reduce"]


@pytest.mark.parametrize("rows", [None, "b"])
def test_masked_shards_need_no_traffic(mesh, rows):  # noqa: F811
    host, bias = targets.get("numpy"), normal((8, 16))
    x, w = operand(host, (8, 12, 128), "fp8"), operand(host, (8, 16, 128), "fp8")
    y, took = sharded(masked, mesh, (x, P("a", rows)), (w, P("a")), (SIZES, P("a")), (bias, P("a")))
    assert_masked(y, x, w.mT, SIZES, bias)
    assert not took
