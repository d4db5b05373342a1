"""Rotations: their matrices, every way of running them, and the fused casts."""

import hashlib
import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import strategies as st

import cuquant
from cuquant import Quantized, Rotation, Scheme, dequantize, hadamard_matrix, quantize, rotate, to_numpy
from cuquant._formats.matrices import ORDERS
from cuquant.testing import assert_close, assert_equal

from ..support import strategies
from ..support.checks import (
    BF16,
    TRANSFORMS,
    assert_same_bits,
    check_fused,
    check_rotation,
    check_transform,
    normal,
)
from ..support.properties import for_all
from ..support.strategies import laid_out

DIGESTS = {
    12: "862ec4fbae3b",
    20: "9fb6a69379ab",
    28: "43bce2e98e9f",
    36: "1a7aed2f42a8",
    44: "401df984756a",
    52: "efb805568cd8",
    60: "2d9332996e4f",
    68: "17f1a2273987",
    76: "290dc2c593bb",
    84: "a0f4e862eede",
    100: "4bcfd77ba3bc",
    108: "52b6a64f00a2",
    140: "b9ff01506ffe",
    148: "1a8964dfe75c",
    172: "482fb02dc7f1",
    180: "d92ea8893513",
    684: "b51dda202220",
    924: "43a042d7e9d5",
}
MODEL_WIDTHS = [576, 2880, 3584, 5120, 7168, 9728, 10944, 11008, 12288, 14336, 15360, 17408, 17920, 18432]
MODEL_WIDTHS += [18944, 21504, 25600, 27648, 28672, 29568, 53248]
SEEDED = Rotation(seed=7)


@pytest.mark.parametrize("order", ORDERS[1:])
def test_the_matrices_never_change(order):
    matrix = hadamard_matrix(order)
    assert hashlib.sha256(matrix.tobytes()).hexdigest()[:12] == DIGESTS[order]
    assert_equal(order * np.eye(order), matrix.astype(np.float32) @ matrix.T.astype(np.float32))
    assert_equal(np.kron(matrix, [[1, 1], [1, -1]]), hadamard_matrix(2 * order))


def test_the_signs_never_change(anywhere):
    columns = to_numpy(rotate(anywhere.put(np.eye(32, dtype=np.float32)), Rotation(16, 2**63 + 5)))
    assert (
        "".join("+" if first > 0 else "-" for first in columns[:, 0] + columns[:, 16])
        == "++-+-++-+---++++" * 2
    )


@pytest.mark.sampled("cpu90")
@pytest.mark.parametrize("width", MODEL_WIDTHS)
def test_real_widths(anywhere, width):
    check_rotation(anywhere, normal((2, width)), SEEDED)
    check_rotation(anywhere, normal((1, width), np.float32), SEEDED, inverse=True)


@pytest.mark.sampled("cpu75")
@pytest.mark.parametrize("width", [65536, 2**20, 12 << 12, 12 << 16, 20 << 11, 28 << 11, 36 << 11, 180 << 9])
def test_very_wide_blocks(kernels, width):
    check_rotation(kernels, normal((1, width), np.float16), SEEDED, inverse=width % 3 == 0)


@pytest.mark.parametrize(("order", "width"), [(1, 70_000), (12, 50_000), (40, 81_920)])
def test_the_known_transforms_have_the_same_range(kernels, order, width):
    check_transform(kernels, normal((2, width)), order, 2**-8)


@st.composite
def cases(draw, kinds=("outliers",), most=30_000):
    """An array in any layout, and a rotation that suits it."""
    order = draw(st.sampled_from([1] * 8 + [12, 20, 28] * 2 + list(ORDERS)))
    block = order << draw(st.integers(0, max(8192 // order, 1).bit_length() - 1))
    width = block * draw(st.sampled_from([1, 1, 2, 3, max(1024 // block, 1)]))
    x = draw(strategies.arrays(strategies.shapes(st.just(width), most), kinds=kinds))
    return x, Rotation(block, draw(st.none() | st.integers(0, 2**64 - 1)))


@for_all(cases(("outliers", "ties", "zeros")), st.booleans(), with_jax=True)
def test_rotation_agrees_with_float64(kernels, case, inverse):
    x, rotation = case
    check_rotation(kernels, x / x.dtype.type(128), rotation, inverse)


@for_all(st.sampled_from([32, 48, 576, 896, 1376]), st.booleans(), st.integers(0, 2**32), with_jax=True)
def test_products_and_norms_are_kept_and_the_inverse_undoes(kernels, block, whole, seed):
    rotation = Rotation(block, seed)
    x, weights = (normal((3, block * (1 if whole else 2)), np.float32, seed + i) for i in range(2))
    y = rotate(kernels.put(x), rotation)
    rotated, rotated_weights = to_numpy(y), to_numpy(rotate(kernels.put(weights.T), rotation, axis=0))
    assert_close(x @ weights.T, rotated @ rotated_weights, 1e-4, verbose=False)
    assert_close(np.linalg.norm(x, axis=1), np.linalg.norm(rotated, axis=1), 1e-6, verbose=False)
    assert_close(x, rotate(y, rotation, inverse=True), 3e-6, verbose=False)


@st.composite
def columns(draw):
    """An array of rank 3 and a rotation of its middle axis."""
    order = draw(st.sampled_from([1, 1, 1, 12, 20, 28]))
    block = order << draw(st.integers(0, (4096 // order).bit_length() - 1))
    shape = (
        draw(st.integers(1, 2)),
        block * draw(st.integers(1, 3)),
        draw(st.sampled_from([2, 8, 40, 67, 136])),
    )
    x = draw(strategies.arrays(st.just(shape), kinds=["outliers"]))
    return x, Rotation(block, draw(st.none() | st.integers(0, 2**64 - 1)))


@for_all(columns(), st.booleans(), with_jax=True)
def test_rotation_down_columns_agrees_with_float64(kernels, case, inverse):
    x, rotation = case
    check_rotation(kernels, x / x.dtype.type(128), rotation, inverse, axis=1)


@pytest.mark.parametrize("block", [1, 12, 128, 448, 2048, 3584])
def test_columns_that_start_off_a_vector(anywhere, block):
    x = normal((2 * block, 48), np.float16)
    check_rotation(anywhere, x[:, 3:27], Rotation(block, 1), axis=0)
    check_rotation(anywhere, x[::-1, 8:32], Rotation(block, 1), inverse=True, axis=0)


@pytest.mark.parametrize("block", [4, 128, 7168, 11008, 65536])
@pytest.mark.parametrize("axis", [0, 1])
def test_in_place(anywhere, block, axis):
    x, rotation = np.moveaxis(normal((3, block)), 1, axis).copy(), Rotation(block, 3)
    there = anywhere.put(x)
    expected = to_numpy(rotate(there, rotation, axis=axis))
    assert expected.flags.c_contiguous
    assert rotate(there, rotation, axis=axis, out=there) is there
    assert_same_bits(expected, there)


@pytest.mark.parametrize("view", strategies.VIEWS)
def test_out_may_have_any_layout(anywhere, view):
    x = anywhere.put(normal((2, 3, 5, 144)))
    out = anywhere.put(laid_out(np.zeros(x.shape, BF16), view))
    assert_same_bits(to_numpy(rotate(x, Rotation(72, 1))), rotate(x, Rotation(72, 1), out=out))


@for_all(cases(most=20_000), strategies.schemes, st.sampled_from([None, None, 5]), with_jax=True)
def test_any_fused_cast_agrees_with_the_reference(kernels, case, scheme, seed):
    x, rotation = case
    check_fused(kernels, x / x.dtype.type(128), scheme, rotation, stochastic_seed=seed)


@pytest.mark.parametrize("width", [4096, 7168, 11008, 14336, 32768, 53248])
@pytest.mark.parametrize("scheme", ["fp8", "fp8_row"])
def test_fused_at_real_widths(anywhere, width, scheme):
    check_fused(anywhere, normal((2, width)), scheme, SEEDED)


@pytest.mark.sampled("cpu75")
@pytest.mark.parametrize("block", [32, 256, 1792])
@pytest.mark.parametrize(
    ("scheme", "layout"),
    [(Scheme(scale="pow2"), "packed"), ("nvfp4", "swizzled"), ("fp8_tensor", "row"), ("fp8_block", "column")],
    ids=str,
)
def test_fused_with_layouts_the_gate_and_a_mask(kernels, block, scheme, layout):
    x, counts = normal((3, 9, 2 * 1792)), np.array([9, 0, 4], np.int32)
    x[1], x[2, 4:] = np.nan, np.nan
    check_fused(
        kernels, x, scheme, Rotation(block, 1), layout=layout, activation="silu_and_mul", masked_m=counts
    )


def test_fused_along_another_axis(anywhere):
    check_fused(anywhere, normal((256, 40)), "fp8", SEEDED, axis=0)


def test_a_nan_stays_in_its_block(anywhere):
    for block, value in itertools.product([128, 1152], [np.nan, np.inf]):
        x = normal((3, 2 * block))
        x[1, 5] = value
        y = to_numpy(dequantize(quantize(anywhere.put(x), rotation=Rotation(block))))
        assert_equal((np.arange(3)[:, None] == 1) & (np.arange(2 * block) < block), np.isnan(y))


def test_undoing_saturates(anywhere):
    x = np.full((2, 64), 65504, np.float16)
    assert_close(x, dequantize(quantize(anywhere.put(x), rotation=SEEDED)), 0.1, 0.1, verbose=False)


@pytest.mark.parametrize("shape", [(0, 64), (3, 0)], ids=str)
def test_empty_arrays(anywhere, shape):
    x = anywhere.put(np.zeros(shape, BF16))
    assert rotate(x, SEEDED).shape == shape
    for scheme in "fp8", "fp8_row", "nvfp4":
        assert cuquant.fake_quantize(x, scheme, rotation=Rotation("auto")).shape == shape


def test_auto_and_codes_made_elsewhere():
    x = normal((2, 13696), np.float32)
    q = quantize(x, rotation=Rotation("auto", 1))
    assert q.rotation == Rotation(128, 1)
    assert_same_bits(
        dequantize(q), dequantize(Quantized(q.codes, q.scales, "fp8", rotation=Rotation("auto", 1)))
    )
    assert quantize(x, out=q).rotation is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: rotate(x), ValueError, "got 13696: the widest block that works for it is 128"),
        (lambda x: rotate(x, Rotation(256)), ValueError, "must divide the width, got 256"),
        (lambda x: rotate(x[:, :214], Rotation("auto")), ValueError, "16 or more.* is 2"),
        (lambda x: quantize(x, rotation=128), TypeError, "rotation must be a cuquant.Rotation"),
        (lambda x: rotate(x[:, :128], out=x[:, 64:192]), ValueError, "must not share memory"),
        (lambda x: rotate(x[:, :2], out=x[:, :2].T), ValueError, "must not share memory"),
        (lambda x: rotate(x[:, :8], axis=0, out=x[:, 8:12]), ValueError, r"shape \(2, 8\), got \(2, 4\)"),
        (lambda _: Rotation(7), ValueError, "block must be a power of two times"),
        (lambda _: Rotation("wide"), ValueError, "block must be a number"),
        (lambda _: Rotation(32.0), TypeError, "block must be an integer"),
        (lambda _: Rotation(0), ValueError, "block must be at least 1"),
        (lambda _: Rotation(seed=-1), ValueError, "seed must be from 0"),
        (lambda _: hadamard_matrix(2**21), ValueError, r"block must be at most 2\^20"),
        (lambda _: rotate(np.broadcast_to(np.float32(0), 2**40)), ValueError, r"at most 2\^20"),
        (lambda _: TRANSFORMS[12](np.broadcast_to(np.float32(0), 2**20 + 1)), ValueError, r"at most 2\^20"),
    ],
)
def test_bad_rotations(anywhere, call, error, message):
    with pytest.raises(error, match=message):
        call(anywhere.put(normal((2, 13696))))


def test_a_matrix_beyond_all_memory_is_refused_at_once():
    code = "import cuquant, resource; resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33)); "
    run = subprocess.run(
        [sys.executable, "-c", code + "cuquant.hadamard_matrix(block=2**20)"], capture_output=True
    )
    assert b"1.00 TiB" in run.stderr


def test_one_scale_for_blocks_too_wide_to_fuse(anywhere):
    check_fused(anywhere, normal((2, 65536)), "fp8_tensor", SEEDED)
