"""The Hadamard transforms."""

import hashlib

import numpy as np
import pytest

import cuquant
from cuquant.testing import assert_equal

from ..support.checks import BF16, TRANSFORMS, assert_same_bits, check_transform, normal
from ..support.strategies import VIEWS, laid_out

WIDTHS = [(1, 1 << log) for log in range(3, 16)] + [
    (k, k << log) for k in (12, 20, 28, 40) for log in range(2, 11)
]


@pytest.mark.parametrize(
    ("order", "digest"),
    [(12, "862ec4fbae3ba2a8"), (20, "9fb6a69379ab64f7"), (28, "43bce2e98e9fcf6e"), (40, "b36c95bcae918f98")],
)
def test_the_matrices_never_change(anywhere, order, digest):
    columns = cuquant.to_numpy(TRANSFORMS[order](anywhere.put(np.eye(4 * order, dtype=np.float32))))
    matrix = columns[::4, ::4].T
    assert_equal(order * np.eye(order), matrix @ matrix.T)
    assert hashlib.sha256(matrix.astype(np.int8).tobytes()).hexdigest()[:16] == digest


@pytest.mark.sampled("cpu90", "cpu75")
@pytest.mark.parametrize("dtype", [BF16, np.float32], ids=["bfloat16", "float32"])
@pytest.mark.parametrize(("order", "width"), WIDTHS)
def test_every_width(kernels, order, width, dtype):
    check_transform(kernels, normal((max(7, 20_000 // width + 1), width), dtype), order)


@pytest.mark.parametrize("order", TRANSFORMS)
@pytest.mark.parametrize("width", [1, 3, 137, 1000, 4099, 11008])
def test_padding_and_cropping(anywhere, order, width):
    check_transform(anywhere, normal((2, 3, width), np.float16), order)


@pytest.mark.parametrize(("order", "width"), [(1, 20_001), (28, 28_000), (40, 40_959)])
def test_wide_cropped_rows(kernels, order, width):
    check_transform(kernels, normal((4, width)), order)


@pytest.mark.parametrize("view", VIEWS)
def test_views(anywhere, view):
    check_transform(anywhere, laid_out(normal((2, 3, 5, 256)), view), 1)


@pytest.mark.parametrize("shape", [(0,), (0, 64), (3, 0), (2, 0, 8)], ids=str)
def test_empty_arrays(anywhere, shape):
    y = cuquant.hadamard_transform(anywhere.put(np.zeros(shape, BF16)))
    assert (y.shape, y.dtype) == (shape, BF16)


def test_subnormals_are_kept(anywhere):
    x = np.zeros((2, 64), np.float32)
    x[:, 0] = 2**-140
    assert_equal(2.0**-141, cuquant.hadamard_transform(anywhere.put(x), 0.5))


def test_sums_do_not_overflow_float16(anywhere):
    y = cuquant.hadamard_transform(anywhere.put(np.full(1024, 65504, np.float16)), 1 / 1024)
    assert_equal(np.eye(1, 1024)[0] * 65504, y)


def test_nan_stays_in_its_row(anywhere):
    x = np.ones((9, 32), BF16)
    x[4, 7] = np.nan
    y = cuquant.to_numpy(cuquant.hadamard_transform(anywhere.put(x)))
    assert_equal(np.broadcast_to(np.arange(9)[:, None] == 4, x.shape), np.isnan(y))


def test_many_rows_give_the_same_result_every_time(kernels):
    x = kernels.put(normal((8193, 32)))
    assert_same_bits(cuquant.hadamard_transform(x), cuquant.hadamard_transform(x))


@pytest.mark.parametrize("width", [32, 4096])
def test_a_contiguous_array_that_starts_off_a_vector(kernels, width):
    check_transform(kernels, normal(3 * width + 3)[3:].reshape(3, width), 1)
