"""The rotary embedding, and its writes to caches."""

import numpy as np
import pytest

from cuquant import Quantized, Rotation, Scheme, dequantize, quantize, to_numpy
from cuquant._api.layers import RmsNorm
from cuquant._api.rotary import Rotary, rotate_and_cache

from ..support.checks import BF16, assert_same_bits, normal
from ..support.products import exact, placed, uneven
from .test_linear import EPS, assert_rows_close, normalized, there

HEADS, KV_HEADS, SLOTS, TOKENS = 3, 2, 6, 3
LENGTHS = np.array([2, 5, 7], np.int32)  # one begins with padding, and one runs past its slots


def rotary_of(width, factor=1.0):
    return Rotary((1e4 ** -(np.arange(0, width, 2) / width)).astype(np.float32), factor)


def turned(x, positions, rotary):
    """As complex numbers."""
    low, high = np.split(x, 2, axis=-1)
    angles = positions.astype(np.float32)[..., None, None] * rotary.frequencies
    z = (low + 1j * high) * np.exp(1j * angles.astype(np.float64)) * rotary.factor
    return np.concatenate([z.real, z.imag], axis=-1)


def run(target, qkv, cache, rotary, norms=(None, None), lengths=LENGTHS):
    caches = placed(target, cache), placed(target, cache)
    q_norm, k_norm = (there(target, norm) for norm in norms)
    arguments = target.put(qkv), *caches, target.put(lengths), there(target, rotary)
    return rotate_and_cache(*arguments, q_norm=q_norm, k_norm=k_norm)


def case_of(width, dtype=BF16):
    qkv = uneven((len(LENGTHS), TOKENS, (HEADS + 2 * KV_HEADS) * width), dtype)
    return qkv, normal((len(LENGTHS), SLOTS, KV_HEADS, width), dtype)


def check_plain(target, width, dtype, normalizes):
    (qkv, cache), rotary = case_of(width, dtype), rotary_of(width, 1.25)
    norms = [RmsNorm(normal(width, dtype, seed), EPS * seed) if normalizes else None for seed in (1, 2)]
    got_q, got_k, got_v = run(target, qkv, cache, rotary, norms)

    q, k, v = np.split(exact(qkv).reshape(*qkv.shape[:2], -1, width), [HEADS, HEADS + KV_HEADS], axis=2)
    positions = LENGTHS[:, None] - TOKENS + np.arange(TOKENS)
    q, k = (turned(normalized(x, norm), positions, rotary) for x, norm in zip((q, k), norms, strict=True))
    want_k, want_v = exact(cache), exact(cache)
    for (sequence, token), position in np.ndenumerate(positions):
        if 0 <= position < SLOTS:
            want_k[sequence, position], want_v[sequence, position] = k[sequence, token], v[sequence, token]
    error = 1e-5 if dtype == np.float32 else 0.006
    assert_rows_close(got_q, q, error)
    assert_rows_close(got_k, want_k, error)
    np.testing.assert_array_equal(exact(got_v), want_v)


def check_quantized(target, scheme, width=64, rotation=None):
    """It must hold what quantizing a plain cache gives."""
    qkv, old = case_of(width)
    options = {"rotation": rotation} | ({"tensor_scale": 0.05} if scheme in ("fp8_tensor", "nvfp4") else {})
    _, *plain = run(target, qkv, old, rotary_of(width))
    _, *got = run(target, qkv, quantize(old, scheme, **options), rotary_of(width))
    for values, cache in zip(plain, got, strict=True):
        assert isinstance(cache, Quantized)
        want = dequantize(quantize(to_numpy(values), scheme, **options), np.float32)
        if rotation:
            assert_rows_close(
                exact(cache), exact(want), 0.03
            )  # sums in another order may round the other way
        else:
            assert_same_bits(want, exact(cache).astype(np.float32))


@pytest.mark.with_jax
@pytest.mark.sampled("cpu75", "gpu75", "jax", "jaxcpu90")
@pytest.mark.parametrize(
    ("width", "dtype", "normalizes"),
    [(128, BF16, True), (64, BF16, False), (80, np.float16, True), (256, np.float32, False), (8, BF16, True)],
)
def test_plain_caches(kernels, width, dtype, normalizes):
    check_plain(kernels, width, dtype, normalizes)


@pytest.mark.with_jax
@pytest.mark.sampled("cpu75", "gpu75", "jax", "jaxcpu90")
@pytest.mark.parametrize(
    "scheme", ["fp8_row", "int8_row", "fp8", Scheme("e5m2", (1, 64), "mx"), "fp8_tensor", "nvfp4"], ids=str
)
def test_quantized_caches(kernels, scheme):
    check_quantized(kernels, scheme)


def test_a_rotated_cache(anywhere):
    check_quantized(anywhere, "uint4", rotation=Rotation(seed=1))


def test_a_width_that_leaves_lanes_spare(anywhere):
    check_quantized(anywhere, "int8_row", width=48)


def test_far_positions_are_accurate(anywhere):
    (qkv, cache), rotary = case_of(64, np.float32), rotary_of(64)
    lengths = np.array([131_072, 1_000_003, 40_000], np.int32)
    q, *_ = run(anywhere, qkv, cache, rotary, lengths=lengths)
    heads = exact(qkv).reshape(3, TOKENS, -1, 64)[:, :, :HEADS]
    assert_rows_close(q, turned(heads, lengths[:, None] - TOKENS + np.arange(TOKENS), rotary), 1e-5)


@pytest.mark.parametrize("scheme", [None, "fp8_row", "uint4"])
def test_caches_are_written_in_place(anywhere, scheme):
    qkv, old = case_of(64)
    caches = [placed(anywhere, quantize(old, scheme) if scheme else old) for _ in "kv"]
    before = exact(caches[0])
    _, k, v = rotate_and_cache(
        anywhere.put(qkv), *caches, anywhere.put(LENGTHS), there(anywhere, rotary_of(64))
    )
    assert k is caches[0]
    assert v is caches[1]
    assert (exact(k) != before).any((2, 3)).sum(1).tolist() == [2, 3, 2]


def test_bad_arguments():
    qkv, cache = case_of(64)
    good = {
        "qkv": qkv,
        "k_cache": cache,
        "v_cache": cache.copy(),
        "lengths": LENGTHS,
        "rotary": rotary_of(64),
    }
    for changes, error, message in [
        ({"qkv": qkv[..., :-8]}, ValueError, "whole heads"),
        ({"qkv": qkv[:2]}, ValueError, "batch"),
        ({"rotary": rotary_of(32)}, ValueError, "frequency"),
        ({"lengths": LENGTHS.astype(np.int64)}, TypeError, "lengths"),
        ({"v_cache": cache}, ValueError, "share memory"),
        ({"v_cache": quantize(cache, "fp8_row").freeze()}, ValueError, "frozen"),
        ({"q_norm": RmsNorm(normal(32), EPS)}, ValueError, "q_norm"),
    ]:
        with pytest.raises(error, match=message):
            rotate_and_cache(**good | changes)
