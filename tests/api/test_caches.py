"""`zeros`, `Quantized.reshape`, plain caches, and what `attention` refuses."""

import tracemalloc
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuquant
from cuquant import Rotation, Scheme, attention, dequantize, quantize, to_numpy, write_rows, zeros
from cuquant._formats.schemes import SCHEMES

from ..support import strategies
from ..support.checks import BF16, assert_same_bits, normal
from ..support.products import uneven


@given(strategies.schemes, st.lists(st.sampled_from([0, 1, 3, 33]), min_size=1, max_size=3), st.data())
def test_zeros_are_laid_out_as_a_cast_s_result(scheme, shape, data):
    layout = data.draw(st.sampled_from(strategies.layouts_of(scheme)))
    q, cast = zeros(shape, scheme, layout=layout), quantize(np.zeros(shape, BF16), scheme, layout=layout)
    assert repr(q) == repr(cast)
    assert q.scales.strides == cast.scales.strides or not q.scales.size
    assert_same_bits(np.zeros(shape, BF16), dequantize(q))


@pytest.mark.parametrize(
    "scheme", ["fp8_row", "fp8_tensor", "mxfp4", "nvfp4", Scheme("uint4", None)], ids=str
)
def test_a_cache_of_zeros_takes_values_of_both_signs(library, scheme):
    namespace = import_module({"gpu": "cupy", "numpy": "numpy"}.get(library.name, "jax.numpy"))
    cache = zeros((4, 2, 64), scheme, dtype=np.float32, rotation=Rotation(seed=1), namespace=namespace)
    x = 2 * normal((2, 2, 64), np.float32)
    got = to_numpy(dequantize(write_rows(cache, library.put(np.int32([3, 1])), library.put(x))))
    assert isinstance(cache.codes, namespace.ndarray)
    assert np.linalg.norm(got[[3, 1]] - x) < 0.2 * np.linalg.norm(x)
    assert not got[::2].any()


def test_zeros_makes_no_plain_array():
    tracemalloc.start()
    q = zeros((4096, 8, 128), "nvfp4", tensor_scale=0.25)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * q.nbytes
    assert q.tensor_scale == 0.25


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((), {}, ValueError, "shape must have at least one axis"),
        ((2, -1), {}, ValueError, "no negative length"),
        (2.0, {}, TypeError, "shape must be an integer or"),
        (8, {"dtype": np.int8}, TypeError, "dtype"),
        (8, {"namespace": "cupy"}, TypeError, "namespace must be"),
        (8, {"layout": "column"}, ValueError, "layout must be 'row'"),
        (8, {"rotation": Rotation(16)}, ValueError, "must divide the width"),
        (8, {"tensor_scale": 0}, ValueError, "tensor_scale"),
        (8, {"tensor_scale": np.ones(1, np.float32)}, TypeError, "tensor_scale must be a number"),
    ],
)
def test_zeros_refuses(shape, options, error, message):
    with pytest.raises(error, match=message):
        zeros(shape, "fp8_tensor", **options)


@given(
    strategies.schemes,
    st.sampled_from([(4, 6, 33), (24, 33), (2, 2, 6, 33), (1, 24, 33), (2, 33, 12), (33, 24)]),
    st.sampled_from(
        [(24, 33), (2, 2, 6, 33), (4, 6, 33), (8, 3, 33), (2, 33, 3, 4), (33, 4, 6), (-1, 11), (792,)]
    ),
    st.data(),
)
def test_a_reshape_is_an_exact_view_or_is_refused(scheme, before, after, data):
    layout = data.draw(st.sampled_from(strategies.layouts_of(scheme)))
    q = quantize(uneven(before), scheme, axis=before.index(33), layout=layout)
    try:
        view = q.reshape(after)
    except ValueError as error:
        refusal = str(error)
    else:
        assert_same_bits(dequantize(q).reshape(after), dequantize(view))
        assert np.shares_memory(view.codes, q.codes)
        assert np.shares_memory(view.scales, q.scales)
        return
    keeps_axis = 33 in after and np.prod(after[: after.index(33)]) == np.prod(before[: before.index(33)])
    has_free_rows = layout == "row" and (scheme.block is None or scheme.block[0] == 1)
    assert not (keeps_axis and has_free_rows), refusal
    assert refusal.startswith("reshape")


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name != "fp8_block"])
def test_pages_see_what_is_written_to_slots(scheme):
    cache = zeros((8, 2, 32), scheme)
    pages = cache.reshape(-1, 4, 2, 32)
    write_rows(cache, np.array([6]), normal((1, 2, 32)))
    assert_same_bits(dequantize(cache)[6], dequantize(pages)[1, 2])
    assert dequantize(pages)[1, 2].any()


def test_a_reshape_keeps_what_a_stack_and_a_mask_mean():
    stack = cuquant.stack(
        [quantize(normal((6, 4, 32), seed=i) * BF16.type(i + 1), "nvfp4") for i in range(4)]
    )
    for shape in (2, 2, 6, 4, 32), (8, 3, 2, 2, 32):
        assert_same_bits(dequantize(stack).reshape(shape), dequantize(stack.reshape(shape)))
    with pytest.raises(ValueError, match="tensor scales of their own"):
        stack.reshape(2, 48, 32)
    masked = quantize(normal((4, 3, 32)), masked_m=np.arange(4))
    assert masked.reshape(2, 2, 3, 32).masked_m.tolist() == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="masked_m counts"):
        masked.reshape(12, 32)


def test_a_reshape_shares_the_rules_for_writes():
    q = quantize(normal((4, 6, 32)), "fp8_row")
    with pytest.raises(ValueError, match="cannot view"):
        q[:, :3].reshape(12, 32)
    q.reshape(24, 32).freeze()
    with pytest.raises(ValueError, match="frozen"):
        write_rows(q, np.array([0]), normal((1, 6, 32)))


@pytest.mark.with_jax
@pytest.mark.parametrize(
    ("shape", "dtype", "cache_dtype"),
    [
        ((8, 128), BF16, BF16),
        ((2, 3, 5), np.float32, np.float16),
        ((16,), np.float64, BF16),
        ((24,), BF16, np.float32),
    ],
    ids=str,
)
def test_a_plain_cache_gets_rounded_rows(kernels, shape, dtype, cache_dtype):
    cache, x, rows = (
        normal((6, *shape), cache_dtype),
        normal((4, *shape), dtype, seed=1),
        np.int32([5, -1, 6, 0]),
    )
    got = write_rows(kernels.put(cache), kernels.put(rows), kernels.put(x))
    cache[[5, 0]] = x[[0, 3]].astype(np.float32)
    assert_same_bits(cache, got)


def test_a_plain_cache_is_written_in_place_with_any_strides(anywhere):
    whole, x = normal((8, 3, 12)), normal((3, 2, 4), seed=1).T
    cache = anywhere.put(whole[::-2, ::2, 1::4])
    assert write_rows(cache, anywhere.put(np.array([2, 0, 9, 3])), anywhere.put(x)) is cache
    whole[::-2, ::2, 1::4][[2, 0, 3]] = x[[0, 1, 3]]
    assert_same_bits(whole[::-2, ::2, 1::4], cache)


Q, K = normal((2, 1, 4, 32)), normal((2, 5, 2, 32))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": quantize(Q)}, TypeError, "q must be a plain array"),
        ({"q": Q.tolist()}, TypeError, "q must be a NumPy"),
        ({"q": Q.astype(np.int32)}, TypeError, "q"),
        ({"q": Q[0]}, ValueError, r"q must have shape \(batch"),
        ({"q": Q[..., :24]}, ValueError, "multiple of 16 up to 256"),
        ({"q": Q[:, :, :3]}, ValueError, "multiple of the 2 heads"),
        ({"k": K[:1]}, ValueError, r"k must have shape \(2, keys"),
        ({"k": quantize(K[0])}, ValueError, "k must have shape"),
        ({"k": quantize(K, axis=1)}, ValueError, "k must be quantized along its last axis"),
        ({"v": quantize(K, masked_m=np.ones((2, 5), np.int32))}, ValueError, "v must have no masked_m"),
        ({"v": K[:, :4]}, ValueError, "v must have the shape of k"),
        ({"lengths": [1, 2]}, TypeError, "lengths must be a NumPy"),
        ({"lengths": np.ones(2)}, TypeError, "lengths must be int32 or int64"),
        ({"lengths": np.ones(3, int)}, ValueError, r"lengths must have shape \(2,\)"),
        ({"page_table": np.ones(2, int)}, ValueError, "page_table must have shape"),
        ({"page_table": np.ones((2, 1), int), "k": K[:0], "v": K[:0]}, ValueError, "k must have a page"),
        ({"page_table": np.broadcast_to(0, (2, 2**28))}, ValueError, r"up to 2\^30 keys"),
        ({"sinks": np.ones(2, np.float32)}, ValueError, r"sinks must have shape \(4,\)"),
        ({"causal": 1}, TypeError, "causal must be True or False"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 4.0}, TypeError, "window must be an integer"),
        ({"window": 4, "causal": False}, ValueError, "window needs causal"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be positive"),
        ({"out": Q}, ValueError, "out must not share memory with q"),
        ({"out": Q.astype(np.float32)}, TypeError, "out must have dtype bfloat16"),
    ],
)
def test_attention_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        attention(**{"q": Q, "k": K, "v": K, **changes})
