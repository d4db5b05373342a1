"""The kernel for products of few rows, and frozen weights."""

from contextlib import contextmanager
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuquant import matmul, quantize
from cuquant._ops.matmul import few_rows
from cuquant._ops.matmul.few_rows import Pipeline, WarpLayout
from cuquant._ops.matmul.groupings import DENSE, GROUPED, MASKED

from ..support import targets
from ..support.checks import BF16, normal
from ..support.plans import SHARED_KB, gpu_of, product
from ..support.products import check_groups, check_masked, check_product, exact, operand, placed, uneven
from .test_matmul import WEIGHTS

PAIRS = [
    ("fp8", "fp8_block"),
    ("int8_row", "int8_row"),
    (None, None),
    (None, "int8"),
    (None, "uint4"),
    (None, "nvfp4"),
]
# Rows of a, and a layout for them: warps alone and in teams, with tiles that fill their fragments or not.
LAYOUTS = [
    (3, WarpLayout(Pipeline(8, 1, 64), cols=13, k_warps=3)),
    (8, WarpLayout(Pipeline(8, 2, 96), cols=48, k_warps=1)),
    (11, WarpLayout(Pipeline(16, 2, 128), cols=27, k_warps=2)),
]


@contextmanager
def laid_out(target, layout):
    with mock.patch.object(few_rows, "choose_layout", return_value=layout):
        target.backend._program.cache_clear()
        yield
        target.backend._program.cache_clear()


@pytest.mark.tensor_cores
@pytest.mark.sampled("cpu89", "cpu80", "cpu75", "gpu89", "gpu80", "gpu75")
@pytest.mark.parametrize(("case", "k"), [(0, 1792), (1, 1376), (2, 1301)])
@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_any_layout_gives_the_product(kernels, left, right, case, k):
    """The rows end with a step, with a chunk and anywhere, and the warps have unequal numbers of steps."""
    m, layout = LAYOUTS[case]
    dtype = np.float16 if kernels.name.endswith("75") else BF16
    a, b = operand(kernels, (2, m, k), left, dtype), operand(kernels, (2, 150, k), right, dtype, seed=1)
    with laid_out(kernels, layout):
        check_product(a, b.freeze().mT if right else b.swapaxes(1, 2), bias=kernels.put(normal(150) * 10))


@pytest.mark.sampled("cpu90", "cpu75", "gpu75")
@pytest.mark.parametrize("dtype", [BF16, np.float16], ids=str)
@pytest.mark.parametrize("scheme", WEIGHTS, ids=str)
def test_every_code_is_decoded_in_every_place_of_a_chunk(kernels, scheme, dtype):
    """A row of a picks out one weight of each row of b, which must have been rounded at most once."""
    q = quantize(uneven((256, 256)), scheme)
    codes = np.add.outer(np.arange(256), np.arange(q.codes.shape[1])).astype(np.uint8).view(q.codes.dtype)
    q.codes = np.where(np.isfinite(codes.astype(np.float32)), codes, codes.flat[0])
    w, columns = placed(kernels, q), np.arange(32) * 33 % 256
    for picked in np.split(columns, 2):
        got = matmul(kernels.put(np.eye(256, dtype=dtype)[picked]), w.T, dtype=np.float32)
        rounding = float(ml_dtypes.finfo(dtype).eps) * 0.51
        np.testing.assert_allclose(exact(got), exact(q).T[picked], rtol=rounding, atol=2**-21)


@pytest.mark.parametrize("k", [136, 131])
def test_nothing_beyond_a_row_reaches_a_sum(kernels, k):
    """Nor does an infinite weight meet the zeros that stand for it."""
    x, w = np.full((3, 256), np.nan, np.float16), np.full((20, 256), np.nan, np.float16)
    x[:, :k], w[:, :k], w[5, k - 1] = 1, 2, np.inf
    got = matmul(kernels.put(x)[:, :k], kernels.put(w)[:, :k].T)
    np.testing.assert_array_equal(exact(got), [np.where(np.arange(20) == 5, np.inf, 2 * k)] * 3)


@pytest.mark.sampled("cpu75", "gpu75")
@pytest.mark.parametrize(("left", "right"), [("fp8", "fp8_block"), (None, "mxfp4"), (None, None)])
def test_a_few_rows_find_their_groups_among_many_experts(kernels, left, right):
    a, w = operand(kernels, (30, 288), left, np.float16), operand(kernels, (70, 24, 288), right, np.float16)
    bias = normal((70, 24)) * 10
    for groups in (
        {0: 1, 1: 2, 2: 1, 3: 1, 35: 3, 69: 1},  # which leave rows over
        {4: -3, 5: 19, 68: 9, 69: 2**31 - 1},  # which need three tiles, and run past the last row
        {},
    ):
        sizes = np.zeros(70, np.int32)
        sizes[[*groups]] = [*groups.values()]
        check_groups(kernels, a, w, sizes, bias)


def test_masked_experts_with_a_small_capacity(kernels):
    a, w = operand(kernels, (4, 12, 288), None, np.float16), operand(kernels, (4, 40, 288), "int4")
    check_masked(kernels, a, w.freeze(), np.int32([12, 0, 9, 1]), normal((4, 40)))


@given(
    arch=st.sampled_from([*SHARED_KB]),
    pair=st.sampled_from(PAIRS),
    m=st.integers(1, 16),
    n=st.integers(1, 300) | st.integers(1, 200_000),
    k=st.integers(1, 40_000),
    experts=st.sampled_from([(1, DENSE), (3, DENSE), (700, DENSE), (8, MASKED), (160, GROUPED)]),
)
def test_any_plan_fits_the_gpu(arch, pair, m, n, k, experts):
    count, grouping = experts
    batches = () if grouping is GROUPED else (count,), (count,)
    with mock.patch.object(few_rows.hopper, "takes", return_value=False):
        launch = product(gpu_of(arch), *pair, m, n, k, np.dtype(np.float16), batches, grouping)[-1]
    assert launch.kernel.name == "few_rows"
    assert 32 <= launch.threads <= 640
    assert launch.shared_bytes <= gpu_of(arch).shared_bytes


def test_a_copy_of_frozen_weights_is_read_only_once_it_is_made(kernels):
    """Rows that are not aligned are copied first. The CPU build faults if a copy is read early."""
    check_product(
        operand(kernels, (2, 250), None, np.float16), operand(kernels, (20, 250), "int4").freeze().T
    )


@pytest.mark.parametrize("rows", [1, 8, 16])
@pytest.mark.parametrize("scheme", ["int4", "fp8_block"])
def test_weights_can_be_multiplied_as_soon_as_they_are_quantized(cupy, scheme, rows):
    """In a graph the product starts while the cast is still running, and the weights change each time."""
    target = targets.get("gpu")
    x, sources = target.put(uneven((rows, 4096))), [target.put(uneven((2048, 4096), seed=i)) for i in (0, 1)]
    expected = cupy.stack([check_product(x, quantize(w, scheme).T).view("u2") for w in sources] * 10)
    w, outs = quantize(sources[0], scheme), target.empty(expected.shape, BF16)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for i, out in enumerate(outs):
            matmul(x, quantize(sources[i % 2], scheme, out=w).T, out=out)
        graph = stream.end_capture()
        for _ in range(20):
            graph.launch()
            assert (outs.view("u2") == expected).all()


@pytest.mark.parametrize("rows", [1, 8, 16])
@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "fp8_block"])
def test_a_chain_of_frozen_products_gives_the_same_bits_beside_other_work(cupy, scheme, rows):
    """Each product reads what the one before it wrote, and overwrites what that one read. There are 4000."""
    target, other, noise = targets.get("gpu"), cupy.cuda.Stream(non_blocking=True), cupy.zeros(2**24)
    shapes = (4400, 2176), (2176, 4400)
    weights = [
        quantize(target.put(normal(shape) * shape[1] ** -0.5).astype(BF16), scheme) for shape in shapes
    ]
    x, ys = target.put(normal((rows, 2176))), [target.empty((rows, shape[0]), BF16) for shape in shapes]

    def chain(after_each):
        for i in range(40):
            matmul(ys[(i - 1) % 2] if i else x, weights[i % 2].T, out=ys[i % 2])
            after_each()

    for w in weights:
        w.freeze()
    chain(cupy.cuda.Device().synchronize)
    assert 0 < abs(exact(ys[1])).max() < np.inf
    expected = ys[1].view("u2").copy()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        chain(lambda: None)
        graph = stream.end_capture()
        for _ in range(100):
            with other:
                noise += 1
            ys[1].view("u2").fill(0xFFFF)
            graph.launch()
            assert (ys[1].view("u2") == expected).all()


def test_freezing_waits_for_a_write_on_another_stream(cupy):
    source = cupy.ones((8192, 8192), np.float16)
    w = quantize(source, "int4")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as writer:
        for _ in range(200):
            quantize(source, "int4", out=w)
    w.freeze()
    assert writer.done


def test_freezing_is_refused_during_a_capture_and_does_not_spoil_it(cupy):
    w, frozen = (quantize(cupy.ones((16, 128), np.float16), "int4") for _ in range(2))
    frozen.freeze()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="before a graph's capture"):
            w.freeze()
        assert frozen.freeze() is frozen
        stream.end_capture()
