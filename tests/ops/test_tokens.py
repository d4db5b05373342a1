"""Looking tokens up, and sampling them."""

import numpy as np
import pytest

from cuquant import Rotation, Scheme, dequantize, quantize, to_numpy
from cuquant._api.tokens import Sampling, embed, sample

from ..support import targets
from ..support.checks import BF16, assert_same_bits, normal
from ..support.products import exact, placed, uneven
from .test_linear import assert_rows_close, there

TOKENS = np.array([[0, 139, 130], [-1, 7, 140]], np.int32)  # of a table with 140 rows
# Temperature, top-k and top-p.
SETTINGS = [
    (0, 0, 1),
    (0, 3, 0.5),
    (1, 0, 1),
    (0.7, 6, 1),
    (1.5, 0, 0.6),
    (2, 40, 0.9),
    (1, 700, 0.99),
    (9, 1, 1),
]


def check_embed(target, scheme, width, **options):
    table = uneven((140, width))
    table = quantize(table, scheme, **options) if scheme else table
    values = dequantize(table) if scheme else table
    want = np.concatenate([values, np.zeros_like(values[:1])])[TOKENS]
    assert_same_bits(want, embed(placed(target, table), target.put(TOKENS), BF16))


@pytest.mark.with_jax
@pytest.mark.sampled("cpu75", "gpu75", "jax", "jaxcpu90")
@pytest.mark.parametrize(
    ("scheme", "width", "layout"),
    [
        (None, 64, "row"),
        (None, 37, "row"),
        ("fp8_block", 264, "column"),
        ("fp8_tensor", 64, "row"),
        ("uint4", 133, "row"),
        ("nvfp4", 96, "swizzled"),
        (Scheme("int8", (None, 1)), 20, "row"),
    ],
    ids=str,
)
def test_embedding_gives_the_rows_values(kernels, scheme, width, layout):
    check_embed(kernels, scheme, width, layout=layout)


def test_a_rotated_table_is_turned_back(anywhere):
    table, tokens = quantize(uneven((140, 64)), "int8_row", rotation=Rotation(seed=1)), TOKENS[0]
    assert_rows_close(embed(placed(anywhere, table), anywhere.put(tokens), BF16), exact(table)[tokens])


def drawn(target, logits, sampling, lengths):
    arrays = logits, sampling, np.zeros((len(logits), 1), np.int32), lengths
    tokens, longer = sample(*(there(target, array) for array in arrays))
    np.testing.assert_array_equal(to_numpy(longer), lengths + 1)
    return to_numpy(tokens)[:, 0]


def mixed(settings):
    temperature, top_k, top_p = np.array(settings, np.float32).T.copy()
    return Sampling(temperature, top_k.astype(np.int32), top_p, Sampling.on_host(len(settings), seed=1).seeds)


def probabilities(logits, temperature, top_k, top_p):
    """Top-p drops the least likely tokens while they add up to no more than 1 - p."""
    shares = np.exp(logits.astype(np.float64) / temperature)
    shares[logits < np.sort(logits)[-top_k]] = 0
    rising = np.argsort(shares)
    shares[rising[np.cumsum(shares[rising]) <= (1 - top_p) * shares.sum()]] = 0
    return shares / shares.sum()


def check_sample(target, vocabulary, spread=3):
    logits = normal((len(SETTINGS), vocabulary), np.float32) * spread
    lengths = np.arange(len(SETTINGS), dtype=np.int32) + vocabulary
    want = drawn(targets.get("numpy"), logits, mixed(SETTINGS), lengths)
    np.testing.assert_array_equal(drawn(target, logits, mixed(SETTINGS), lengths), want)
    np.testing.assert_array_equal(want[[0, 1, -1]], logits[[0, 1, -1]].argmax(1))


@pytest.mark.with_jax
@pytest.mark.sampled("cpu75", "gpu75", "jax", "jaxcpu90")
@pytest.mark.parametrize(("vocabulary", "spread"), [(1, 1), (97, 3), (6000, 3), (6001, 0.01)])
def test_every_back_end_draws_the_same_tokens(kernels, vocabulary, spread):
    check_sample(kernels, vocabulary, spread)


@pytest.mark.parametrize("spread", [0.5, 4])
def test_a_large_vocabulary(cupy, spread):
    check_sample(targets.get("gpu"), 260_000, spread)


@pytest.mark.parametrize("settings", [(1, 0, 1), (0.7, 6, 1), (1.5, 0, 0.6), (2, 9, 0.7)])
def test_draws_follow_the_distribution(settings):
    logits, count = normal(23, np.float32) * 2, 20_000
    sampling, lengths = mixed([settings] * count), np.zeros(count, np.int32)
    one_seed = sampling._replace(seeds=np.zeros((count, 2), np.uint32)), np.arange(count, dtype=np.int32)
    want = probabilities(logits, *settings)
    for arguments in (sampling, lengths), one_seed:
        tokens = drawn(targets.get("numpy"), np.tile(logits, (count, 1)), *arguments)
        got = np.bincount(tokens, minlength=len(logits)) / count
        assert (abs(got - want) <= 4.5 * np.sqrt(want / count)).all()


@pytest.mark.parametrize("settings", [(1e6, 3, 1), (1e6, 0, 0.6), (1e6, 4, 0.7)])
def test_a_filter_keeps_exactly_its_tokens(anywhere, settings):
    """Four tokens are next to one another among floats, and about equally likely. Three of them are kept."""
    logits = np.full((24, 300), -np.inf, np.float32)
    logits[:, [5, 140, 141, 299]] = 1 + np.array([3, 0, 2, 1], np.float32) * 2**-23
    assert {*drawn(anywhere, logits, mixed([settings] * 24), np.zeros(24, np.int32))} == {5, 141, 299}


def test_any_filter_on_logits_with_many_ties(kernels):
    random = np.random.default_rng(0)
    logits = np.round(normal((40, 1500), np.float32) * 8) / 4
    counts, shares = random.choice([0, 1, 2, 12, 13, 300], 40), random.choice([0.02, 0.3, 0.8, 1], 40)
    sampling, lengths = (
        mixed([(1.5, k, p) for k, p in zip(counts, shares, strict=True)]),
        np.zeros(40, np.int32),
    )
    want = drawn(targets.get("numpy"), logits, sampling, lengths)
    np.testing.assert_array_equal(drawn(kernels, logits, sampling, lengths), want)


def test_extreme_logits_and_settings(anywhere):
    logits = np.zeros((5, 200), np.float32)
    logits[0, [0, 150, 170]] = -np.inf, 2, 2
    logits[1], logits[2, 9], logits[3, 77], logits[4, 3] = -np.inf, np.inf, 1e-3, 1
    settings = [(0, 0, 1), (0, 0, 1), (1, 5, 0.9), (1e-38, 0, 0.9), (5, 0, 1e-30)]
    assert drawn(anywhere, logits, mixed(settings), np.zeros(5, np.int32)).tolist() == [150, 0, 9, 77, 3]


def test_a_row_with_a_nan_gets_no_token(anywhere):
    logits = np.zeros((5, 200), np.float32)
    logits[:, 7] = 99
    logits[0], logits[1, 199], logits[2, 0], logits[3, 130] = np.nan, np.nan, -np.nan, np.nan
    settings = [(0, 0, 1), (0, 0, 1), (1, 5, 0.9), (1e30, 0, 1), (1, 5, 0.9)]
    assert drawn(anywhere, logits, mixed(settings), np.zeros(5, np.int32)).tolist() == [-1, -1, -1, -1, 7]


def test_a_seed_gives_each_sequence_noise_of_its_own():
    one, same, fresh = (Sampling.on_host(3, seed=seed).seeds for seed in (5, 5, None))
    assert (one == same).all()
    assert len({*one.ravel(), *fresh.ravel()}) == 12


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", np.nan),
        ("top_k", 0),
        ("top_k", 2.0),
        ("top_p", 0),
        ("top_p", 1.5),
        ("seed", -1),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Sampling.on_host(1, **{name: value})
