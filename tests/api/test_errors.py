"""Bad input is refused before anything is written, by a message that names the argument and what works."""

import numpy as np
import pytest

import cuquant
from cuquant import Quantized, Scheme, dequantize, quantize
from cuquant.testing import assert_equal

from ..support.checks import BF16, E4M3

FUNCTIONS = [quantize, cuquant.per_token_cast_to_fp8, cuquant.hadamard_transform, cuquant.ceil_to_ue8m0]
FUNCTIONS += [lambda x: cuquant.per_custom_dims_cast_to_fp8(x, [0]), lambda x: quantize(x, axis=0)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_bad_arrays(anywhere, function):
    for dtype in np.int32, np.bool_, np.complex64, E4M3:
        with pytest.raises(TypeError, match=f"x must be float16, .* got {np.dtype(dtype)}"):
            function(anywhere.put(np.zeros(4, dtype)))
    with pytest.raises(TypeError, match=r"x must be a NumPy, CuPy, JAX or DLPack array, got .*list"):
        function([1.0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: quantize(x, "fp9"), ValueError, "scheme.*'fp8_block'.*got 'fp9'"),
        (lambda x: quantize(x, ["fp8"]), TypeError, "scheme"),
        (lambda x: quantize(x[0, :1].reshape(())), ValueError, "x must have at least one axis"),
        (lambda x: quantize(x, axis=2), ValueError, "axis must be from -2 to 1 .* got 2"),
        (lambda x: quantize(x, axis=-1.0), TypeError, "axis must be an integer"),
        (lambda x: quantize(x, tensor_scale=1.0), ValueError, "tensor_scale needs NVFP4, or"),
        (lambda x: quantize(x, "fp8_tensor", tensor_scale=0), ValueError, "tensor_scale must be positive"),
        (
            lambda x: quantize(x, "fp8_tensor", tensor_scale=np.nan),
            ValueError,
            "tensor_scale must be positive",
        ),
        (lambda x: quantize(x, "fp8_tensor", tensor_scale="1"), TypeError, "tensor_scale"),
        (lambda x: quantize(x, "fp8_tensor", tensor_scale=x[0, :1]), TypeError, "tensor_scale .* float32"),
        (lambda x: quantize(x, "fp8_tensor", tensor_scale=quantize(x).scales), ValueError, "one element"),
        (lambda x: quantize(x, Scheme("int8", None, "pow2"), tensor_scale=0.3), ValueError, "power of two"),
        (lambda x: quantize(x, out=x), TypeError, "out must be a Quantized"),
        (lambda x: quantize(x, out=quantize(x, "int8")), ValueError, "out must have the scheme"),
        (lambda x: quantize(x, out=quantize(x[:2])), ValueError, r"out.codes must have shape \(4, 32\)"),
        (
            lambda x: quantize(x, layout="columns"),
            ValueError,
            "layout must be one of 'row', .* got 'columns'",
        ),
        (lambda x: quantize(x, layout="packed"), ValueError, "layout 'packed' .* needs scale='pow2'"),
        (
            lambda x: quantize(x, "fp8_tensor", layout="column"),
            ValueError,
            "layout must be 'row' for a whole",
        ),
        (
            lambda x: quantize(x, out=quantize(x, layout="column")),
            ValueError,
            "out must have the layout 'row'",
        ),
        (lambda x: quantize(x, activation="gelu"), ValueError, "activation.*'silu_and_mul', .* got 'gelu'"),
        (lambda x: quantize(x[:, 1:], activation="silu_and_mul"), ValueError, r"even width.*\(4, 31\)"),
        (lambda x: quantize(x[None], masked_m=[1]), TypeError, "masked_m must be a NumPy"),
        (
            lambda x: quantize(x[None], masked_m=x[0, :1]),
            TypeError,
            "masked_m must be int32 or int64, got bfl",
        ),
        (
            lambda x: quantize(x, masked_m=x.view(np.int32)[0, :4]),
            ValueError,
            r"masked_m needs .*\(experts, ",
        ),
        (
            lambda x: quantize(x[None], masked_m=x.view(np.int32)[0, :2]),
            ValueError,
            r"masked_m must have shape \(1,\)",
        ),
        (lambda x: cuquant.per_token_group_quant_8bit(x, 100), ValueError, r"group_size .* \(16, .* got 100"),
        (lambda x: cuquant.per_token_group_quant_8bit(x, 16.0), TypeError, "group_size"),
        (
            lambda x: cuquant.per_token_group_quant_8bit(x, 16, np.uint8),
            TypeError,
            "dst_dtype must be float8",
        ),
        (lambda x: cuquant.per_token_group_quant_8bit(x, 16, eps=-1), ValueError, "eps must be from 0"),
        (lambda x: cuquant.per_token_group_quant_8bit(x, 16, eps=None), TypeError, "eps must be a real"),
        (lambda x: dequantize(x), TypeError, "q must be a Quantized"),
        (lambda x: dequantize(quantize(x), np.int8), TypeError, "dtype must be float16"),
        (lambda x: dequantize(quantize(x), np.float32, out=x), TypeError, "out must have dtype float32"),
        (lambda x: dequantize(quantize(x), out=x[:2]), ValueError, r"out must have shape \(4, 32\)"),
        (lambda x: dequantize(quantize(x, axis=0), out=x.T), ValueError, r"out must have shape \(4, 32\)"),
        (lambda x: Quantized(x, quantize(x).scales, "fp8"), TypeError, "codes must be float8_e4m3fn"),
        (lambda x: Quantized(quantize(x).codes, x[:, :1], "fp8"), TypeError, "scales must be float32"),
        (
            lambda x: Quantized(quantize(x).codes, quantize(x).scales, "fp8_block"),
            ValueError,
            r"shape \(1, 1\)",
        ),
        (lambda x: cuquant.per_custom_dims_cast_to_fp8(x, [2]), ValueError, "dims must be from -2 to 1"),
        (lambda x: cuquant.per_custom_dims_cast_to_fp8(x, 0), TypeError, "dims must be a sequence"),
        (lambda x: cuquant.hadamard_transform(x, "1"), TypeError, "scale must be a real number"),
    ],
)
def test_bad_arguments(anywhere, call, error, message):
    x = anywhere.put(np.ones((4, 32), BF16))
    with pytest.raises(error, match=message):
        call(x)
    assert_equal(1, x)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"element": "e3m4"}, ValueError),
        ({"scale": None}, TypeError),
        ({"block": 128}, TypeError),
        ({"block": (1, 128.0)}, TypeError),
        ({"block": (1, 100)}, ValueError),
        ({"block": (1, 1, 128)}, ValueError),
    ],
)
def test_bad_schemes(options, error):
    with pytest.raises(error, match=f"{next(iter(options))} must be"):
        Scheme(**options)


def test_an_out_that_overlaps(anywhere):
    x = anywhere.put(np.ones((4, 32), np.float32))
    out = Quantized(x.view(np.int8)[:, 96:], anywhere.empty((4, 1), np.float32), "int8")
    with pytest.raises(ValueError, match=r"out\.codes must not share memory with x"):
        quantize(x, "int8", out=out)
    assert_equal(1, x)
    one_row = np.lib.stride_tricks.as_strided(np.zeros(32, np.float32), (4, 32), (0, 4))
    with pytest.raises(ValueError, match="out must not overlap itself"):
        dequantize(quantize(x), out=anywhere.put(one_row))


def test_a_read_only_out_leaves_the_other_untouched():
    out = quantize(np.zeros(4, np.float32))
    out.scales.flags.writeable = False
    with pytest.raises(ValueError, match=r"out\.scales must be writable"):
        quantize(np.ones(4, np.float32), out=out)
    assert_equal(0, out.codes)


def test_arrays_in_different_places(kernels):
    x = np.ones((4, 32), np.float32)
    with pytest.raises(ValueError, match=r"out\.codes must be where x is.*NumPy"):
        quantize(kernels.put(x), out=quantize(x))
    with pytest.raises(ValueError, match=r"masked_m must be where x is.*NumPy"):
        quantize(kernels.put(x[None]), masked_m=np.ones(1, np.int32))
    with pytest.raises(ValueError, match="scales must be where codes is, in NumPy"):
        Quantized(quantize(x).codes, quantize(kernels.put(x)).scales, "fp8")
