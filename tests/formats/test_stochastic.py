"""Stochastic rounding."""

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from cuquant import Quantized, Scheme, dequantize, fake_quantize, quantize, to_numpy
from cuquant._formats.elements import ELEMENTS
from cuquant._reference import noise
from cuquant.testing import assert_equal

from ..support.checks import assert_same_bits, assert_same_quantized, check_round_trip, normal
from ..support.properties import for_all
from ..support.strategies import SYMMETRIC, arrays, schemes


def grid(element):
    """Every finite value of a format, in order."""
    codes = np.arange(256, dtype=np.uint8).view(ELEMENTS[element].dtype)
    values = dequantize(Quantized(codes, np.ones((), np.float32), Scheme(element, None)))
    return np.unique(values[values == values.clip(*ELEMENTS[element].bounds)])


def rounded(target, x, element, seed):
    return to_numpy(
        fake_quantize(target.put(x), Scheme(element, None), tensor_scale=1.0, stochastic_seed=seed)
    )


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    words = noise.philox(*(tuple(np.array(part, np.uint32)[:, None]) for part in (counter, key)))
    assert " ".join(f"{word.item():08x}" for word in words) == expected


def test_the_bits_never_change(anywhere):
    # Seed 0 draws the halves of Random123's first answer. Just enough rounds up, and one less does not.
    draws = np.float32([0xE8D5, 0x6627, 0xC58D, 0xE169, 0xAC4C, 0xBC57, 0xDBD8, 0x9B00])
    assert_equal(1, rounded(anywhere, 1 - draws / 65536, "int8", 0))
    assert_equal(0, rounded(anywhere, 1 - (draws + 1) / 65536, "int8", 0))
    halves = rounded(anywhere, np.full((3, 11), 0.5, np.float32), "int8", 2**40 + 7)
    assert "".join(map(str, halves.astype(int).flat)) == "100100110001101010111110111000000"


def test_indices_have_64_bits():
    words = noise.seed_words(np, 9)
    rows = noise.counters(np, words, (5, 2**31 + 3))
    assert [int(high) << 32 | int(low) for high, low in rows[:, 2:]] == [r * (2**31 + 3) for r in range(5)]
    before, after = (np.uint32([*words, *divmod(index, 2**32)]) for index in (2**35 - 5, 2**35))
    assert_equal(noise.draws(np, before, 25)[5:], noise.draws(np, after, 20))


@pytest.mark.parametrize("element", SYMMETRIC)
def test_exact_values_stay_and_large_ones_saturate(anywhere, element):
    values = np.tile(grid(element), 64)
    assert_equal(values, rounded(anywhere, values, element, 3))
    beyond = np.tile(np.float32([1.001, -2, 1e30, -np.inf]), 64) * values.max()
    assert_equal(np.where(beyond > 0, values.max(), values.min()), rounded(anywhere, beyond, element, 3))


@pytest.mark.parametrize("element", SYMMETRIC)
def test_it_picks_the_two_neighbours_without_bias(anywhere, element):
    values, samples = grid(element), 2048
    low, high = values[:-1], values[1:]
    share = np.random.default_rng(0).uniform(0.05, 0.95, len(low)).astype(np.float32)
    y = rounded(anywhere, np.broadcast_to(low + share * (high - low), (samples, len(low))), element, 11)
    assert ((y == low) | (y == high)).all()
    deviations = ((y == high).mean(0) - share) / np.sqrt(share * (1 - share) / samples)
    assert abs(deviations).max() < 4.5
    assert abs((deviations * np.sign(low + high)).mean()) < 4 / len(low) ** 0.5  # no drift to or from zero


@for_all(arrays(), schemes, st.integers(0, 2**64 - 1), st.sampled_from([-1, -1, 0]), with_jax=True)
def test_a_seed_gives_the_same_bits_everywhere(kernels, x, scheme, seed, axis):
    check_round_trip(kernels, kernels.computable(x), scheme, stochastic_seed=seed, axis=axis)


@pytest.mark.parametrize(
    ("seed", "array"),
    [
        (5, np.array(5, np.int32)),
        (2**32 - 1, np.array([-1], np.int32)),
        (2**63 + 9, np.array([[2**63 + 9]], np.uint64)),
        (2**32 + 2, np.array([1, 7, 2], np.uint32)[::2]),
    ],
)
def test_a_seed_on_the_device(anywhere, seed, array):
    x, counts = normal((2, 5, 100)), np.array([5, 3])
    got = quantize(anywhere.put(x), masked_m=anywhere.put(counts), stochastic_seed=anywhere.put(array))
    assert_same_bits(dequantize(quantize(x, masked_m=counts, stochastic_seed=seed)), dequantize(got))


def test_a_jax_key_changes_under_jit_with_no_new_trace(in_jax):
    x, traces = normal((4, 64)), []

    def cast(x, key):
        traces.append(key)
        return quantize(x, "nvfp4", stochastic_seed=key)

    cast = jax.jit(cast)
    for seed in 1, 2:
        assert_same_quantized(
            quantize(x, "nvfp4", stochastic_seed=seed), cast(in_jax.put(x), jax.random.key(seed))
        )
    assert len(traces) == 1


@pytest.mark.parametrize("scheme", ["mxfp4", "fp8_tensor"])
def test_under_vmap_each_entry_counts_from_zero(in_jax, scheme):
    x, seeds = normal((3, 2, 5, 36)), np.array([4, 4, 9], np.uint32)

    def cast(x, seed):
        return fake_quantize(x, scheme, stochastic_seed=seed)

    assert_same_bits(np.stack([*map(cast, x, seeds)]), jax.vmap(cast)(in_jax.put(x), in_jax.put(seeds)))
    assert_same_bits(np.stack([cast(a, 4) for a in x]), jax.vmap(lambda a: cast(a, 4))(in_jax.put(x)))


def test_a_graph_follows_a_changed_seed(cupy):
    x = normal((64, 256))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        on_device, seed = cupy.asarray(x), cupy.zeros((), np.int64)
        fake_quantize(on_device, "nvfp4", stochastic_seed=seed)
        stream.begin_capture()
        y = fake_quantize(on_device, "nvfp4", stochastic_seed=seed)
        graph = stream.end_capture()
        for value in 1, 2**40:
            seed.fill(value)
            graph.launch()
            assert_same_bits(fake_quantize(x, "nvfp4", stochastic_seed=value), y)


def test_a_kernel_counts_past_2_to_the_32(cupy):
    x = cupy.broadcast_to(cupy.full(4096, 0.25, np.float16), (2**20 + 1, 4096))
    codes = quantize(x, Scheme("e2m1", None), tensor_scale=1.0, stochastic_seed=3).codes[-1].get()
    up = noise.draws(np, np.uint32([0, 3, 1, 0]), 4096) >> 15
    assert_equal(up[::2] | up[1::2] << 4, codes)


@pytest.mark.parametrize(
    ("seed", "error"),
    [(-1, ValueError), (1.0, TypeError), (np.ones(1), TypeError), (np.ones(3, int), ValueError)],
)
def test_bad_seeds(anywhere, seed, error):
    with pytest.raises(error, match="stochastic_seed must"):
        quantize(anywhere.put(normal(8)), stochastic_seed=anywhere.put(seed) if np.ndim(seed) else seed)
