"""Gated activations against float64, and the casts that fuse them against their separate steps."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import strategies as st

from cuquant import Gate, Rotation, Scheme, dequantize, quantize, to_numpy
from cuquant._formats.gates import FUNCTIONS
from cuquant._reference.gates import gated

from ..support import strategies
from ..support.checks import BF16, assert_nearly_same_quantized, assert_same_quantized, normal
from ..support.properties import for_all
from ..support.strategies import laid_out, schemes, shapes, views

GPT_OSS = Gate(limit=7, alpha=1.702, beta=1, interleaved=True)
EXACT = {
    "silu": lambda g: g / (1 + np.exp(-g)),
    "gelu": lambda g: g * np.vectorize(math.erfc)(-g / 2**0.5) / 2,
    "gelu_tanh": lambda g: g / (1 + np.exp(-2 * (2 / math.pi) ** 0.5 * (g + 0.044715 * g**3))),
}
limits, flags = st.sampled_from([None, 0.7, 7]), st.booleans()
gates = st.builds(Gate, st.sampled_from(FUNCTIONS), limits, beta=st.sampled_from([0, 1]), interleaved=flags)


def values_of(target, gate, up, activation):
    """With a block to each value, the scale is its magnitude over 448."""
    pairs = np.stack([gate, up], -1).astype(np.float32)
    return to_numpy(dequantize(quantize(target.put(pairs), "fp8_row", activation=activation)))[:, 0]


@pytest.mark.with_jax
@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_function_holds_far_into_its_tail(kernels, function):
    g = np.linspace(-8, 12, 641)
    got = values_of(kernels, g, np.ones_like(g), f"{function}_and_mul")
    # An exponent's rounding grows with its size.
    assert (abs(got - EXACT[function](g)) <= 6e-7 * (1.5 + g * g / 3) * abs(got) + 1e-35).all()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_limit_clips_infinity_and_keeps_nan(anywhere, function):
    gate, up = np.array([[np.inf, 1], [50, -np.inf], [np.nan, 1], [1, np.nan], [-1e30, 1], [0, 9]]).T
    got = values_of(anywhere, gate, up, Gate(function, limit=30, beta=2))
    np.testing.assert_allclose(got, [90, -840, np.nan, np.nan, 0, 0], rtol=1e-6)


def test_numbers_may_be_too_small_for_float32(kernels):
    got = values_of(kernels, np.array([3]), np.array([2]), Gate(alpha=1e-46, beta=1e-40))
    np.testing.assert_allclose(got, 3, rtol=1e-6)


def test_the_reference_rounds_each_factor():
    x = (4 * normal((8, 64), np.float32)).astype(BF16)
    g, up = np.minimum(x[:, ::2].astype(np.float64), 7), x[:, 1::2].astype(np.float64).clip(-7, 7)
    want = (g / (1 + np.exp(-1.702 * g))).astype(BF16) * (up + 1).astype(BF16)
    assert (gated(np, x, GPT_OSS) == want).all()


def check_gate(target, x, scheme, gate, axis=-1, **options):
    apart = np.moveaxis(gated(np, np.moveaxis(x, axis, -1).astype(quantize(x).dtype), gate), -1, axis)
    there = {k: target.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    got = quantize(target.put(x), scheme, axis=axis, activation=gate, **there)
    assert_nearly_same_quantized(quantize(apart, scheme, axis=axis, **options), got)


@for_all(shapes(), strategies.dtypes, schemes, gates, views, st.sampled_from([-1, -1, 0]), with_jax=True)
def test_a_fused_cast_is_the_cast_of_the_activation(kernels, shape, dtype, scheme, gate, view, axis):
    doubled = list(shape)
    doubled[axis] *= 2
    check_gate(kernels, laid_out(normal(doubled, dtype), view), scheme, gate, axis)


@pytest.mark.sampled("cpu75", "gpu75")
@pytest.mark.parametrize("gate", [GPT_OSS, Gate("gelu")], ids=["gpt-oss", "gelu"])
@pytest.mark.parametrize(
    ("width", "block", "scheme"),
    [
        (2880, 64, "mxfp8"),
        (2880, None, "fp8"),
        (7168, None, "fp8"),
        (1024, 512, "fp8"),
        (768, None, "fp8_block"),
    ],
)
def test_with_a_rotation_and_a_mask(kernels, gate, width, block, scheme):
    options = {"rotation": Rotation(block, 1), "masked_m": np.array([3, 0, 1])}
    check_gate(kernels, normal((3, 3, 2 * width)), scheme, gate, **options)


def test_interleaving_changes_no_bit(anywhere):
    x = normal((5, 2, 384))
    halves = quantize(
        anywhere.put(x.reshape(5, -1)), Scheme(scale="pow2"), layout="packed", activation=Gate()
    )
    mixed = anywhere.put(x.swapaxes(1, 2).reshape(5, -1))
    assert_same_quantized(
        halves, quantize(mixed, halves.scheme, layout="packed", activation=Gate(interleaved=True))
    )


def test_a_gate_is_a_frozen_value():
    assert pickle.loads(pickle.dumps(GPT_OSS)) == GPT_OSS == Gate("silu", 7.0, 1.702, np.float32(1), np.True_)
    assert b"_formats" not in pickle.dumps(GPT_OSS)
    with pytest.raises(AttributeError):
        GPT_OSS.limit = 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"function": "relu"}, ValueError, "function must be one of 'silu', 'gelu', 'gelu_tanh'"),
        ({"limit": 0}, ValueError, "limit must be positive"),
        ({"beta": 10**400}, ValueError, "beta must be finite"),
        ({"limit": np.nan}, ValueError, "limit must be finite"),
        ({"beta": "1"}, TypeError, "beta must be a number"),
        ({"function": "gelu", "alpha": 2}, ValueError, "alpha is for 'silu' only"),
        ({"interleaved": 1}, TypeError, "interleaved must be True or False"),
    ],
)
def test_bad_gates(options, error, message):
    with pytest.raises(error, match=message):
        Gate(**options)
