"""The MX formats, NVFP4 and the swizzled layout."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from cuquant import Quantized, Scheme, dequantize, quantize, to_numpy
from cuquant._formats.elements import ELEMENTS
from cuquant.testing import assert_equal

from ..support.checks import BF16, E4M3, assert_same_bits, assert_same_quantized, check_round_trip, normal
from ..support.properties import for_all
from ..support.strategies import SYMMETRIC, arrays

FP4 = np.dtype(ml_dtypes.float4_e2m1fn)
HALVES = {"e2m1": FP4, "int4": np.dtype(ml_dtypes.int4)}
ONE_BYTE = [
    "mxfp8",
    "mxfp8_up",
    "mxfp4",
    "nvfp4",
    Scheme("e5m2", (32, 1), "mx"),
    Scheme("e2m1", (16, 16), "nvfp4"),
]


def halves(codes):
    codes = to_numpy(codes)
    return np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)


@pytest.mark.with_jax
@pytest.mark.parametrize("dtype", [BF16, np.dtype(np.float16)], ids=str)
@pytest.mark.parametrize("element", SYMMETRIC)
def test_every_16_bit_value_encodes_as_in_ml_dtypes(kernels, element, dtype):
    x = np.arange(65536, dtype=np.uint16).view(dtype)
    codes = to_numpy(quantize(kernels.put(x), Scheme(element, None), tensor_scale=1.0).codes)
    with np.errstate(invalid="ignore"):
        clipped = np.clip(x.astype(np.float32), *ELEMENTS[element].bounds)
        expected = (np.rint(clipped) if "int" in element else clipped).astype(
            HALVES.get(element, codes.dtype)
        )
    if element in HALVES:
        codes, expected = halves(codes), expected.view(np.uint8) & 15
    has_a_code = ~np.isnan(clipped) | (element in ("e4m3", "e5m2"))
    assert_same_bits(expected[has_a_code], codes[has_a_code])


@pytest.mark.with_jax
@pytest.mark.parametrize("element", SYMMETRIC)
def test_every_code_decodes_as_in_ml_dtypes(kernels, element):
    codes = np.arange(256, dtype=np.uint8).view(ELEMENTS[element].dtype)
    q = Quantized(kernels.put(codes), kernels.put(np.ones((), np.float32)), Scheme(element, None))
    values = (halves(codes).view(HALVES[element]) if element in HALVES else codes).astype(np.float32)
    assert_same_bits(np.clip(values, *(np.finfo(np.float32).max * np.float32([-1, 1]))), dequantize(q))


@pytest.mark.parametrize(
    ("element", "name"), [("e4m3", "mxfp8_e4m3"), ("e5m2", "mxfp8_e5m2"), ("e2m1", "mxfp4_e2m1")]
)
def test_mx_agrees_with_gfloat(anywhere, element, name):
    x = normal((48, 32), np.float32) * np.logspace(-40, 37, 48, dtype=np.float32)[:, None]
    x[5], x[6, :8] = 0, x[6].max()
    info = getattr(gfloat.formats, f"format_info_{name}")
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.astype(np.float64)]
    assert_equal(np.float32(expected), dequantize(quantize(anywhere.put(x), Scheme(element, (1, 32), "mx"))))


def test_mx_exponents_at_the_edges(anywhere):
    above = np.nextafter(np.float32(448), np.float32(1e3))
    cases = [
        (0, 0, 0),
        (2**-149, 0, 0),
        (448 * 2**-127, 0, 0),
        (2**-118, 1, 1),
        (256, 127, 127),
        (448, 127, 127),
    ]
    cases += [(above, 127, 128), (511, 127, 128), (3.4e38, 246, 247), (np.inf, 255, 255), (np.nan, 255, 255)]
    x, down, up = np.array(cases, np.float32).T
    for scheme, exponents in ("mxfp8", down), ("mxfp8_up", up):
        q = quantize(anywhere.put(x[:, None]), scheme)
        assert q.scales.dtype == ml_dtypes.float8_e8m0fnu
        assert_equal(exponents, to_numpy(q.scales).view(np.uint8)[:, 0])
        assert_equal(np.isfinite(x), np.isfinite(to_numpy(dequantize(q)))[:, 0])


@pytest.mark.parametrize("given_scale", [None, 2**-12, "array"])
def test_nvfp4_follows_its_formula(anywhere, given_scale):
    x = normal((5, 3, 16), np.float32) * np.float32([1e-7, 0.1, 1, 3, 9])[:, None, None]
    x[0, 0, :2] = np.inf, 1e6  # no part of this block counts
    amax = abs(x).max(-1, keepdims=True)
    g = np.float32(2**-12) if given_scale else amax[1:].max() * np.float32(1 / 2688)
    scales = np.clip(amax * np.float32(1 / 6) / g, 2**-6, 448).astype(E4M3)
    scales[0, 0] = np.nan
    s = scales.astype(np.float32)
    codes = np.clip(np.nan_to_num(x * (1 / g / s)), -6, 6).astype(FP4)

    scale = anywhere.put(np.array([g])) if given_scale == "array" else given_scale
    q = quantize(anywhere.put(x.reshape(5, 48)), "nvfp4", tensor_scale=scale)
    assert_same_bits(np.array(g), q.tensor_scale)
    assert_equal(scales.view(np.uint8)[..., 0], to_numpy(q.scales).view(np.uint8))
    assert_same_bits((codes.astype(np.float32) * (s * g)).reshape(5, 48), dequantize(q))


@pytest.mark.parametrize("shape", [(3, 64), (0, 64), (0, 2, 16), (3, 0)], ids=str)
def test_nvfp4_of_nothing_has_a_finite_scale(anywhere, shape):
    q = quantize(anywhere.put(np.zeros(shape, BF16)), "nvfp4")
    assert_equal(1, q.tensor_scale)
    assert_same_bits(np.zeros(shape, BF16), dequantize(q))


@pytest.mark.parametrize("width", [1, 33, 1001])
def test_an_odd_width_ends_in_a_zero_half(anywhere, width):
    x = -np.ones((2, width), np.float32)
    x[1, -1] = np.nan
    q = quantize(anywhere.put(x), "mxfp4")
    assert (q.shape, q.codes.shape) == (x.shape, (2, width // 2 + 1))
    assert_equal(0, halves(q.codes)[:, -1])
    assert_same_bits(to_numpy(dequantize(q)), dequantize(Quantized(q.codes, q.scales, "mxfp4", width=width)))
    assert quantize(anywhere.put(np.ones((2, width + 1), np.float32)), "mxfp4", out=q).shape == (2, width + 1)


@pytest.mark.parametrize("scheme", ONE_BYTE, ids=str)
def test_the_swizzled_layout_follows_its_formula(anywhere, scheme):
    x = normal((2, 130, 290))
    plain = quantize(x, scheme).scales.view(np.uint8)
    (r, c), tiles = np.indices(plain.shape[1:]), -(-plain.shape[2] // 4)
    expected = np.zeros((2, -(-plain.shape[1] // 128) * tiles * 512), np.uint8)
    expected[:, (r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = plain
    q = quantize(anywhere.put(x), scheme, layout="swizzled")
    assert_equal(expected, to_numpy(q.scales).view(np.uint8))
    assert_same_bits(dequantize(quantize(x, scheme)), dequantize(q))


@for_all(
    arrays(),
    st.sampled_from(ONE_BYTE),
    st.sampled_from(["swizzled", "swizzled", "column", "packed"]),
    with_jax=True,
)
def test_every_layout_equals_the_reference(kernels, x, scheme, layout):
    is_nvfp4 = "nvfp4" in str(scheme)
    check_round_trip(
        kernels, kernels.computable(x), scheme, layout="row" if is_nvfp4 and layout == "packed" else layout
    )


@pytest.mark.sampled("cpu75")
@pytest.mark.parametrize("scheme", ONE_BYTE, ids=str)
def test_with_the_gate_and_a_mask(kernels, scheme):
    x, counts = normal((3, 40, 2 * 160), np.float16), np.array([40, 0, 17])
    x[..., :160] = 32  # SiLU is exact here
    x[1], x[2, 17:] = 6e4, np.nan
    options = {"layout": "swizzled", "activation": "silu_and_mul"}
    assert_same_quantized(quantize(x[0], scheme, **options), quantize(kernels.put(x[0]), scheme, **options))
    got = quantize(kernels.put(x), scheme, masked_m=kernels.put(counts), **options)
    assert_same_bits(dequantize(quantize(x, scheme, masked_m=counts, **options)), dequantize(got))


X = np.ones((2, 32), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Scheme("int8", (1, 32), "mx"), "element must be a float format"),
        (lambda: Scheme("e4m3", (1, 16), "nvfp4"), "needs element 'e2m1'"),
        (lambda: Scheme("e2m1", (1, 32), "nvfp4"), "and a block in"),
        (lambda: quantize(X, layout="swizzled"), "needs MX or NVFP4"),
        (lambda: quantize(X, "nvfp4", layout="packed"), "holds only exponents"),
        (lambda: quantize(X, "mxfp4", tensor_scale=1.0), "tensor_scale needs NVFP4"),
        (lambda: quantize(X, "nvfp4", tensor_scale=2.0**-125), r"at least 2\^-120"),
        (
            lambda: Quantized(*map(vars(quantize(X, "nvfp4")).get, ["codes", "scales", "scheme"])),
            "must be given",
        ),
        (
            lambda: Quantized(*map(vars(quantize(X, "mxfp4")).get, ["codes", "scales", "scheme"]), width=30),
            "width",
        ),
    ],
)
def test_bad_formats(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_out_may_hold_its_tensor_scale_in_an_array_with_axes(anywhere):
    x = normal((2, 32))
    ref, q = quantize(x, "nvfp4"), quantize(anywhere.put(2 * x), "nvfp4")
    out = Quantized(q.codes, q.scales, "nvfp4", tensor_scale=q.tensor_scale.reshape(1))
    assert_same_bits(ref.tensor_scale.reshape(1), quantize(anywhere.put(x), "nvfp4", out=out).tensor_scale)
