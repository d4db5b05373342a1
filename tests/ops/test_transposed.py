"""Aligned 16-bit arrays that are cast or rotated down their columns, through shared memory."""

import numpy as np
import pytest

from cuquant import Rotation, Scheme, dequantize, fake_quantize, quantize, rotate, to_numpy, write_rows

from ..support.checks import BF16, assert_one_rounding, assert_same_bits, exact_rotation, normal


@pytest.mark.parametrize(
    ("scheme", "layout", "dtype"),
    [
        ("fp8", "column", BF16),
        ("nvfp4", "row", np.float16),
        (Scheme("uint4", (1, 256), "float16"), "row", BF16),
    ],
    ids=str,
)
def test_ragged_tiles_give_the_reference_and_come_back(anywhere, scheme, layout, dtype):
    for shape in (2, 333, 72), (1, 320, 8):
        x, options = normal(shape, dtype), {"axis": 1, "layout": layout}
        want, got = quantize(x, scheme, **options), quantize(anywhere.put(x), scheme, **options)
        assert_same_bits(want.codes, got.codes)
        assert_same_bits(want.scales, got.scales)
        assert_same_bits(dequantize(want), dequantize(got))


@pytest.mark.parametrize("block", [32, 256])
def test_a_round_trip_is_staged_both_ways(anywhere, block):
    x, options = anywhere.put(normal((512, 136))), {"axis": 0, "rotation": Rotation(block, 1)}
    steps = dequantize(quantize(x, **options), unrotate=False)
    assert_same_bits(to_numpy(steps), fake_quantize(x, unrotate=False, **options))


@pytest.mark.parametrize(
    ("rotation", "dtype", "inverse"),
    [(Rotation(2048, 1), np.float16, True), (Rotation(2048), BF16, False), (Rotation(4096, 1), BF16, False)],
    ids=str,
)
def test_tall_blocks_are_rotated_in_place(anywhere, rotation, dtype, inverse):
    x = normal((2, 4096, 24), dtype)
    there = anywhere.put(x.copy())
    rotate(there, rotation, axis=1, inverse=inverse, out=there)
    assert_one_rounding(exact_rotation(x.swapaxes(1, 2), rotation, inverse).swapaxes(1, 2), there, x.dtype)


def test_nan_stays_in_its_column_and_block(anywhere):
    x = normal((4096, 16))
    x[5, 3], x[4095, 8] = np.nan, np.inf
    spoilt = np.zeros(x.shape, bool)
    spoilt[:2048, 3] = spoilt[2048:, 8] = True
    assert (np.isfinite(to_numpy(rotate(anywhere.put(x), Rotation(2048), axis=0))) != spoilt).all()


@pytest.mark.parametrize("rotation", [None, Rotation(512)], ids=str)
def test_a_cache_write_fetches_nothing_outside_a_view(anywhere, rotation):
    rows, old = np.array([4, -1, 0]), normal((6, 16, 512))
    for x in normal((3, 16, 512))[..., ::-1], normal((3, 512, 16))[:, ::-1].swapaxes(1, 2):
        want, got = (quantize(anywhere.put(old), rotation=rotation) for _ in range(2))
        write_rows(want, anywhere.put(rows), anywhere.put(x.copy()))
        assert_same_bits(to_numpy(want.codes), write_rows(got, anywhere.put(rows), anywhere.put(x)).codes)
