"""`assert_quantized_equal`."""

import numpy as np
import pytest

from cuquant import SCHEMES, Rotation, Scheme, quantize
from cuquant.testing import assert_quantized_equal

from ..support.checks import normal

X = normal((2, 40, 255), np.float32)


def bits(array):
    return array.view(f"u{array.itemsize}")


@pytest.mark.parametrize("scheme", [*SCHEMES, Scheme("uint4", None), Scheme(block=(None, 1))], ids=str)
def test_a_wrong_code_or_scale_is_found(scheme):
    ref, codes, scales = (quantize(X, scheme) for _ in range(3))
    assert_quantized_equal(ref, codes)
    bits(codes.codes)[1, 20, 64] ^= 4
    bits(scales.scales)[(-1,) * scales.scales.ndim] += 2
    for exact in True, False:
        with pytest.raises(AssertionError, match=r"codes .* in 1 of.*\n  block .*: at \[1, 20, (64|128)\]"):
            assert_quantized_equal(ref, codes, exact=exact)
        with pytest.raises(AssertionError, match="scales differ in 1 of"):
            assert_quantized_equal(ref, scales, exact=exact)


def test_layouts_padding_dead_rows_and_nan_blocks_do_not_count(library):
    x, counts = X.copy(), np.int32([3, 40])
    x[1, 5, 70] = np.nan
    ref, tri = quantize(x, "mxfp4"), quantize(x, "mxfp4", layout="swizzled", masked_m=counts)
    ref.codes[0, 3:], ref.codes[1, 5, 32:48], bits(ref.scales)[0, 3:] = 0x77, 0x12, 255
    ref.codes[..., -1] |= 0x50
    assert_quantized_equal(ref, tri)
    assert_quantized_equal(quantize(library.put(X), "mxfp8", layout="packed"), quantize(X, "mxfp8"))


@pytest.mark.parametrize("scheme", ["fp8", "int8_row", "int4", "uint4", "nvfp4", "mxfp4"])
def test_rare_roundings_pass_unless_it_must_be_exact(scheme):
    ref, near = quantize(X, scheme), quantize(X * np.float32(1 + 2**-23), scheme)
    bits(near.scales)[...] = bits(ref.scales) + (ref.scales.dtype == np.float32)
    bits(near.codes)[0, 0, np.argmax(bits(near.codes)[0, 0] % 16 == 2)] += 1
    near.tensor_scale = ref.tensor_scale
    assert_quantized_equal(ref, near, exact=False)
    with pytest.raises(AssertionError):
        assert_quantized_equal(ref, near)
    with pytest.raises(AssertionError, match="a step apart"):
        assert_quantized_equal(ref, quantize(X, scheme, stochastic_seed=0), exact=False)


def test_a_power_of_two_may_round_the_other_way_but_not_always():
    x = X.copy()
    x[0, 0, 0] = np.nextafter(np.float32(8), np.float32(0))
    over = np.where(x > 7, np.float32(8), x)
    assert_quantized_equal(quantize(x, "mxfp8"), quantize(over, "mxfp8"), exact=False)
    doubled = quantize(x, "mxfp8_up")
    bits(doubled.scales)[...] += 1
    doubled.codes[...] = (doubled.codes.astype(np.float32) / 2).astype(doubled.codes.dtype)
    with pytest.raises(AssertionError, match="a step apart"):
        assert_quantized_equal(quantize(x, "mxfp8_up"), doubled, exact=False)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (quantize(X[..., :128], "fp8"), "scheme"),
        (quantize(X[0, :, :128], "nvfp4"), "shape"),
        (quantize(X[..., :128], "nvfp4", rotation=Rotation(16), masked_m=np.int32([1, 2])), "rotation"),
        (quantize(X[..., :128], "nvfp4", masked_m=np.int32([1, 3])), "masked_m"),
        (quantize(X[..., :128] * 2, "nvfp4", masked_m=np.int32([1, 2])), "tensor_scale"),
    ],
)
def test_the_rest_must_match(other, message):
    with pytest.raises(AssertionError, match=f"expected {message}"):
        assert_quantized_equal(quantize(X[..., :128], "nvfp4", masked_m=np.int32([1, 2])), other)
