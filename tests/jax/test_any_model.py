"""`quantize_params` and `with_quantized`, held to the same function on the dequantized weights."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import cuquant
from cuquant import Folded
from cuquant.jax import _running, quantize_params, with_quantized

from ..support.checks import normal
from .common import array, assert_only_matmul, dequantized, einsum, equations, layers, operations, schemes_in
from .test_training import error

pytestmark = pytest.mark.usefixtures("on_cpu")


def check(function, params, *arguments, scheme="int8_row", bound=1e-5):
    """Every product is ours, and gives what the dequantized weights give."""
    small = quantize_params(function, params, *arguments, scheme=scheme)
    run = with_quantized(function, activations=None)
    assert_only_matmul(run, small, *arguments)
    restored = dequantized(small)
    for weight, original in zip(*map(jax.tree.leaves, (restored, params)), strict=True):
        assert (weight.shape, weight.dtype) == (original.shape, original.dtype)
        assert error(weight, original) < 0.15
    got, want = jax.jit(run)(small, *arguments), jax.jit(function)(restored, *arguments)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert error(got, want) < bound
    return small


SIZES = jnp.array([3, 0, 4])
# The function, the shapes of its weight and its input, and that of the matrices if it is Folded.
PRODUCTS = {
    "in, out": (lambda w, x: x @ w, (32, 24), (2, 5, 32), None),
    "out, in": (lambda w, x: x @ w.T, (24, 32), (5, 32), None),
    "on the left": (lambda w, x: jax.vmap(lambda x: w @ x)(x), (24, 32), (5, 32), None),
    "a vector": (lambda w, x: w @ x, (24, 32), (32,), None),
    "split into heads": (einsum("ihd,bti->bthd"), (32, 3, 8), (2, 5, 32), (24, 32)),
    "joined from heads": (einsum("hdo,bthd->bto"), (4, 8, 24), (2, 5, 4, 8), (24, 32)),
    "heads in another order": (einsum("hod,bdth->obt"), (4, 24, 8), (2, 8, 5, 4), (24, 32)),
    "heads first": (einsum("chid,bi->cbhd"), (3, 2, 32, 4), (5, 32), (24, 32)),
    "batched": (einsum("eio,bei->beo"), (3, 32, 24), (5, 3, 32), None),
    "batched in the middle": (einsum("ihd,bhi->bhd"), (32, 3, 24), (5, 3, 32), (3, 24, 32)),
    "flat": (lambda w, x: x @ w.reshape(24, 32).T, (768,), (5, 32), (24, 32)),
    "regrouped": (
        lambda w, x: x @ w.reshape(4, 8, 24).transpose(1, 0, 2).reshape(32, 24),
        (2, 384),
        (5, 32),
        (24, 32),
    ),
    "axes of one": (lambda w, x: x @ w[0, :, 0][None], (1, 32, 1, 24), (1, 5, 32), (1, 24, 32)),
    "turned by a broadcast": (
        lambda w, x: x @ jax.lax.broadcast_in_dim(w, (1, 32, 32), (2, 1))[0],
        (32, 32),
        (5, 32),
        None,
    ),
    "marked": (
        lambda w, x: x @ checkpoint_name(jax.lax.stop_gradient(jnp.array(w)), "w"),
        (32, 24),
        (5, 32),
        None,
    ),
    "out of a jit": (lambda w, x: x @ jax.jit(jnp.transpose)(w), (24, 32), (5, 32), None),
    "out of a checkpoint": (
        lambda w, x: jnp.matmul(*jax.checkpoint(lambda x, w: (x + 1, w))(x, w)),
        (32, 24),
        (5, 32),
        None,
    ),
    "scanned": (layers, (3, 32, 32), (5, 32), None),
    "scanned backwards": (partial(layers, reverse=True, unroll=2), (3, 32, 32), (5, 32), None),
    "scanned once": (layers, (1, 32, 32), (5, 32), None),
    "scanned along axis 1": (lambda w, x: layers(w.swapaxes(0, 1), x), (32, 3, 32), (5, 32), (3, 32, 32)),
    "scans in a scan": (
        lambda w, x: jax.lax.scan(lambda x, w: (layers(w, x), None), x, w.reshape(2, 3, 32, 32))[0],
        (6, 32, 32),
        (5, 32),
        (2, 3, 32, 32),
    ),
    "shared by a scan's steps": (lambda w, x: jax.lax.map(lambda x: x @ w, x), (32, 24), (3, 5, 32), None),
    "indexed": (lambda w, x: x @ w[2] @ w[-3], (3, 32, 32), (5, 32), None),
    "indexed by a byte": (
        lambda w, x: x @ jax.lax.dynamic_index_in_dim(w, jnp.uint8(200), keepdims=False),
        (300, 32, 2),
        (5, 32),
        None,
    ),
    "unstacked": (lambda w, x: sum(x @ each for each in jnp.unstack(w)), (3, 32, 24), (5, 32), None),
    "in fori_loop": (
        lambda w, x: jax.lax.fori_loop(0, SIZES[0], lambda i, x: x @ w[i], x),
        (3, 32, 32),
        (5, 32),
        None,
    ),
    "in cond": (lambda w, x: jax.lax.cond(x[0, 0] < 9, lambda: x @ w, lambda: -x), (32, 32), (5, 32), None),
    "ragged": (lambda w, x: jax.lax.ragged_dot(x, w, SIZES), (3, 32, 24), (9, 32), None),
    "ragged, of one expert": (
        lambda w, x: jax.lax.ragged_dot(x, w.mT, SIZES[:1]),
        (1, 24, 32),
        (9, 32),
        None,
    ),
    "ragged and scanned": (
        lambda w, x: jax.lax.map(lambda w: jax.lax.ragged_dot(x, w, SIZES), w),
        (2, 3, 32, 24),
        (9, 32),
        None,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_found_and_becomes_matmul(name):
    function, weight_shape, x_shape, matrices = PRODUCTS[name]
    small = check(function, array(*weight_shape), array(*x_shape))
    assert small.shape == weight_shape
    assert (small.matrices.shape if isinstance(small, Folded) else None) == matrices


@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_tensor", "mxfp4", "nvfp4", "uint4"])
def test_each_matrix_of_a_stack_is_quantized_along_its_inputs(scheme):
    def function(w, x):
        return jax.lax.map(lambda w: jnp.einsum("bhd,hdo->bo", x, w), w)

    w = array(2, 5, 32, 40) * jnp.array([1, 64]).reshape(2, 1, 1, 1)
    small = check(function, w, array(3, 5, 32), scheme=scheme)
    for layer, original in zip(cuquant.dequantize(small), w, strict=True):
        assert (
            layer.reshape(160, 40) == cuquant.fake_quantize(original.reshape(160, 40), scheme, axis=0)
        ).all()


def test_a_cast_gives_the_product_its_dtype():
    def function(w, x):
        return jnp.dot(x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), preferred_element_type=jnp.float32)

    check(function, array(32, 24), array(5, 32), bound=0.004)


OTHER_USES = {
    "arithmetic": lambda w, x: w.T * 2,
    "the other axis": lambda w, x: x[:, :24] @ w.T,
    "another weight": lambda w, x: w.T @ w,
    "a slice": lambda w, x: x @ w[:, 3:9],
    "a number": lambda w, x: jnp.dot(2.0, w),
    "a row": lambda w, x: w[5] + w[SIZES[0]],
    "a reshape that mixes rows": lambda w, x: x[:, :24] @ w.reshape(24, 32),
    "a cast and back": lambda w, x: w - w.astype(jnp.bfloat16).astype(w.dtype),
    "a repeat": lambda w, x: jnp.broadcast_to(w, (2, 32, 24)),
    "integers": lambda w, x: (8 * w).astype(int) + w.astype(int),
    "a result": lambda w, x: w.reshape(4, 8, 24).swapaxes(0, 1).astype(jnp.float16),
    "a carry": lambda w, x: jax.lax.scan(lambda w, _: (w + 1, None), w, length=2)[0],
    "a scan over rows": lambda w, x: jax.lax.map(lambda row: row * x[0, :24], w),
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_gets_the_dequantized_values(name):
    x, other_use = array(5, 32), OTHER_USES[name]
    small = quantize_params(lambda w, x: (x @ w, other_use(w, x)), array(32, 24), x, scheme="int4")
    np.testing.assert_allclose(
        with_quantized(other_use)(small, x), other_use(dequantized(small), x), atol=1e-6
    )


LOOKUPS = {
    "fill": partial(jnp.take, axis=0, mode="fill"),
    "clip": partial(jnp.take, axis=0, mode="clip"),
    "one token": lambda table, tokens: table[tokens[1, 0]],
    "a token at a time": lambda table, tokens: jax.vmap(lambda token: table[token])(tokens.ravel()),
}


@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_tensor", "nvfp4", "uint4"])
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_tied_table_is_dequantized_only_in_the_rows_that_are_taken(scheme, lookup):
    def function(table, tokens):
        rows = LOOKUPS[lookup](table, tokens)
        return rows, rows @ table.T

    tokens = jnp.array([[0, 299, -2], [130, 300, 7]])
    small = quantize_params(function, array(300, 32), tokens, scheme=scheme)
    run = with_quantized(function, activations=None)
    for got, want in zip(jax.jit(run)(small, tokens), function(dequantized(small), tokens), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    results = [each.aval for e in equations(jax.make_jaxpr(run)(small, tokens).jaxpr) for each in e.outvars]
    assert not [each for each in results if each.shape == (300, 32) and each.dtype == jnp.float32]


def test_one_tokens_embedding_counts_as_activations():
    def function(params, token):
        return params["w"] @ params["table"][token]

    small = check(function, {"table": array(9, 32), "w": array(24, 32)}, jnp.int32(3))
    assert schemes_in(small) == ["", "int8"]


@pytest.mark.parametrize(
    ("weights", "activations", "rounded"),
    [
        ("fp8_block", "auto", "fp8"),
        ("int8_row", "auto", "int8"),
        ("int4", "auto", None),
        ("int4", "mxfp8", "mxfp8"),
    ],
)
def test_activations_are_rounded_and_that_counts_as_the_identity(weights, activations, rounded):
    x, small = (
        array(5, 256),
        quantize_params(lambda w, x: x @ w, array(256, 24), array(5, 256), scheme=weights),
    )
    run = with_quantized(lambda w, x: jnp.sin(x @ w).sum(), activations=activations)

    def expected(x):
        return jnp.sin((cuquant.fake_quantize(x, rounded) if rounded else x) @ dequantized(small)).sum()

    assert np.isclose(run(small, x), expected(x), atol=1e-5)
    assert error(jax.grad(run, 1)(small, x), jax.grad(expected)(x)) < 0.004
    assert error(jax.jacfwd(run, 1)(small, x), jax.grad(expected)(x)) < 0.004


@jax.custom_vjp
def reversing(x, w, gain):
    return gain * (x @ w)


reversing.defvjp(
    lambda x, w, gain: (reversing(x, w, gain), (x, w, gain)),
    lambda kept, dy: (-kept[2] * dy @ kept[1].T, kept[0].T @ dy, 3 * dy.sum()),
)


@jax.custom_jvp
def doubling(x, w, gain):
    return gain * (x @ w)


doubling.defjvp(lambda at, along: (doubling(*at), 2 * along[0] @ at[1] + at[0] @ along[1] + along[2]))


@pytest.mark.parametrize("layer", [reversing, doubling, jax.checkpoint(lambda x, w, gain: gain * (x @ w))])
def test_derivatives_follow_the_functions_own_rules(layer):
    def loss(params, x):
        return jnp.sum(jax.lax.scan(lambda x, w: (layer(x, w, params["gain"]), None), x, params["w"])[0] ** 2)

    x = array(5, 32)
    small = check(loss, {"w": array(2, 32, 32), "gain": jnp.float32(1.5)}, x)
    got, got_x = jax.jit(jax.grad(with_quantized(loss), (0, 1), allow_int=True))(small, x)
    want, want_x = jax.grad(loss, (0, 1))(dequantized(small), x)
    assert error(got_x, want_x) < 0.03
    assert np.isclose(got["gain"], want["gain"], rtol=0.05)
    assert not got["w"].scales.any()


@pytest.mark.parametrize("scheme", ["fp8_block", "nvfp4"])
def test_a_scan_reads_each_matrix_where_it_lies(on_cpu, in_jax, scheme):
    w, x = in_jax.put(np.asarray(array(3, 128, 128))), in_jax.put(normal((2, 3, 128)))
    small = quantize_params(layers, w.astype(x.dtype), x, scheme=scheme)
    with mock.patch.object(_running, "_has_ampere_or_later", return_value=False):
        want = jax.jit(with_quantized(layers))(small, x)
    with mock.patch.object(_running, "_has_ampere_or_later", return_value=True):
        run = with_quantized(layers)
        assert not operations(run, small, x).keys() & {"dynamic_slice", "gather", "Dequantize"}
        assert error(jax.jit(run)(small, x), want) < 0.004
        assert error(jax.jit(jax.vmap(run, (None, 0)))(small, x), want) < 0.004


def test_the_backward_pass_of_a_scan_keeps_no_copy_of_the_weights():
    x = array(5, 64)
    small = quantize_params(layers, array(3, 64, 64), x, scheme="int8_row")
    program = jax.make_jaxpr(jax.grad(lambda x, small: with_quantized(layers)(small, x).sum()))(x, small)
    scans = [e for e in equations(program.jaxpr) if e.primitive.name == "scan"]
    assert len(scans) >= 2
    assert all(each.aval.dtype != jnp.int8 for e in scans for each in e.outvars)


def test_other_leaves_arguments_and_results_pass_as_they_are():
    def function(params, x, training, *, name="y"):
        assert (type(training), type(params["depth"])) == (bool, int)
        hidden = params["act"](x @ params["w"]) * params["gain"] @ params["column"]
        return {name: hidden + (params["a"] @ params["b"]).sum() + x @ params["ids"], "note": "done"}

    params = {
        "w": array(32, 24),
        "gain": array(24),
        "column": array(24, 1),
        "a": array(8, 4),
        "b": array(4, 8),
    }
    params |= {
        "ids": jnp.ones((32, 2), int),
        "unused": array(8, 8),
        "act": jnp.tanh,
        "depth": 2,
        "none": None,
    }
    small = quantize_params(function, params, jax.ShapeDtypeStruct((5, 32), "float32"), False)
    assert [name for name in params if small[name] is not params[name]] == ["w"]
    result = with_quantized(function)(small, array(5, 32), False, name="z")
    assert result["note"] == "done"
    assert error(result["z"], function(params, array(5, 32), False)["y"]) < 0.01
