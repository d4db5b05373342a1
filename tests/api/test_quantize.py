"""Quantization against values worked out by hand, and at the edges of every format."""

import itertools
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import cuquant
from cuquant import Quantized, Scheme, dequantize, quantize, to_numpy
from cuquant._formats.elements import ELEMENTS
from cuquant._formats.schemes import SCHEMES
from cuquant.testing import assert_equal

from ..support.checks import BF16, assert_same_bits, assert_same_quantized, check_round_trip, normal
from ..support.strategies import FLOATS, SIDES, SYMMETRIC, VIEWS, laid_out


def f32(values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("element", "values", "codes"),
    [
        ("int8", [127, 0.5, 1.5, 2.5, -0.5, -126.5, 0.51], [127, 0, 2, 2, 0, -126, 1]),
        ("e4m3", [448, 17, 19, 17.01, 2**-10, 3 * 2**-10, -432], [448, 16, 20, 18, 0, 2**-8, -448]),
        ("e5m2", [57344, 9, 11, 9.01, 2**-17, 3 * 2**-17], [57344, 8, 12, 10, 0, 2**-15]),
    ],
)
def test_ties_go_to_even(anywhere, element, values, codes):
    q = quantize(anywhere.put(f32(values)), Scheme(element))
    assert_equal(f32([1]), q.scales)
    assert_equal(f32(codes), q.codes)


@pytest.mark.parametrize("element", SYMMETRIC)
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_every_16_bit_value_encodes_as_the_reference_does(kernels, element, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    check_round_trip(kernels, x, Scheme(element, None), tensor_scale=1.0)


@pytest.mark.parametrize("element", ELEMENTS)
def test_every_code_decodes_as_the_reference_does(kernels, element):
    codes = np.tile(np.arange(256, dtype=np.uint8).view(ELEMENTS[element].dtype), (6, 1))
    scales, scheme = f32([[1], [0.3], [2**-126], [2**-140], [3e36], [0]]), Scheme(element, (1, None))
    zeros = {} if element in SYMMETRIC else {"zero_points": np.uint8([[0], [7], [15], [8], [255], [1]])}
    there = {name: kernels.put(array) for name, array in zeros.items()}
    for dtype in FLOATS:
        got = dequantize(Quantized(kernels.put(codes), kernels.put(scales), scheme, **there), dtype)
        assert_same_bits(dequantize(Quantized(codes, scales, scheme, **zeros), dtype), got)


@pytest.mark.sampled("cpu90", "cpu75")
@pytest.mark.parametrize("block", list(itertools.product(SIDES, SIDES)), ids=str)
def test_every_block_shape(kernels, block):
    check_round_trip(kernels, normal((2, 260, 272)), Scheme(block=block))


@pytest.mark.parametrize("block", [(1, 1), (1, 16), (16, 1), (32, 64), (1, None), (None, 16), (None, None)])
def test_the_reference_scales_each_block_alone(block):
    x = normal((2, 40, 70), np.float32)
    q, (rows, cols) = quantize(x, Scheme("int8", block)), (block[0] or 40, block[1] or 70)
    for b, i, j in np.ndindex(q.scales.shape):
        part = b, slice(i * rows, (i + 1) * rows), slice(j * cols, (j + 1) * cols)
        assert q.scales[b, i, j] == abs(x[part]).max() * f32(1 / 127)
        assert (q.codes[part] == np.rint(x[part] * (1 / q.scales[b, i, j]))).all()


@pytest.mark.sampled("cpu75")
@pytest.mark.parametrize(
    ("shape", "dtype", "block"),
    [
        ((3, 7168), BF16, (1, None)),
        ((2, 40_001), BF16, (1, None)),
        ((2, 70_000), BF16, (1, None)),
        ((2, 33_000), np.float32, (1, None)),
        ((300, 520), np.float32, (256, 256)),
        ((2, 5000, 24), BF16, (None, 1)),
        ((3, 40, 2000), BF16, None),
        ((16, 1024), BF16, None),
        ((5, 3277), BF16, None),
    ],
)
def test_blocks_that_fill_a_tile_or_more(kernels, shape, dtype, block):
    x = normal(shape, dtype)
    check_round_trip(kernels, x, Scheme(block=block))
    check_round_trip(kernels, laid_out(x, "transposed"), Scheme(block=block))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("scheme", ["fp8", "fp8_block", "fp8_tensor"])
def test_views(anywhere, view, scheme):
    x = normal((2, 3, 24, 144))
    assert_same_quantized(quantize(x, scheme), quantize(anywhere.put(laid_out(x, view)), scheme))


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype(np.float64)], ids=str)
def test_read_only_and_byte_swapped_numpy_arrays(dtype):
    x = normal((3, 128), dtype)
    swapped = x.byteswap().view(dtype.newbyteorder())
    swapped.flags.writeable = False
    assert_same_quantized(quantize(x), quantize(swapped))
    assert_same_bits(cuquant.hadamard_transform(x), cuquant.hadamard_transform(swapped))


@pytest.mark.parametrize("shape", [(0,), (0, 128), (5, 0), (0, 0), (0, 3, 128), (2, 0, 16)], ids=str)
@pytest.mark.parametrize("scheme", [*SCHEMES.values(), Scheme(block=(None, 1)), Scheme(block=(None, None))])
def test_empty_arrays(anywhere, shape, scheme):
    q = quantize(anywhere.put(np.zeros(shape, BF16)), scheme)
    assert (q.shape, dequantize(q).shape) == (shape, shape)
    assert_equal(
        1 if scheme.block in (None, (None, None)) else 2.0**-126, to_numpy(q.scales).astype(np.float32)
    )


@pytest.mark.parametrize("rule", ["float32", "pow2"])
def test_zero_and_subnormal_blocks(anywhere, rule):
    x = f32([[0, 0], [2**-130, -(2**-135)], [2**-149, 0]])
    q = quantize(anywhere.put(x), Scheme(scale=rule))
    assert_equal(2.0**-126, q.scales)
    assert_equal(f32([[0, 0], [2**-130, -(2**-135)], [0, 0]]), dequantize(q))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_largest_value_stays_finite(anywhere, dtype):
    largest = ml_dtypes.finfo(dtype).max
    x = np.array([largest, -largest], dtype)
    assert_same_bits(x, dequantize(quantize(anywhere.put(x), Scheme(scale="pow2"))))


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_spoils_its_own_block_only(anywhere, element, poison):
    x = np.ones((2, 384), BF16)
    x[1, 200] = poison
    spoiled = np.zeros(x.shape, bool)
    spoiled[1, 128:256] = True
    scheme = SCHEMES[element] if ELEMENTS[element].rules else Scheme(element, scale="pow2")
    y = to_numpy(dequantize(quantize(anywhere.put(x), scheme), np.float32))
    assert_equal(spoiled, np.isnan(y))
    # 7 and 15 times a scale that is rounded to bfloat16.
    assert_equal({"int4": 7 * 137 / 1024, "uint4": 15 * 137 / 2048}.get(element, 1), y[~spoiled])


def test_power_of_two_scales_round_up_by_one_bit(anywhere):
    exact = f32([[448 * 2.0**e] for e in (-100, -3, 0, 90)])
    scheme = Scheme(scale="pow2")
    assert_equal(exact / 448, quantize(anywhere.put(exact), scheme).scales)
    assert_equal(exact / 224, quantize(anywhere.put(np.nextafter(exact, f32(np.inf))), scheme).scales)


def test_values_beyond_a_given_scale_saturate(anywhere):
    q = quantize(anywhere.put(f32([2, 897, 931, -1e30, np.inf])), "fp8_tensor", tensor_scale=2)
    assert_equal(f32([1, 448, 448, -448, 448]), q.codes)
    assert_same_bits(f32(2), q.scales)


def test_a_given_scale_is_copied_and_may_be_the_output(anywhere):
    x, scale = anywhere.put(f32([2, 4])), anywhere.put(f32([2]))
    q = quantize(x, "fp8_tensor", tensor_scale=scale)
    scale[...] = 9
    assert_equal(x, dequantize(q))
    assert_equal(f32([2, 1]), quantize(x[::-1], "fp8_tensor", tensor_scale=q.scales, out=q).codes)


def test_pickles_of_functions_name_public_modules():
    for name in cuquant.__all__:
        if callable(function := getattr(cuquant, name)):
            assert b"cuquant._" not in pickle.dumps(function)
            assert pickle.loads(pickle.dumps(function)) is function


def test_out_must_have_the_arrays_of_its_scheme():
    x = normal((2, 32))
    for scheme, tensor_scale in ("nvfp4", None), ("fp8", np.ones((), np.float32)):
        out = quantize(x, scheme)
        out.tensor_scale = tensor_scale
        with pytest.raises(ValueError, match="out must have the arrays"):
            quantize(x, scheme, out=out)


def test_pickles_name_public_classes_only():
    q = quantize(normal((2, 16)), axis=np.int64(0))
    assert b"cuquant._" not in pickle.dumps(q)
    assert_same_quantized(q, pickle.loads(pickle.dumps(q)))


@pytest.mark.parametrize("axis", [0, 1, -2, 2])
def test_axis_is_moved_last_and_back(anywhere, axis):
    x = normal((16, 130, 24))
    q, moved = quantize(anywhere.put(x), axis=axis), quantize(np.moveaxis(x, axis, -1))
    assert_same_bits(moved.codes, q.codes)
    y, out = dequantize(q), anywhere.empty(x.shape, BF16)
    assert q.shape == x.shape
    assert y.flags.c_contiguous
    assert_same_bits(np.moveaxis(dequantize(moved), -1, axis), y)
    assert_same_bits(y, dequantize(q, out=out))


def test_float64_is_rounded_to_float32_first(anywhere):
    x = np.random.default_rng(0).standard_normal((3, 200)) * [[1], [1e-40], [1e30]]
    assert_same_quantized(quantize(x.astype(np.float32)), quantize(anywhere.put(x)))


def test_an_out_between_the_rows_of_the_input_is_allowed(anywhere):
    x = normal((4, 128))
    memory = anywhere.put(np.concatenate([x.view(np.int8), np.zeros((4, 128), np.int8)], axis=1))
    out = Quantized(memory[:, 256:], anywhere.empty((4, 1), np.float32), "int8")
    assert_same_quantized(quantize(x, "int8"), quantize(memory.view(BF16)[:, :128], "int8", out=out))


def test_the_interpreter_takes_every_input_to_the_reference(kernels, monkeypatch):
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    x = normal((3, 5, 130))
    q = quantize(on_device := kernels.put(x), axis=1)
    assert isinstance(q.codes, type(on_device))
    assert_same_quantized(quantize(x, axis=1), q)
    assert_same_bits(dequantize(quantize(x, axis=1)), dequantize(q))


@pytest.mark.parametrize("width", [4096, 129])
@pytest.mark.parametrize(
    "call", [*(lambda x, s=s: dequantize(quantize(x, s)) for s in SCHEMES), cuquant.hadamard_transform]
)
def test_the_reference_peaks_under_eight_times_its_input(call, width):
    x = np.ones((2**22 // width, width), BF16)
    tracemalloc.start()
    call(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes + peak < 8 * x.nbytes
