"""The products' kernels against float64."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from cuquant import Quantized, Scheme, matmul, quantize, to_numpy
from cuquant._ops.matmul import tilings

from ..support import strategies, targets
from ..support.checks import BF16, E4M3, assert_same_bits, normal
from ..support.products import assert_product, check_product, exact, mT, operand, placed, tiled, uneven
from ..support.properties import for_all

pytestmark = pytest.mark.tensor_cores

E5M2, POW2 = Scheme("e5m2"), Scheme(scale="pow2")
PAIRS = [
    *(("fp8", "fp8_block"), ("fp8", "fp8"), ("fp8_row", "fp8_row"), ("fp8_tensor", "fp8_tensor")),
    *(("int8_row", "int8_row"), ("int8", "int8_row"), (E5M2, "fp8_row"), ("fp8_block", E5M2)),
    *((None, None), ("mxfp8", "nvfp4"), ("fp8", None), ("int8", "fp8_block")),
]
WEIGHTS = ["int4", "uint4", "mxfp4", "nvfp4", "mxfp8", "fp8_block", "fp8_row", "int8_row", "int8", E5M2]
WEIGHTS += [
    Scheme("int4", (1, 32), "float16"),
    Scheme("uint4", (1, 16)),
    Scheme("uint4", (1, None), "float16"),
]
WEIGHTS += [Scheme("int4", (1, None), "bfloat16"), Scheme("uint4", (16, 256), "bfloat16")]
WEIGHTS += [Scheme("e2m1", (1, 64)), Scheme("e2m1", (16, 16), "nvfp4"), Scheme("e2m1", None)]


@pytest.mark.sampled("cpu90", "cpu89", "cpu75", "gpu89", "gpu80", "gpu75")
@pytest.mark.parametrize(("m", "n", "k"), [(1, 576, 1400), (50, 130, 640), (130, 264, 300)])
@pytest.mark.parametrize(("left", "right"), PAIRS, ids=str)
def test_partial_tiles(kernels, left, right, m, n, k):
    a, b = operand(kernels, (m, k), left), operand(kernels, (n, k), right, seed=1)
    check_product(a, b.T, bias=kernels.put(normal(n) * 10), dtype=np.float32 if m % 4 else BF16)


@pytest.mark.sampled("cpu90", "cpu89", "cpu75", "gpu89", "gpu80", "gpu75")
@pytest.mark.parametrize(("m", "n", "k"), [(3, 136, 4608), (70, 130, 1100)])
@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=str)
@pytest.mark.parametrize("scheme", WEIGHTS, ids=str)
def test_weights_alone_are_decoded(kernels, scheme, dtype, m, n, k):
    x, w = operand(kernels, (m, k), None, dtype), operand(kernels, (n, k), scheme, seed=1)
    check_product(x, w.T, bias=kernels.put(normal(n) * 10))


@pytest.mark.sampled("cpu90", "cpu89", "cpu75", "gpu89", "gpu80", "gpu75")
@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=str)
@pytest.mark.parametrize("scheme", WEIGHTS, ids=str)
def test_every_code_is_decoded_as_dequantize_does(kernels, scheme, dtype):
    """Each row of the identity picks out one weight, which must have been rounded once."""
    q = quantize(uneven((16, 256)), scheme)
    codes = np.arange(q.codes.size).astype(np.uint8).view(q.codes.dtype).reshape(q.codes.shape)
    q.codes = np.where(np.isfinite(codes.astype(np.float32)), codes, codes.flat[0])
    got = matmul(kernels.put(np.eye(256, dtype=dtype)), placed(kernels, q).T, dtype=np.float32)
    np.testing.assert_allclose(
        exact(got), exact(q).T, rtol=float(ml_dtypes.finfo(dtype).eps) * 0.51, atol=2**-21
    )


@pytest.mark.parametrize("place", ["cpu90", "gpu"])
@pytest.mark.parametrize("scheme", ["fp8", "int8_row"])
@pytest.mark.parametrize(
    "tiling",
    [
        (16, 1, 1),
        (16, 1, 8),
        (64, 2, 1),
        (64, 2, 4, True),
        (128, 1, 1),
        (128, 2, 3),
        (160, 2, 1, True),
        (192, 1, 4),
        (256, 2, 1),
        (256, 1, 2),
    ],
    ids=str,
)
def test_any_tiling_of_hoppers_gives_the_product(place, scheme, tiling):
    with tiled(place, tilings.TileConfig(tiling[0], tiling[0] < 128, *tiling[1:])) as target:
        a = operand(target, (2, min(tiling[0], 128) + 3, 1400), scheme)
        b = operand(target, (2, 264, 1400), scheme.replace("fp8", "fp8_block"))
        check_product(a, b.mT, bias=target.put(normal(264)))


@pytest.mark.sampled("cpu90")
@pytest.mark.parametrize("place", ["cpu90", "gpu"])
@pytest.mark.parametrize("scheme", ["nvfp4", "uint4", "int8"])
@pytest.mark.parametrize(
    "tiling", [(16, 1, 1), (32, 1, 3), (64, 2, 2, True), (128, 1, 8), (256, 2, 1, True)], ids=str
)
def test_any_tiling_of_hoppers_decodes_weights(place, scheme, tiling):
    with tiled(place, tilings.TileConfig(tiling[0], True, *tiling[1:])) as target:
        x, w = operand(target, (2, tiling[0] + 3, 2368), None), operand(target, (2, 136, 2368), scheme)
        check_product(x, w.mT, bias=target.put(normal(136)))


@st.composite
def sides(draw, rows, k, batch, schemes):
    shape = (*(draw(st.sampled_from([n, n, 1])) for n in batch[draw(st.integers(0, len(batch))) :]), rows, k)
    x = uneven(shape, draw(st.sampled_from([BF16, np.float16, np.float32])), draw(st.integers(0, 9)))
    view = draw(strategies.views)
    if (scheme := draw(schemes)) is None:
        return strategies.laid_out(x, view)
    layout = draw(st.sampled_from(strategies.layouts_of(scheme)))
    q = quantize(x, scheme, layout=layout, axis=draw(st.sampled_from([-1, -1, -1, -1, -2])))
    q.codes = strategies.laid_out(q.codes, view)
    return q


@st.composite
def pairs(draw):
    sizes = st.integers(1, 70) | st.sampled_from([0, 128, 129, 272])
    m, n, k = draw(sizes), draw(sizes), draw(sizes | st.sampled_from([256, 400, 1100]))
    batch = draw(st.lists(st.integers(1, 2), max_size=2))
    blocks = st.none() | st.tuples(
        st.sampled_from([1, 1, 16, 128, 256, None]), st.sampled_from([128, 256, None])
    )
    elements = st.sampled_from(draw(st.sampled_from([["e4m3", "e5m2"], ["e4m3"], ["int8"]])))
    tuned = st.builds(Scheme, elements, blocks, st.sampled_from(["float32", "pow2"]))
    schemes = draw(st.sampled_from([tuned, tuned, strategies.schemes | st.none()]))
    return draw(sides(m, k, batch, schemes)), draw(sides(n, k, batch, schemes))


@for_all(pairs(), st.booleans(), st.sampled_from([BF16, np.float16, np.float32]), with_jax=True)
def test_any_pair_gives_the_product(kernels, pair, biased, dtype):
    a, b = (placed(kernels, x) for x in pair)
    bias = kernels.put(normal(b.shape[-2], dtype)) if biased else None
    check_product(a, mT(b), bias, dtype=dtype)


@pytest.mark.sampled("cpu89", "cpu75", "gpu89", "gpu80", "gpu75")
@pytest.mark.parametrize(
    ("groups", "layout"), [(33, "row"), (38, "row"), (36, "row"), (40, "row"), (32, "column")]
)
def test_rows_of_scales_have_any_alignment(kernels, groups, layout):
    """The last step is cut short too, after each count of its panels."""
    w = operand(kernels, (130, 32 * groups), Scheme("uint4", (1, 32), "bfloat16"), layout=layout)
    check_product(operand(kernels, (3, 32 * groups), None), w.T)


@pytest.mark.parametrize("layout", ["column", "packed"])
def test_scales_are_read_where_they_lie(kernels, layout):
    a = operand(kernels, (2, 37, 1400), POW2, layout=layout)
    check_product(a, operand(kernels, (300, 1400), Scheme("e4m3", (128, 128), "pow2"), layout=layout).T)


@pytest.mark.parametrize("dtypes", [(np.float32,) * 2, (BF16, np.float16), (np.float64, BF16)], ids=str)
def test_two_plain_operands_are_not_rounded(kernels, dtypes):
    a, b = (
        kernels.put(uneven(shape, dtype)) for shape, dtype in zip([(9, 70), (70, 40)], dtypes, strict=True)
    )
    check_product(a, b, dtype=np.float32)


@pytest.mark.parametrize("m", [5, 130])
def test_nan_beside_the_operands_does_not_leak(kernels, m):
    def framed(q):
        rows, cols = q.codes.shape
        scales = np.full((len(q.scales) + 1, q.scales.shape[1] + 1), np.nan, np.float32)
        codes = np.full((rows + 8, 320), np.nan, E4M3)
        codes[:rows, :cols], scales[:-1, :-1] = q.codes, q.scales
        return Quantized(kernels.put(codes)[:rows, :cols], kernels.put(scales)[:-1, :-1], q.scheme)

    check_product(framed(quantize(uneven((m, 263)))), framed(quantize(uneven((136, 263)), "fp8_block")).T)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("scheme", ["fp8", "fp8_tensor", "mxfp4", None])
def test_nan_stays_in_its_row_and_column(kernels, scheme, plain):
    x, w = normal((9, 256)), normal((40, 256))
    x[4, 200] = w[33, 3] = np.nan
    given = {"tensor_scale": 0.01} if scheme == "fp8_tensor" else {}  # so the NaN is a code, and no scale
    a, b = (placed(kernels, quantize(y, scheme, **given) if scheme else y) for y in (x, w))
    nans = np.isnan(exact(matmul(kernels.put(x) if plain else a, b.T)))
    np.testing.assert_array_equal(nans, (np.arange(9) == 4)[:, None] | (np.arange(40) == 33))


@pytest.mark.parametrize("scheme", ["fp8", "fp8_row"])
def test_a_long_sum_of_positive_terms_keeps_its_bits(kernels, scheme):
    rows = 256 if "gpu" in kernels.name else 2
    a, b = (placed(kernels, quantize(abs(normal((rows, 16384), seed=i)), scheme)) for i in (0, 1))
    np.testing.assert_allclose(exact(matmul(a, b.T, dtype=np.float32)), exact(a) @ exact(b).T, rtol=5e-3)


@pytest.mark.parametrize("k", [2**17 - 16, 2**17 + 16])
@pytest.mark.sampled("cpu89", "cpu75")
def test_int32_does_not_overflow(kernels, k):
    q = placed(kernels, Quantized(np.full((1, k), -128, np.int8), np.ones((1, 1), np.float32), "int8_row"))
    assert to_numpy(q @ q.T).item() == k * 128**2


def test_int32_sums_are_exact(kernels):
    a, b = np.full((2, 1, 16384), 127, np.int8)
    a[0, :2], a[0, -2:], b[0, :2] = 1, 0, 1
    b[0, np.arange(16384) // 128 % 2 == 1] = -127
    a, b = (placed(kernels, Quantized(codes, np.ones((1, 1), np.float32), "int8_row")) for codes in (a, b))
    assert to_numpy(a @ b.T).item() == 2


def test_tiny_scales_are_not_flushed_and_huge_results_overflow(kernels):
    a, b = (placed(kernels, quantize(np.full((2, 128), size, np.float32))) for size in (2e-18, 1e-16))
    np.testing.assert_allclose(exact(a @ b.T), 128 * 2e-34, rtol=5e-3)
    c = placed(kernels, quantize(np.float16([[300] * 128, [-300] * 128])))
    np.testing.assert_array_equal(to_numpy(c @ c.T), np.inf * np.float16([[1, -1], [-1, 1]]))


@pytest.mark.parametrize("m", [3, 130])
@pytest.mark.parametrize("cut", [np.s_[:, 8:144], np.s_[:, 1:137], np.s_[::-1, :272:2]], ids=str)
@pytest.mark.sampled("cpu89", "cpu75")
def test_out_may_be_any_view_and_nothing_else_is_written(kernels, m, cut):
    a, b = operand(kernels, (m, 256), "fp8"), operand(kernels, (136, 256), "fp8_block")
    frame, expected = kernels.empty((m, 280), BF16), np.full((m, 280), np.nan, BF16)
    out = frame[cut]
    assert matmul(a, b.T, out=out) is out
    assert_product(out, a, b.T)
    expected[cut] = to_numpy(out)
    assert_same_bits(expected, frame)


@pytest.mark.parametrize("m", [1, 16, 64, 300, 2100])
@pytest.mark.parametrize("scheme", ["fp8_block", "uint4", "nvfp4"])
def test_a_replayed_graph_gives_the_same_bits_beside_other_work(cupy, scheme, m):
    """A race in a pipeline is rare, so this runs thousands of them."""
    target, other = targets.get("gpu"), cupy.cuda.Stream(non_blocking=True)
    x, w = target.put(uneven((m, 2176))), operand(target, (2200, 2176), scheme)
    expected, noise = check_product(quantize(x), w.T).view("u2"), cupy.zeros(2**24)
    a, outs = quantize(x), target.empty((20, m, 2200), BF16)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for out in outs:
            matmul(quantize(x, out=a), w.T, out=out)
        graph = stream.end_capture()
        for _ in range(100):
            with other:
                noise += 1
            outs.view("u2").fill(0xFFFF)
            graph.launch()
            assert (outs.view("u2") == expected).all()


@pytest.mark.parametrize("place", ["gpu", "gpu89"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(3, 2**18 + 200, 8192), (2**18 + 200, 40, 8192), (2**18 + 8, 8200, 128)]
)
def test_indices_past_2_to_the_31(cupy, place, m, n, k):
    def ending_in(rows, scheme):
        tail = quantize(uneven(((rows - 1) % 256 + 1, k)), scheme)
        codes, scales = cupy.zeros((rows, k), np.uint8), cupy.ones((rows, k // 128), np.float32)
        codes[-len(tail) :], scales[-len(tail) :] = (
            cupy.asarray(tail.codes.view("u1")),
            cupy.asarray(tail.scales),
        )
        return Quantized(target.backend.typed(codes, E4M3), scales, scheme, dtype=BF16), tail

    with targets.get(place).active() as target:
        (a, a_tail), (b, b_tail) = ending_in(m, "fp8"), ending_in(n, "fp8")
        y = a @ b.T
        assert_product(y[-len(a_tail) :, -len(b_tail) :], a_tail, b_tail.T)
        assert int(cupy.count_nonzero(y.view("u2") & 0x7FFF)) <= len(a_tail) * len(b_tail)
    del a, b, y
    cupy.get_default_memory_pool().free_all_blocks()
