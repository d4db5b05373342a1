"""Operands for products, and the check against float64."""

from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from cuquant import Quantized, dequantize, matmul, quantize, to_numpy
from cuquant._ops.matmul import few_rows, tilings

from . import targets
from .checks import BF16, normal


def uneven(shape, dtype=BF16, seed=0):
    """Normal values whose size changes along the last two axes, so that a scale in the wrong place shows."""
    random, x = np.random.default_rng([seed, *shape]), normal(shape, np.float32, seed + sum(shape))
    x *= 2 ** random.uniform(-2, 2, (*shape[:-1], 1))
    return (x * np.repeat(2 ** random.uniform(-2, 2, shape[-1] // 64 + 1), 64)[: shape[-1]]).astype(dtype)


def operand(target, shape, scheme, dtype=BF16, seed=0, **options):
    """Quantized by the reference, which compiles nothing."""
    x = uneven(shape, dtype, seed)
    return placed(target, quantize(x, scheme, **options) if scheme else x)


def placed(target, x):
    if not isinstance(x, Quantized):
        return target.put(x)
    result = x.__copy__()
    vars(result).update({name: target.put(a) for name, a in vars(x).items() if isinstance(a, np.ndarray)})
    return result


def mT(x):
    return x.mT if isinstance(x, Quantized) else x.swapaxes(-1, -2)


@contextmanager
def tiled(place, tiling):
    with (
        targets.get(place).active() as target,
        mock.patch.object(tilings, "choose", return_value=tiling),
        mock.patch.object(few_rows, "takes", return_value=False),
    ):
        if target.backend.gpu.arch != 90:
            pytest.skip("not Hopper")
        target.backend._program.cache_clear()
        yield target
        target.backend._program.cache_clear()


def exact(x):
    if isinstance(x, Quantized):
        host = x.__copy__()
        vars(host).update({name: to_numpy(a) for name, a in vars(x).items() if hasattr(a, "nbytes")})
        x = dequantize(host, np.float32)
    return to_numpy(x).astype(np.float64)


def noise_of(a, b):
    """A bound on each sum's error, over the root of its terms' squares: about six standard deviations."""
    schemes = [x.scheme for x in (a, b) if isinstance(x, Quantized)]
    if not schemes:
        return 2e-5
    along = all(
        isinstance(x, Quantized) and x.axis % x.ndim == max(x.ndim - i, 0) for i, x in ((1, a), (2, b))
    )
    wide = all(not s.block or (s.block[1] or 128) >= 128 for s in schemes)
    if along and wide and a.rotation == b.rotation and not a.rotation:
        if all(s.element == "int8" for s in schemes):
            return 2e-5
        if all(s.element in ("e4m3", "e5m2") for s in schemes):
            return 3e-3  # the tensor cores' own
    return 2e-2  # of rounding the operands to bfloat16


def assert_product(got, a, b, bias=None):
    y = exact(b)
    _assert_sums(
        to_numpy(got), a, b, exact(a), y, 0 if bias is None else exact(bias).reshape(bias.shape[: y.ndim - 1])
    )


def _assert_sums(got, a, b, x, y, bias):
    """`x` and `y` are some or all of the operands' values."""
    want = x @ y + bias
    if any(getattr(side, "rotation", None) for side in (a, b)):  # which mixes the sizes of the terms
        x, y = np.ones_like(x) * abs(x).max(initial=0), np.ones_like(y) * abs(y).mean()
    assert got.shape == want.shape
    rounding = ml_dtypes.finfo(got.dtype).eps.astype(np.float64) / 2 * abs(want) + 2**-24
    error = abs(got.astype(np.float64) - want)
    np.testing.assert_array_less(error, 1.01 * rounding + noise_of(a, b) * np.sqrt(x**2 @ y**2))


def assert_groups(got, a, b, sizes, bias=0):
    """`b` is (experts, K, N)."""
    got, x, y, first = to_numpy(got), exact(a), exact(b), 0
    assert got.shape == (len(x), y.shape[-1])
    for size, weights, added in zip(sizes, y, np.broadcast_to(bias, (len(y), y.shape[-1])), strict=True):
        rows = slice(first, first := min(first + max(int(size), 0), len(x)))
        _assert_sums(got[rows], a, b, x[rows], weights, added.astype(np.float64))
    assert not got[first:].any()


def assert_masked(got, a, b, counts, bias=0):
    got, x, y, batch = to_numpy(got), exact(a), exact(b), np.shape(counts)
    assert got.shape == (*x.shape[:-1], y.shape[-1])
    y, bias = np.broadcast_to(y, batch + y.shape[-2:]), np.broadcast_to(bias, batch + y.shape[-1:])
    for expert, count in np.ndenumerate(counts):
        live = slice(max(count, 0))
        _assert_sums(got[expert][live], a, b, x[expert][live], y[expert], bias[expert].astype(np.float64))


def check_groups(target, a, w, sizes, bias=None, **options):
    """`w` is (experts, N, K). The sizes and the bias are on the host."""
    there = None if bias is None else target.put(bias)
    got = matmul(a, mT(w), bias=there, group_sizes=target.put(np.asarray(sizes)), **options)
    assert_groups(got, a, mT(w), sizes, 0 if bias is None else bias)
    return got


def check_masked(target, a, w, counts, bias=None, given=True, **options):
    there = None if bias is None else target.put(bias)
    got = matmul(a, mT(w), bias=there, masked_m=target.put(np.asarray(counts)) if given else None, **options)
    assert_masked(got, a, mT(w), counts, 0 if bias is None else bias)


def check_product(a, b, bias=None, **options):
    got = matmul(a, b, bias=bias, **options)
    assert got.dtype == options.get("dtype", np.float32 if a.dtype == np.float64 else a.dtype)
    assert_product(got, a, b, bias)
    return got
