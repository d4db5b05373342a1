"""DeepGEMM's functions."""

import itertools

import numpy as np
import pytest

import cuquant
from cuquant.testing import assert_equal

from ..support.checks import E4M3, assert_same_bits, normal


def formula(x, axes, use_ue8m0):
    x = x.astype(np.float32)
    scales = np.maximum(abs(x).max(axes, keepdims=True), np.float32(1e-4)) * np.float32(1 / 448)
    if use_ue8m0:
        scales = (2 ** np.ceil(np.log2(scales.astype(np.float64)))).astype(np.float32)
    return (x * (1 / scales)).astype(E4M3), scales


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(
    ("kind", "rows", "cols"), [("token", 1, 128), ("channel", 128, 1), ("block", 128, 128)]
)
def test_block_casts(anywhere, kind, rows, cols, use_ue8m0):
    x = normal((256, 384))
    x[:128, :128] *= 1e-6  # under the floor
    codes, scales = formula(x.reshape(-1, rows, 384 // cols, cols), (1, 3), use_ue8m0)
    got = getattr(cuquant, f"per_{kind}_cast_to_fp8")(anywhere.put(x), use_ue8m0=use_ue8m0)
    assert_same_bits(codes.reshape(x.shape), got[0])
    assert_same_bits(scales.squeeze((1, 3)), got[1])


@pytest.mark.parametrize("shape", [(2, 3, 5, 16), (3, 1, 20)], ids=str)
def test_every_choice_of_dims(anywhere, shape):
    x = normal(shape)
    for keep in itertools.product([False, True], repeat=x.ndim):
        dims = [axis - x.ndim for axis in reversed(range(x.ndim)) if keep[axis]]
        codes, scales = formula(x, tuple(axis for axis in range(x.ndim) if not keep[axis]), False)
        got = cuquant.per_custom_dims_cast_to_fp8(anywhere.put(x), dims)
        assert got[0].flags.c_contiguous
        assert_same_bits(codes, got[0])
        assert_same_bits(scales.squeeze(), got[1])


def test_ceil_to_ue8m0(anywhere):
    pairs = [(0, 0), (-0.0, 0), (1, 1), (-3, 4), (1 + 2**-23, 2), (2**-149, 2**-126), (2**-126, 2**-126)]
    pairs += [(2**127, 2**127), (2**127 * 1.01, np.inf), (-np.inf, np.inf), (np.nan, np.nan)]
    x, expected = np.array(pairs, np.float32).T
    assert_same_bits(expected, cuquant.ceil_to_ue8m0(anywhere.put(x)))
    assert_same_bits(np.array(4, np.float32), cuquant.ceil_to_ue8m0(anywhere.put(np.array(3, np.float16))))


def test_integers():
    assert_equal([0, 1, 1, 2], [cuquant.ceil_div(n, 128) for n in (0, 1, 128, 129)])
    assert_equal([0, 128, 128, 256], [cuquant.align(n, 128) for n in (0, 1, 128, 129)])
    assert_equal(3, cuquant.ceil_div(np.uint32(300), 128))
