"""Comparisons that several test files share."""

import hashlib

import ml_dtypes
import numpy as np

import cuquant
from cuquant import to_numpy
from cuquant._formats.matrices import core_matrix, order_of
from cuquant.testing import assert_close, assert_equal

BF16 = np.dtype(ml_dtypes.bfloat16)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
TRANSFORMS = {1: cuquant.hadamard_transform} | {
    k: getattr(cuquant, f"hadamard_transform_{k}n") for k in (12, 20, 28, 40)
}


def normal(shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def bits(array):
    """The bit patterns, with one pattern for every NaN."""
    array = to_numpy(array)
    return np.where(np.isnan(array.astype(np.float32)), -1, array.view(f"u{array.itemsize}").astype(np.int64))


def values(q):
    return to_numpy(cuquant.dequantize(q, unrotate=False))


def assert_same_bits(ref, got):
    ref, got = to_numpy(ref), to_numpy(got)
    assert (got.dtype, got.shape) == (ref.dtype, ref.shape)
    assert_equal(bits(ref), bits(got))


def assert_same_quantized(ref, got):
    assert (got.scheme, got.shape, got.dtype) == (ref.scheme, ref.shape, ref.dtype)
    assert_same_bits(ref.scales, got.scales)
    assert_same_bits(ref.codes, got.codes)
    if ref.tensor_scale is not None:
        assert_same_bits(ref.tensor_scale, got.tensor_scale)
    if ref.zero_points is not None:
        assert_same_bits(ref.zero_points, got.zero_points)


def assert_nearly_same_values(want, found, scheme):
    """But for a few, whose codes are a step apart."""
    want, found = want.astype(np.float32), found.astype(np.float32)
    differences, peak = abs(want - found), abs(want).max(initial=0)
    assert (differences > 1e-5 * peak).sum() <= 2 + 0.005 * want.size
    step = {"int8": 1 / 60, "e4m3": 1 / 8, "e5m2": 1 / 4, "e2m1": 1 / 2, "int4": 1 / 6, "uint4": 1 / 6}
    assert differences.max(initial=0) <= step[scheme.element] * peak


def assert_nearly_same_quantized(ref, got):
    assert (got.scheme, got.rotation, got.layout, got.dtype) == (
        ref.scheme,
        ref.rotation,
        ref.layout,
        ref.dtype,
    )
    assert (got.shape, got.scales.shape) == (ref.shape, ref.scales.shape)
    want, found = (to_numpy(cuquant.dequantize(q, np.float32, unrotate=False)) for q in (ref, got))
    assert_nearly_same_values(want, found, ref.scheme)


def check_round_trip(target, x, scheme, **options):
    """Quantize and dequantize on a target, bit for bit as the reference does."""
    ref, got = cuquant.quantize(x, scheme, **options), cuquant.quantize(target.put(x), scheme, **options)
    assert_same_quantized(ref, got)
    assert_same_bits(cuquant.dequantize(ref), cuquant.dequantize(got))


def sylvester(order):
    i = np.arange(order)
    return np.where(np.bitwise_count(i[:, None] & i) % 2, -1.0, 1.0)


def exact_transform(x, order):
    """Pad, multiply by dense matrices in float64, and crop."""
    width = order * (8 if order == 1 else 4)
    while width < x.shape[-1]:
        width *= 2
    x = x.astype(np.float32 if x.dtype == np.float64 else x.dtype).astype(np.float64)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])
    low = min(width // order, 256)
    core = core_matrix(order)
    high = np.kron(np.kron(sylvester(order // len(core)), core), sylvester(width // order // low))
    return (high @ padded.reshape(-1, len(high), low) @ sylvester(low)).reshape(padded.shape)[
        ..., : x.shape[-1]
    ]


def exact_rotation(x, rotation, inverse=False):
    """By dense matrices, in float64."""
    block = rotation.block or x.shape[-1]
    low = min(block // order_of(block), 1024)
    high, signs = cuquant.hadamard_matrix(block // low).astype(np.float64), 1
    if rotation.seed is not None:
        stream = hashlib.shake_128(rotation.seed.to_bytes(8, "little")).digest(block // 8 + 1)
        signs = 1.0 - 2 * np.unpackbits(np.frombuffer(stream, np.uint8), count=block, bitorder="little")
    y = x.astype(np.float32 if x.dtype == np.float64 else x.dtype).astype(np.float64).reshape(-1, block)
    y = (
        (high.T if inverse else high)
        @ (y if inverse else y * signs).reshape(-1, len(high), low)
        @ sylvester(low)
    )
    return (y.reshape(-1, block) * (signs if inverse else 1)).reshape(x.shape) / block**0.5


def check_rotation(target, x, rotation, inverse=False, axis=-1):
    got = cuquant.rotate(target.put(x), rotation, inverse=inverse, axis=axis)
    exact = exact_rotation(np.moveaxis(x, axis, -1), rotation, inverse)
    assert_one_rounding(np.moveaxis(exact, -1, axis), got, x.dtype)


def check_fused(target, x, scheme, rotation, **options):
    """Sums come in another order, so that a few values may round the other way."""
    there = {k: target.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    ref = cuquant.quantize(x, scheme, rotation=rotation, **options)
    got = cuquant.quantize(target.put(x), scheme, rotation=rotation, **there)
    assert_nearly_same_quantized(ref, got)
    moved = np.moveaxis(to_numpy(cuquant.dequantize(got, np.float32, unrotate=False)), ref.axis, -1)
    exact = np.moveaxis(exact_rotation(moved, ref.rotation, inverse=True), -1, ref.axis)
    assert_one_rounding(exact, cuquant.dequantize(got), x.dtype)


def check_transform(target, x, order, scale=0.125):
    assert_one_rounding(exact_transform(x, order) * scale, TRANSFORMS[order](target.put(x), scale), x.dtype)


def assert_one_rounding(exact, got, dtype):
    got = to_numpy(got)
    assert got.dtype == (np.float32 if dtype == np.float64 else dtype)
    if got.dtype == np.float32:
        assert_close(exact, got, maxtol=3e-6, rmstol=4e-7, verbose=False)
    else:
        assert_close(exact, got, verbose=False)
        # One rounding: no worse than rounding the exact result, but for float32's own noise.
        error, rounding = (
            np.linalg.norm(y.astype(np.float64) - exact) for y in (got, exact.astype(got.dtype))
        )
        assert error <= 1.01 * rounding + 1e-6 * np.linalg.norm(exact)
