"""int4, uint4 and the 16-bit scale rules."""

import copy
import pickle

import jax
import ml_dtypes
import numpy as np
import pytest

from cuquant import (
    Quantized,
    Rotation,
    Scheme,
    concatenate,
    dequantize,
    fake_quantize,
    quantize,
    stack,
    to_numpy,
    write_rows,
)
from cuquant.testing import assert_equal
from cuquant.testing.strategies import awkward_values

from ..support.checks import (
    BF16,
    assert_same_bits,
    assert_same_quantized,
    check_fused,
    check_round_trip,
    normal,
    values,
)

F32, F16 = np.float32, np.dtype(np.float16)
BOTH = ["int4", "uint4"]
WHOLE = Scheme("uint4", None, "bfloat16")


def test_int4_ties_go_to_even_and_both_ends_are_used(anywhere):
    q = quantize(anywhere.put(F32([7.5, -7.5, 0.5, 1.5, -2.5, -0.25, 6.5])), "int4")
    assert (to_numpy(q.codes).tobytes().hex(" "), q.zero_points) == ("87 20 0e 06", None)
    assert_same_bits(np.ones(1, BF16), q.scales)
    assert_same_bits(F32([7, -8, 0, 2, -2, 0, 6]), dequantize(q))


def test_uint4_rounds_before_it_adds_the_zero_point(anywhere):
    x = F32([[-3, 12, 0.5, 1.5, -2.5], [3, 15, 4, 4, 4], [-3, -15, -4, -4, -4]])
    q = quantize(anywhere.put(x), "uint4")
    assert to_numpy(q.codes).tobytes().hex(" ") == "f0 53 01 f3 44 04 0c bb 0b"
    assert_same_bits(np.uint8([[3], [0], [15]]), q.zero_points)
    assert_same_bits(np.rint(x), dequantize(q))


@pytest.mark.parametrize(
    ("rule", "least", "most"),
    [("bfloat16", 2.0**-126, F32(3e38 / 127).astype(BF16)), ("float16", 2.0**-24, 65504)],
)
def test_16_bit_scales_are_clipped_and_rounded_and_codes_follow_them(anywhere, rule, least, most):
    x = F32([[0, 0], [3e38, 1], [np.inf, 1], [127.03, 100.51]])
    q = quantize(anywhere.put(x), Scheme("int8", (1, None), rule))
    assert_same_bits(np.array([[least], [most], [np.nan], [1]], rule), q.scales)
    assert to_numpy(q.codes)[3].tolist() == [127, 101]


@pytest.mark.with_jax
@pytest.mark.sampled("cpu75", "jax", "jaxcpu90")
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("rule", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("element", BOTH)
def test_every_16_bit_input_equals_the_reference(kernels, element, rule, dtype):
    """Each value beside its neighbours, beside any others, as an extreme, and under another's scale."""
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    alone = np.zeros((2**16, 32), dtype)
    alone[:, 0], alone[:, 1] = every, -np.roll(every, 77)
    under = np.full((2**12, 32), 7.5, dtype)
    under[:, 0], under[:, 16:] = -3, every.reshape(-1, 16)
    shuffled = np.random.default_rng(0).permutation(every)
    x = np.concatenate([every, shuffled, alone.ravel(), under.ravel()]).reshape(-1, 1024)
    with np.errstate(invalid="ignore"):
        x = kernels.computable(x)
    check_round_trip(kernels, x, Scheme(element, (1, 32), rule))
    if rule == "bfloat16":
        check_round_trip(kernels, x[:128], element)


@pytest.mark.sampled("cpu75", "gpu75")
@pytest.mark.parametrize("kind", ["one-sided", "nonfinite"])
@pytest.mark.parametrize(
    ("block", "shape"),
    [
        (None, (3, 70, 259)),
        (None, (2, 64)),
        ((None, 1), (2, 700, 48)),
        ((None, 32), (300, 80)),
        ((1, None), (3, 5000)),
        ((1, None), (2, 70_001)),
        ((128, 128), (130, 200)),
        ((256, 256), (300, 300)),
        ((32, 1), (70, 33)),
        ((1, 1), (5, 33)),
    ],
    ids=str,
)
def test_any_block_finds_both_extremes(kernels, block, shape, kind):
    x = awkward_values(np.random.default_rng(1), shape, F32, kind)
    check_round_trip(kernels, x, Scheme("uint4", block, "float16"))


@pytest.mark.sampled("cpu75")
@pytest.mark.parametrize(
    ("scheme", "block", "width"),
    [
        ("int4", 128, 384),
        ("uint4", 32, 384),
        ("uint4", 1792, 1792),
        (Scheme("uint4", (1, None)), 2880, 2880),
        (WHOLE, 64, 192),
    ],
    ids=str,
)
def test_rotations_are_fused_both_ways(kernels, scheme, block, width):
    check_fused(kernels, normal((5, width)), scheme, Rotation(block, 1))


@pytest.mark.with_jax
@pytest.mark.parametrize("scheme", BOTH)
def test_options_together_equal_the_reference(kernels, scheme):
    x = np.concatenate([np.full((3, 9, 259), 32, F16), normal((3, 9, 259), F16)], -1)
    counts, options = (
        np.int32([9, 0, 4]),
        {"activation": "silu_and_mul", "layout": "column", "stochastic_seed": 5},
    )
    got = quantize(kernels.put(x), scheme, masked_m=kernels.put(counts), **options)
    assert_same_bits(dequantize(quantize(x, scheme, masked_m=counts, **options)), dequantize(got))


@pytest.mark.parametrize("scheme", BOTH)
def test_stochastic_rounding_keeps_the_mean(anywhere, scheme):
    row = np.linspace(-6.9, 6.9, 128, dtype=F32)
    row[:2] = (-7.5, 7.5) if scheme == "int4" else (-7, 8)
    y = to_numpy(fake_quantize(anywhere.put(np.tile(row, (4096, 1))), scheme, stochastic_seed=3))[:, 2:]
    assert abs(y - row[2:]).max() < 1
    assert abs(y.mean(0) - row[2:]).max() < 4.5 * 0.5 / 4096**0.5  # standard deviations


@pytest.mark.parametrize("scheme", ["uint4", WHOLE, Scheme("uint4", (None, 1))], ids=str)
@pytest.mark.optimized
def test_vmap_keeps_each_entrys_zero_points(in_jax, scheme):
    x = normal((3, 5, 131), F32) + F32([-2, 0, 2])[:, None, None]
    q = jax.vmap(lambda a: quantize(a, scheme))(in_jax.put(x))
    want = stack([quantize(a, scheme) for a in x])
    assert_same_quantized(want, q)
    assert_same_bits(dequantize(want), dequantize(q))
    assert_same_bits(dequantize(want), jax.vmap(dequantize)(q))


@pytest.mark.parametrize("scheme", ["uint4", WHOLE], ids=str)
def test_zero_points_follow_their_array(library, scheme):
    x = normal((2, 6, 256), F32) + F32([-2, 2])[:, None, None]
    q = stack([quantize(library.put(a), scheme) for a in x])
    want, rows = values(q), np.int32([5, 0])
    assert q.nbytes == q.codes.size + 3 * q.scales.size
    for got, expected in [
        (q[1], want[1]),
        (q[:, 3], want[:, 3]),
        (q[:, library.put(rows), 128:], want[:, rows, 128:]),
        (concatenate([q, q[::-1]]), np.concatenate([want, want[::-1]])),
        (concatenate([q, q], -1), np.concatenate([want, want], -1)),
        (pickle.loads(pickle.dumps(q)), want),
        (copy.deepcopy(q).to(np), want),
    ]:
        assert_same_bits(expected, values(got))


@pytest.mark.parametrize("block", [None, (1, None)])
def test_parts_cannot_share_a_scale_with_different_zero_points(block):
    parts = [quantize(F32([row]), Scheme("uint4", block)) for row in ([0, 15], [-15, 0])]
    with pytest.raises(ValueError, match="zero point, and theirs differ"):
        concatenate(parts, -1)


@pytest.mark.with_jax
@pytest.mark.parametrize("stacked", [False, True])
def test_a_cache_keeps_its_whole_array_scale_and_zero_point(kernels, stacked):
    old = np.zeros((2, 3, 8), F32)
    old[:, 0, :2] = (-3, 12), (-11, 4) if stacked else (0, 0)
    there = kernels.put(old)
    cache = quantize(there, WHOLE)
    if stacked:
        parts = stack([quantize(a, WHOLE) for a in old])
        codes, scales, zeros = map(kernels.put, (parts.codes, parts.scales, parts.zero_points))
        cache = Quantized(codes, scales, WHOLE, zero_points=zeros)
    new = np.linspace(-20, 20, 24, dtype=F32).reshape(1, 3, 8)
    got = write_rows(cache, kernels.put(np.int32([1])), kernels.put(new))
    old[1] = np.rint(new[0]).clip(*((-11, 4) if stacked else (-3, 12)))
    assert_equal(old, dequantize(got))


CODES, SCALES, ZEROS = (
    np.zeros((2, 64), np.uint8),
    np.ones((2, 1), ml_dtypes.bfloat16),
    np.zeros((2, 1), np.uint8),
)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Scheme("int4", (1, 32), "pow2"), ValueError, "scale must be one of .* for element 'int4'"),
        (lambda: Scheme("uint4", (1, 32), "mx"), ValueError, "scale must be one of .* for element 'uint4'"),
        (lambda: Quantized(CODES, SCALES, "uint4"), ValueError, "zero_points must be given for uint4"),
        (lambda: Quantized(CODES, SCALES, "int4", zero_points=ZEROS), ValueError, "for no other element"),
        (
            lambda: Quantized(CODES, SCALES, "uint4", zero_points=SCALES),
            TypeError,
            "zero_points must be uint8",
        ),
        (lambda: Quantized(CODES, SCALES, "uint4", zero_points=8), TypeError, "zero_points"),
        (lambda: Quantized(CODES, SCALES, "uint4", zero_points=ZEROS[0]), ValueError, "the scales' shape"),
        (
            lambda: Quantized(CODES[:, None], SCALES[:, 0], WHOLE, zero_points=ZEROS[0]),
            ValueError,
            "the scales' shape",
        ),
        (lambda: Quantized(CODES, SCALES.astype(F32), "int4"), TypeError, "scales must be bfloat16"),
        (lambda: quantize(SCALES, Scheme("uint4", None), tensor_scale=1.0), ValueError, "zero point"),
        (lambda: quantize(SCALES, "int4", layout="swizzled"), ValueError, "one byte a scale"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
