"""Products for mixtures of experts, against float64."""

import numpy as np
import pytest
from hypothesis import strategies as st

from cuquant import Quantized, Rotation, Scheme, _backends, matmul, quantize, to_numpy
from cuquant._ops import Matmul
from cuquant._ops.matmul import tilings
from cuquant._ops.matmul.groupings import GROUPED

from ..support import targets
from ..support.checks import BF16, assert_same_bits, normal
from ..support.products import assert_groups, check_groups, check_masked, mT, operand, placed, tiled
from ..support.properties import for_all

pytestmark = pytest.mark.tensor_cores

PAIRS = [("fp8", "fp8_block"), ("fp8_block", "fp8"), ("int8_row", "int8_row"), ("fp8_tensor", "fp8_tensor")]
PAIRS += [(None, None), (None, "mxfp4"), (None, "uint4"), ("nvfp4", "nvfp4")]
OTHERS = "cpu89", "cpu75", "gpu89", "gpu80", "gpu75"


@pytest.mark.sampled("cpu90", *OTHERS)
@pytest.mark.parametrize("sizes", [[0, 3, 17, 0, 1, 0], [130, 0, 7, 260]], ids=str)
@pytest.mark.parametrize(("left", "right"), PAIRS, ids=str)
def test_groups_of_any_size(kernels, left, right, sizes):
    a, b = operand(kernels, (sum(sizes) + 5, 400), left), operand(kernels, (len(sizes), 136, 400), right)
    check_groups(kernels, a, b, sizes, bias=normal((len(sizes), 136)) * 10)


@pytest.mark.sampled("cpu90", *OTHERS)
@pytest.mark.parametrize("counts", [[0, 9, -4, 12, 5], [150, 0, 1, 131]], ids=str)
@pytest.mark.parametrize(("left", "right"), PAIRS, ids=str)
def test_masked_experts(kernels, left, right, counts):
    a = operand(kernels, (len(counts), max(counts) - 1, 400), left)
    b = operand(kernels, (len(counts), 136, 400), right)
    check_masked(kernels, a, b, counts, bias=normal((len(counts), 136)) * 10)


@pytest.mark.parametrize("place", ["cpu90", "gpu"])
@pytest.mark.parametrize(
    ("right", "tiling"),
    [
        ("fp8_block", (16, True, 1, 3)),
        ("fp8_block", (64, True, 2, 1)),
        ("fp8_block", (128, False, 2, 2)),
        ("fp8_block", (160, False, 1, 1)),
        ("fp8_block", (256, False, 2, 1, True)),
        ("int4", (32, True, 1, 2)),
        ("int4", (128, True, 2, 1, True)),
    ],
    ids=str,
)
def test_any_tiling_of_hoppers_takes_experts(place, right, tiling):
    with tiled(place, tilings.TileConfig(*tiling)) as target:
        left, b = "fp8" if right == "fp8_block" else None, operand(target, (3, 264, 1100), right)
        check_groups(target, operand(target, (230, 1100), left), b, [201, 0, 20], bias=normal(264))
        check_masked(target, operand(target, (3, 140, 1100), left), b, [0, 135, 20])


@st.composite
def layers(draw):
    """Some sizes are negative, and some totals far too large."""
    some = st.integers(0, 3) | st.integers(0, 70) | st.sampled_from([-1, 16, 128, 2**31 - 1, -(2**31)])
    sizes = draw(st.lists(some, max_size=5) | st.lists(st.integers(0, 1), min_size=30, max_size=70))
    m, n, k = (
        draw(st.integers(0, 150)),
        draw(st.sampled_from([1, 24, 136])),
        draw(st.sampled_from([0, 40, 256])),
    )
    return sizes, m, n, k, *draw(st.sampled_from(PAIRS[:1] + PAIRS[4:6]))


@for_all(layers(), st.booleans(), st.sampled_from([np.int32, np.int64]), with_jax=True)
def test_any_counts_give_the_product(kernels, layer, masked, dtype):
    sizes, m, n, k, left, right = layer
    b, bias = operand(kernels, (len(sizes), n, k), right), normal((len(sizes), n))
    a = operand(kernels, (len(sizes), m // 4, k) if masked else (m, k), left)
    (check_masked if masked else check_groups)(kernels, a, b, np.array(sizes, dtype), bias=bias)


@pytest.mark.sampled(*OTHERS)
@pytest.mark.parametrize("m", [4, 200])
@pytest.mark.parametrize("cut", [np.s_[:, :136], np.s_[::-1, 1:273:2]], ids=str)
@pytest.mark.parametrize("sizes", [[0, 0], [1, 2]], ids=str)
def test_rows_outside_every_group_are_written(kernels, sizes, cut, m):
    a, b = operand(kernels, (m, 256), "fp8"), operand(kernels, (2, 136, 256), "fp8_block")
    frame, expected = kernels.empty((m, 280), BF16), np.full((m, 280), np.nan, BF16)
    expected[cut] = to_numpy(check_groups(kernels, a, b, sizes, bias=normal(136), out=frame[cut]))
    assert_same_bits(expected, frame)


@pytest.mark.sampled(*OTHERS)
@pytest.mark.parametrize("rows", [5, 140])
@pytest.mark.parametrize(("left", "right"), PAIRS[:1] + PAIRS[4:6], ids=str)
def test_nan_in_dead_rows_and_idle_experts_reaches_no_live_row(kernels, left, right, rows):
    x, w, sizes = normal((3 * rows, 256)), normal((3, 40, 256)), np.int32([rows - 1, 0, 2])
    x[rows + 1 :] = w[1] = np.nan
    a, b = (placed(kernels, quantize(y, s) if s else y) for y, s in ((x, left), (w, right)))
    assert np.isfinite(to_numpy(matmul(a, mT(b), group_sizes=kernels.put(sizes)))).all()

    x, live = normal((3, rows, 256)), np.arange(rows) < sizes[:, None]
    x[~live] = np.nan
    a = placed(kernels, quantize(x, left) if left else x)
    assert np.isfinite(to_numpy(matmul(a, mT(b), masked_m=kernels.put(sizes)))[live]).all()


def test_sizes_that_add_up_to_more_than_the_rows_end_there(kernels):
    a, b = operand(kernels, (20, 128), "fp8"), operand(kernels, (40, 8, 128), "fp8_block")
    for sizes in np.int32([7] + [2**31 - 1] * 39), np.int64([-(2**40), 2**32 + 1] + [2**62] * 38):
        check_groups(kernels, a, b, sizes)


@pytest.mark.sampled("cpu89", "cpu75")
def test_hundreds_of_experts_have_a_row_or_none(kernels):
    sizes = np.random.default_rng(0).random(300) < 0.2
    x, b = operand(kernels, (int(sizes.sum()), 128), None), operand(kernels, (300, 16, 128), "int4")
    check_groups(kernels, x, b, sizes.astype(np.int32))


def test_masked_batches_share_their_experts_and_bias(kernels):
    a, b = operand(kernels, (2, 3, 6, 128), "fp8"), operand(kernels, (3, 24, 128), "fp8")
    check_masked(kernels, a, b, [[1, 6, 0], [4, 0, 2]], bias=normal((3, 24)) * 10)


def test_a_masked_cast_brings_its_counts(kernels):
    counts, b = np.int32([[3, 0], [20, 1]]), operand(kernels, (2, 24, 128), "fp8_block")
    a = operand(kernels, (2, 2, 20, 256), "fp8", activation="silu_and_mul", masked_m=counts, layout="column")
    check_masked(kernels, a, b, counts, given=False)
    check_masked(kernels, a, b[0], counts, given=False)


def test_experts_take_rotations_and_stacked_scales(kernels):
    x, w = kernels.put(normal((9, 128))), normal((2, 16, 128))
    check_groups(kernels, x, placed(kernels, quantize(w, "mxfp4", rotation=Rotation(32, 1))), [4, 5])
    each = [quantize(w[i] * BF16.type(8**i), Scheme(block=(None, None))) for i in range(2)]
    stack = Quantized(
        *(np.stack([getattr(q, name) for q in each]) for name in ("codes", "scales")), each[0].scheme
    )
    check_groups(kernels, x, placed(kernels, stack), [4, 5])


@pytest.mark.parametrize("m", [40, 3000])
@pytest.mark.parametrize(("left", "right"), [("fp8", "fp8_block"), (None, "mxfp4")], ids=str)
def test_a_replayed_graph_follows_the_counts_and_repeats_its_bits(cupy, left, right, m):
    target, random = targets.get("gpu"), np.random.default_rng(0)
    a, b = operand(target, (m, 1152), left), operand(target, (12, 1400, 1152), right)
    sizes, outs = cupy.zeros(12, np.int32), target.empty((20, m, 1400), BF16)
    matmul(a, b.mT, group_sizes=sizes, out=outs[0])
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for out in outs:
            matmul(a, b.mT, group_sizes=sizes, out=out)
        graph = stream.end_capture()
        for concentration in 0.1, 1, 10:
            sizes.set(random.multinomial(m - 3, random.dirichlet([concentration] * 12)).astype(np.int32))
            expected = check_groups(target, a, b, sizes.get()).view("u2")
            for _ in range(30):
                outs.view("u2").fill(0xFFFF)
                graph.launch()
                assert (outs.view("u2") == expected).all()


@pytest.mark.parametrize("m", [12, 300])
def test_a_device_with_some_of_the_experts_zeroes_the_others_rows(kernels, m):
    """As a shard is called, which takes more GPUs than a test has."""
    x, w = operand(kernels, (m, 64), None), operand(kernels, (2, 128, 64), None)
    sizes, first = np.int32([m // 2, 1]), m // 4
    counts = {"group_sizes": kernels.put(sizes), "first_row": kernels.put(np.array(first, np.int32))}
    (y,) = _backends.run(Matmul(None, None, BF16, BF16, GROUPED), {"a": x, "b": w, **counts})
    assert not to_numpy(y)[:first].any()
    assert_groups(y[first:], x[first:], mT(w), sizes)
