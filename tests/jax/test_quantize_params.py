"""The options of `quantize_params`, the leaves that it takes and gives, and what it refuses."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cuquant
from cuquant.jax import quantize_params, with_quantized

from .common import (
    array,
    assert_only_matmul,
    dequantized,
    einsum,
    schemes_in,
)
from .test_training import error

pytestmark = pytest.mark.usefixtures("on_cpu")


def chain(params, x):
    for layer in params["layers"]:
        x = x @ layer["up"] @ layer["down"]
    return x @ params["head"]


CHAIN = {
    "layers": [{"up": array(32, 48, seed=i), "down": array(48, 32, seed=i + 2)} for i in range(2)],
    "head": array(32, 8),
}


def test_skipped_weights_can_take_another_scheme():
    x = array(5, 32)
    first = quantize_params(chain, CHAIN, x, scheme="int4", skip=["head", "layers.*.up"])
    assert schemes_in(first) == ["", "int4", "", "int4", ""]
    second = quantize_params(chain, first, x, scheme="int8_row", skip="0.up")
    assert schemes_in(second) == ["int8", "int4", "", "int4", "int8"]
    assert error(with_quantized(chain, activations=None)(second, x), chain(dequantized(second), x)) < 1e-5


def test_it_takes_numpy_arrays_shapes_and_weights_quantized_by_hand():
    x, on_host = array(5, 32), jax.tree.map(np.asarray, CHAIN)
    small = quantize_params(chain, on_host, x)
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(small))
    outline = jax.eval_shape(lambda params: quantize_params(chain, params, x), CHAIN)
    assert jax.tree.structure(outline) == jax.tree.structure(small)
    small["head"] = cuquant.quantize(on_host["head"], "int8", axis=0, rotation=cuquant.Rotation(32, seed=1))
    assert_only_matmul(with_quantized(chain), small, x)
    assert error(with_quantized(chain)(small, x), chain(CHAIN, x)) < 0.12
    assert with_quantized(chain)(small, x[:0]).shape == (0, 8)


def test_a_folded_weight_can_be_mapped_pickled_and_moved():
    function, x = einsum("ihd,bi->bhd"), array(5, 32)
    stack = jax.vmap(lambda w: quantize_params(function, w, x, scheme="nvfp4"))(array(2, 32, 3, 8))
    assert (stack.shape, stack.ndim, stack.size, stack.nbytes) == ((2, 32, 3, 8), 4, 1536, 872)
    assert "(2, 32, 3, 8), as matrices of (2, 24, 32)" in stack._repr_html_()
    assert jax.tree.map(lambda _: 0, stack)._repr_html_() is None
    again = pickle.loads(pickle.dumps(stack.to(np)))
    got = jax.lax.map(lambda w: with_quantized(function)(w, x), again)
    assert error(got, jax.vmap(function, (0, None))(cuquant.dequantize(stack), x)) < 1e-5
    with pytest.raises(ValueError, match=r"must end in the shape \(24, 32\), got \(2, 8, 32\)"):
        cuquant.dequantize(jax.tree.map(lambda a: a[:, :8] if a.ndim > 1 else a, stack))


def test_calibration_gives_each_matrix_its_own_inputs():
    def function(params, x):
        def layer(x, w):
            return jnp.roll(x, 7, -1), jnp.einsum("bhd,hdo->bo", x.reshape(-1, 2, 16), w)

        return jax.lax.scan(layer, x, params["layers"])[1], jax.lax.ragged_dot(x, params["experts"], sizes)

    sizes, x = jnp.array([120, 0, 70]), array(200, 32).cumsum(1)
    params = {"layers": array(2, 2, 16, 8), "experts": array(3, 32, 8)}
    small = dequantized(quantize_params(function, params, x, scheme="nvfp4", calibrate=True))
    cases = [
        ("layers", 0, x),
        ("layers", 1, jnp.roll(x, 7, -1)),
        ("experts", 0, x[:120]),
        ("experts", 2, x[120:190]),
    ]
    for name, index, inputs in cases:
        want = cuquant.calibrate(params[name][index].reshape(32, 8).T, "nvfp4", inputs)
        assert (cuquant.dequantize(want) == small[name][index].reshape(32, 8).T).all()
    assert (
        small["experts"][1] == cuquant.fake_quantize(params["experts"][1], "nvfp4", axis=0, search=True)
    ).all()


X = array(5, 32)
REFUSED = [
    (lambda: quantize_params(lambda w, x: x @ (2 * w), array(32, 8), X), ValueError, "must hold a weight"),
    (lambda: quantize_params(chain, CHAIN, X, skip=["*"]), ValueError, "must hold a weight"),
    (lambda: quantize_params(chain, CHAIN, X, skip=["hed"]), ValueError, "such as 'head', .* got 'hed'"),
    (lambda: quantize_params(chain, CHAIN, X, skip=3), TypeError, "skip must hold strings"),
    (lambda: quantize_params(chain, CHAIN, X, scheme="int3"), ValueError, "scheme"),
    (lambda: quantize_params(chain, CHAIN, X, calibrate=X), TypeError, "calibrate must be True or False"),
    (
        lambda: quantize_params(chain, CHAIN, X, calibrate=True),
        ValueError,
        "to be calibrated, got 'fp8_block'",
    ),
    (
        lambda: quantize_params(chain, CHAIN, X * jnp.nan, scheme="int4", calibrate=True),
        ValueError,
        "layers.0.up: ",
    ),
    (
        lambda: jax.jit(partial(quantize_params, chain, scheme="int4", calibrate=True))(CHAIN, X),
        TypeError,
        "outside jit",
    ),
    (lambda: quantize_params(CHAIN, chain, X), TypeError, "function must be callable"),
    (lambda: with_quantized(CHAIN), TypeError, "function must be callable"),
    (lambda: with_quantized(chain, activations="int3"), ValueError, "activations.* 'auto'"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSED)
def test_bad_arguments_are_refused(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
