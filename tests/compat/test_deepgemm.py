"""DeepGEMM's functions."""

import itertools

import jax
import numpy as np
import pytest

import cuquant
from cuquant.testing import assert_equal

from ..support.checks import E4M3, assert_same_bits, normal


def formula(x, axes, use_ue8m0):
    x = x.astype(np.float32)
    scales = np.maximum(abs(x).max(axes, keepdims=True), np.float32(1e-4)) * np.float32(1 / 448)
    if use_ue8m0:
        scales = (2 ** np.ceil(np.log2(scales.astype(np.float64)))).astype(np.float32)
    return (x * (1 / scales)).astype(E4M3), scales


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(
    ("kind", "rows", "cols"), [("token", 1, 128), ("channel", 128, 1), ("block", 128, 128)]
)
def test_block_casts(anywhere, kind, rows, cols, use_ue8m0):
    x = normal((256, 384))
    x[:128, :128] *= 1e-6  # under the floor
    codes, scales = formula(x.reshape(-1, rows, 384 // cols, cols), (1, 3), use_ue8m0)
    got = getattr(cuquant, f"per_{kind}_cast_to_fp8")(anywhere.put(x), use_ue8m0=use_ue8m0)
    assert_same_bits(codes.reshape(x.shape), got[0])
    assert_same_bits(scales.squeeze((1, 3)), got[1])


@pytest.mark.parametrize(
    ("kind", "rows", "cols"), [("token", 1, 32), ("token", 1, 256), ("channel", 32, 1), ("block", 32, 32)]
)
def test_gran_k(anywhere, kind, rows, cols):
    x = normal((64, 512))
    codes, scales = formula(x.reshape(-1, rows, 512 // cols, cols), (1, 3), True)
    got = getattr(cuquant, f"per_{kind}_cast_to_fp8")(anywhere.put(x), True, max(rows, cols))
    assert_same_bits(codes.reshape(x.shape), got[0])
    assert_same_bits(scales.squeeze((1, 3)), got[1])


def packed_formula(x):
    """For a `gran_k` of 32."""
    leading, width = [(0, 0)] * (x.ndim - 1), x.shape[-1]
    padded = np.pad(x, [*leading, (0, -width % 32)])
    codes, scales = formula(padded.reshape(*x.shape[:-1], padded.shape[-1] // 32, 32), -1, True)
    exponents = (np.log2(scales[..., 0]) + 127).astype(np.uint8)
    words = np.pad(exponents, [*leading, (0, -exponents.shape[-1] % 4)]).view("<i4")
    return codes.reshape(padded.shape)[..., :width], words


@pytest.mark.parametrize("shape", [(5, 256), (2, 3, 150), (70,), (0, 128)], ids=str)
def test_packed_scales_are_in_c_order(anywhere, shape):
    x = normal(shape)
    codes, words = packed_formula(x)
    got = cuquant.per_token_cast_to_fp8(anywhere.put(x), True, gran_k=32, use_packed_ue8m0=True)
    assert all(array.flags.c_contiguous for array in got)
    assert_same_bits(codes, got[0])
    assert_same_bits(words, got[1])
    scheme = cuquant.Scheme(block=(1, 32), scale="pow2")
    values = cuquant.dequantize(cuquant.Quantized(*got, scheme, layout="packed"))
    assert_same_bits(cuquant.dequantize(cuquant.quantize(x, scheme), np.float32), values)


def test_packed_scales_in_jax(in_jax):
    def cast(x):
        return cuquant.per_token_cast_to_fp8(x, True, 32, True)

    x = normal((2, 3, 150))
    for function in jax.jit(cast), jax.vmap(jax.vmap(cast)):
        for expected, got in zip(packed_formula(x), function(in_jax.put(x)), strict=True):
            assert_same_bits(expected, got)


@pytest.mark.parametrize("kind", ["token", "channel", "block"])
@pytest.mark.parametrize(("gran_k", "error"), [(100, ValueError), (True, ValueError), (32.0, TypeError)])
def test_a_bad_gran_k(kind, gran_k, error):
    with pytest.raises(error, match=rf"gran_k must be one of \(16, .*, got {gran_k}"):
        getattr(cuquant, f"per_{kind}_cast_to_fp8")(normal((4, 128)), gran_k=gran_k)


def test_only_powers_of_two_are_packed():
    with pytest.raises(ValueError, match="needs use_ue8m0=True"):
        cuquant.per_token_cast_to_fp8(normal((4, 512)), use_packed_ue8m0=True)


@pytest.mark.parametrize("shape", [(2, 3, 5, 16), (3, 1, 20)], ids=str)
def test_every_choice_of_dims(anywhere, shape):
    x = normal(shape)
    for keep in itertools.product([False, True], repeat=x.ndim):
        dims = [axis - x.ndim for axis in reversed(range(x.ndim)) if keep[axis]]
        codes, scales = formula(x, tuple(axis for axis in range(x.ndim) if not keep[axis]), False)
        got = cuquant.per_custom_dims_cast_to_fp8(anywhere.put(x), dims)
        assert got[0].flags.c_contiguous
        assert_same_bits(codes, got[0])
        assert_same_bits(scales.squeeze(), got[1])


def test_ceil_to_ue8m0(anywhere):
    pairs = [(0, 0), (-0.0, 0), (1, 1), (-3, 4), (1 + 2**-23, 2), (2**-149, 2**-126), (2**-126, 2**-126)]
    pairs += [(2**127, 2**127), (2**127 * 1.01, np.inf), (-np.inf, np.inf), (np.nan, np.nan)]
    x, expected = np.array(pairs, np.float32).T
    assert_same_bits(expected, cuquant.ceil_to_ue8m0(anywhere.put(x)))
    assert_same_bits(np.array(4, np.float32), cuquant.ceil_to_ue8m0(anywhere.put(np.array(3, np.float16))))


def test_integers():
    assert_equal([0, 1, 1, 2], [cuquant.ceil_div(n, 128) for n in (0, 1, 128, 129)])
    assert_equal([0, 128, 128, 256], [cuquant.align(n, 128) for n in (0, 1, 128, 129)])
    assert_equal(3, cuquant.ceil_div(np.uint32(300), 128))
