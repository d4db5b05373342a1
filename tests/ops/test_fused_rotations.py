"""Rotations in registers, on staged tensor cores and across clusters, and the round trip as one kernel."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st

from cuquant import Rotation, Scheme, dequantize, fake_quantize, quantize, rotate, to_numpy

from ..support import strategies, targets
from ..support.checks import (
    BF16,
    assert_nearly_same_values,
    assert_one_rounding,
    assert_same_bits,
    check_fused,
    check_rotation,
    check_transform,
    exact_rotation,
    normal,
)
from ..support.properties import for_all
from ..support.strategies import arrays, laid_out, schemes, views

narrow_blocks = st.sampled_from([1, 2, 8, 16, 32, 64, 128, 256])
seeds, axes = st.sampled_from([None, 5]), st.sampled_from([-1, 0])


def lines(block, count, others, axis, dtype):
    return np.moveaxis(normal((others, block * count), dtype), -1, axis).copy()


@for_all(
    narrow_blocks,
    st.integers(1, 5),
    st.sampled_from([1, 7, 40, 136]),
    axes,
    strategies.dtypes,
    schemes,
    seeds,
    views,
)
def test_a_narrow_rotation_suits_every_tile(kernels, block, count, others, axis, dtype, scheme, seed, view):
    x = laid_out(lines(block, count, others, axis, dtype), view)
    check_fused(kernels, x, scheme, Rotation(block, seed), axis=axis)


@pytest.mark.sampled("cpu75", "gpu75")
@pytest.mark.parametrize("block", [16, 128, 256])
@pytest.mark.parametrize(("scheme", "axis"), [("fp8", 0), ("nvfp4", 0), ("fp8_block", -1), ("fp8_block", 0)])
def test_the_casts_that_training_needs(kernels, block, scheme, axis):
    check_fused(kernels, normal((512, 256)), scheme, Rotation(block, 1), axis=axis, stochastic_seed=2)


@pytest.mark.parametrize("block", [(None, 1), (None, None)], ids=str)
@pytest.mark.parametrize("rotated", [16, 128])
def test_a_mask_may_end_within_the_warp_that_rotates(kernels, block, rotated):
    x, counts = normal((2, 5, 512)), np.array([3, 1], np.int32)
    options = {"scheme": Scheme("e4m3", block), "rotation": Rotation(rotated, 1)}
    got = quantize(kernels.put(x), masked_m=kernels.put(counts), **options)
    np.testing.assert_allclose(to_numpy(got.scales), quantize(x, masked_m=counts, **options).scales, 1e-6)


@pytest.mark.parametrize("block", [32, 128, 7168])
def test_nan_stays_in_its_block(kernels, block):
    x = normal((9, 2 * block))
    x[3, 5], x[6, -1] = np.nan, np.inf
    scales = to_numpy(quantize(kernels.put(x), "mxfp8", rotation=Rotation(block, 1)).scales).astype(
        np.float32
    )
    spoiled = ~np.isfinite(x.astype(np.float32)).reshape(9, 2, block).all(-1)
    assert (np.isnan(scales) == spoiled.repeat(block // 32, 1)).all()


@pytest.mark.with_ampere
@pytest.mark.sampled("cpu80", "cpu75", "gpu75")
@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=str)
@pytest.mark.parametrize("block", [2048, 2304, 4096, 5120, 7168, 11008, 14336, 18944, 25600])
def test_wide_blocks_on_tensor_cores(kernels, block, dtype):
    seed, scheme = (1, "fp8") if dtype == BF16 else (None, "int8_row")
    check_fused(kernels, normal((3, block), dtype), scheme, Rotation(block, seed))
    check_rotation(kernels, normal((2, 2 * block), dtype), Rotation(block, 1), inverse=dtype != BF16)


@pytest.mark.parametrize("view", strategies.VIEWS)
def test_wide_blocks_in_any_view(anywhere, view):
    x = laid_out(normal((2, 4608)), view)
    check_fused(anywhere, x, Scheme(block=(1, 32)), Rotation(2304, 1))
    out = anywhere.put(laid_out(np.zeros_like(x), view))
    assert_one_rounding(exact_rotation(x, Rotation()), rotate(anywhere.put(x), out=out), x.dtype)


@pytest.mark.parametrize(
    ("block", "dtype", "inverse"),
    [(1 << 16, BF16, False), (1 << 17, np.float32, True), (1 << 18, BF16, True)],
)
def test_rows_across_a_cluster(anywhere, block, dtype, inverse):
    x = normal((2, block), dtype)
    there = anywhere.put(x)
    assert rotate(there, Rotation(seed=1), inverse=inverse, out=there) is there
    assert_one_rounding(exact_rotation(x, Rotation(seed=1), inverse), there, x.dtype)


def test_a_padded_row_across_a_cluster(anywhere):
    check_transform(anywhere, normal((2, 40_001)), 1)


@pytest.mark.parametrize(("block", "dtype", "inverse"), [(8192, BF16, False), (8192, np.float32, True)])
def test_columns_across_a_cluster(anywhere, block, dtype, inverse):
    check_rotation(anywhere, normal((2 * block, 40), dtype), Rotation(block, 1), inverse, axis=0)


@pytest.mark.parametrize(
    ("largest", "shape", "axis", "cluster"),
    [
        (1, (1, 1 << 16), 1, 1),
        (2, (2, 1 << 16), 1, 2),
        (2, (1, 1 << 17), 1, 1),
        (6, (1, 1 << 17), 1, 4),
        (6, (1, 1 << 18), 1, 1),
        (2, (8192, 8), 0, 1),
        (6, (8192, 8), 0, 4),
    ],
)
def test_a_gpu_with_small_clusters(largest, shape, axis, cluster):
    """A slice of a GPU may run fewer than 8 CTAs as a cluster. Blocks that need more take several passes."""
    gpu, x = targets.HOPPER._replace(largest_cluster=largest), normal(shape, np.float32)
    with targets.emulated(gpu).active() as target:
        with mock.patch.object(target.backend, "launcher", wraps=target.backend.launcher) as launcher:
            check_rotation(target, x, Rotation(seed=1), axis=axis)
        check_rotation(target, x, Rotation(seed=1), inverse=True, axis=axis)
    assert max(call.args[0].cluster for call in launcher.call_args_list) == cluster


@for_all(arrays(), schemes, axes, seeds, with_jax=True)
def test_a_round_trip_is_its_two_steps(kernels, x, scheme, axis, seed):
    x, options = kernels.computable(x), {"axis": axis, "stochastic_seed": seed}
    assert_same_bits(
        dequantize(quantize(x, scheme, **options)), fake_quantize(kernels.put(x), scheme, **options)
    )


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("fp8_row", BF16), *((name, np.float32) for name in ("fp8", "fp8_block", "fp8_tensor", "mxfp4"))],
    ids=str,
)
def test_so_is_one_in_short_packs(anywhere, scheme, dtype):
    x = normal((130, 1056), dtype)
    assert_same_bits(dequantize(quantize(x, scheme)), fake_quantize(anywhere.put(x), scheme))


@pytest.mark.parametrize("place", ["cpu90", "gpu"])
@pytest.mark.parametrize(
    ("scheme", "shape"), [("mxfp4", (131, 37)), (Scheme("uint4", (16, 64)), (70, 2, 40))]
)
def test_so_is_one_down_columns(place, scheme, shape):
    x = normal(shape)
    with targets.get(place).active() as target:
        got = fake_quantize(target.put(x), scheme, axis=0)
    assert_same_bits(dequantize(quantize(x, scheme, axis=0)), got)


@for_all(narrow_blocks | st.sampled_from([96, 2048]), axes, strategies.dtypes, schemes, seeds, st.booleans())
def test_so_is_one_with_a_rotation(kernels, block, axis, dtype, scheme, seed, unrotate):
    x, options = (
        kernels.put(lines(block, 3, 24, axis, dtype)),
        {"axis": axis, "rotation": Rotation(block, seed)},
    )
    q, got = quantize(x, scheme, **options), fake_quantize(x, scheme, unrotate=unrotate, **options)
    want, got = to_numpy(dequantize(q, np.float32, unrotate=False)), to_numpy(got)
    assert got.dtype == q.dtype
    if unrotate:  # a code that rounded the other way would be spread over its block
        exact = np.moveaxis(exact_rotation(np.moveaxis(want, axis, -1), q.rotation, inverse=True), -1, axis)
        assert np.isclose(got.astype(np.float64), exact, rtol=2**-8, atol=1e-5).mean() > 0.97
    else:
        assert_nearly_same_values(want.astype(q.dtype), got, scheme)
