"""Attention's kernels and its reference, against float64."""

import tracemalloc
from itertools import product
from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st

from cuquant import Rotation, Scheme, attention, quantize, to_numpy
from cuquant._ops.attention import hopper, warps

from ..support import strategies, targets
from ..support.attention import assert_close, attend, cache, check_attention, expected, shuffled_pages
from ..support.checks import BF16, assert_same_bits, normal
from ..support.plans import attention_launches, gpu_of
from ..support.products import placed
from ..support.properties import for_all

INT4_32 = Scheme("int4", (1, 32), "bfloat16")
CACHES = {
    "plain": {},
    "float16": {"dtype": np.float16},
    "float32": {"dtype": np.float32},
    **{name: {"scheme": name} for name in ("fp8_row", "int8_row", "fp8_tensor", "uint4", "nvfp4", "mxfp4")},
    "e5m2": {"scheme": Scheme("e5m2", (1, 16), "pow2"), "layout": "packed"},
    "swizzled": {"scheme": "mxfp8", "layout": "swizzled"},
    "rotated": {"scheme": INT4_32, "rotation": Rotation(seed=1)},
}
# Tokens, heads, KV heads and capacity, for each way of dividing the work.
PATHS = {
    "short": (2, 6, 2, 96),
    "cluster": (3, 4, 1, 416),
    "split": (1, 4, 2, 704),
    "prompt": (150, 2, 1, 288),
}
paths = pytest.mark.parametrize("path", PATHS)


@pytest.fixture(params=["numpy", "cpu90", "cpu75", "gpu", "gpu75", "jax", "jaxgpu"])
def everywhere(request):
    with targets.get(request.param).active() as target:
        yield target


def paged_call(path, width=64, page_size=16, dtype=BF16, **options):
    """Three sequences: a full one, one that ends within a page, and one that is shorter than its queries."""
    tokens, heads, kv_heads, capacity = PATHS[path]
    each = capacity // page_size
    k, v = (cache((3 * each + 1, page_size, kv_heads, width), seed=seed, **options) for seed in (1, 2))
    q, lengths = (
        normal((3, tokens, heads, width), dtype),
        np.int32([capacity, capacity * 2 // 3 + 3, tokens // 2]),
    )
    return (q, k, v), {"lengths": lengths, "page_table": shuffled_pages(3, each, 3 * each + 1)}


@pytest.fixture(autouse=True)
def _divided_as_named(request):
    """Whatever a place's multiprocessors would make of so small a call."""
    path = getattr(request.node, "callspec", None) and request.node.callspec.params.get("path")
    choose = warps.choose_layout

    def forced(gpu, call):
        cluster = 4 if path == "cluster" and gpu.arch >= 90 else 1
        return choose(gpu, call)._replace(
            splits=path == "split", cluster=cluster, bundle_warps=1 + (path == "split")
        )

    takes = {None: hopper.takes, "prompt": hopper.can_take}.get(path, lambda gpu, call: False)
    with (
        mock.patch.object(warps, "choose_layout", forced if path in ("cluster", "split") else choose),
        mock.patch.object(hopper, "takes", takes),
    ):
        yield


@pytest.mark.with_ampere
@pytest.mark.sampled("cpu90", "cpu80", "cpu75")
@paths
@pytest.mark.parametrize("name", CACHES)
def test_every_kind_of_cache(kernels, name, path):
    arrays, pages = paged_call(path, width=128, **CACHES[name])
    check_attention(kernels, *arrays, **pages)


@st.composite
def caches(draw, shape):
    options = {
        "dtype": draw(st.sampled_from([BF16, np.float16, np.float32])),
        "seed": draw(st.integers(0, 9)),
    }
    if scheme := draw(st.none() | strategies.schemes | strategies.schemes):
        blocks = [block for block in (4, 16, 48, 64, 80, shape[-1]) if shape[-1] % block == 0]
        rotations = st.builds(Rotation, st.sampled_from(blocks), st.none() | st.just(3))
        options["rotation"] = draw(st.none() | rotations)
        options["layout"] = draw(st.sampled_from(strategies.layouts_of(scheme)))
    return cache(shape, scheme, **options)


@st.composite
def calls(draw):
    batch, kv_heads, group = (
        draw(st.integers(1, 3)),
        draw(st.integers(1, 3)),
        draw(st.sampled_from([1, 2, 4, 7])),
    )
    tokens, width = (
        draw(st.sampled_from([1, 1, 3, 8, 37, 130])),
        draw(st.sampled_from([16, 48, 64, 80, 96, 128, 192, 256])),
    )
    capacity = draw(st.sampled_from([20, 150, 600, 1300] if tokens <= 8 else [20, 150]))
    integers, options = (
        st.sampled_from([np.int32, np.int64]),
        {"causal": draw(st.sampled_from([True, True, False]))},
    )
    shape = batch, capacity, kv_heads, width
    if page_size := draw(st.sampled_from([None, 1, 5, 16, 64])):
        each = -(-capacity // page_size)
        shape = batch * each + 2, page_size, kv_heads, width
        options["page_table"] = shuffled_pages(batch, each, shape[0], draw(integers))
    if draw(st.booleans()):
        lengths = draw(st.lists(st.integers(-2, capacity + 70), min_size=batch, max_size=batch))
        options["lengths"] = np.array(lengths, draw(integers))
    if options["causal"]:
        options["window"] = draw(st.sampled_from([None, None, 1, 17, 129, 2**40]))
    options["scale"] = draw(st.sampled_from([None, None, 0.0, -(width**-0.5)]))
    options["soft_cap"] = draw(st.sampled_from([None, None, 1.5]))
    if draw(st.booleans()):
        options["sinks"] = 2 * normal(kv_heads * group, draw(st.sampled_from([BF16, np.float32])))
    q = normal(
        (batch, tokens, kv_heads * group, width), draw(st.sampled_from([BF16, BF16, np.float16, np.float32]))
    )
    return (q, draw(caches(shape)), draw(caches(shape))), options


@for_all(calls(), with_jax=True)
def test_any_call_is_the_reference_and_that_is_the_definition(kernels, call):
    arrays, options = call
    want = expected(*arrays, **options)
    assert_close(want, attention(*arrays, **options))
    # Few of these calls are large enough for Hopper's kernel to be chosen.
    with mock.patch.object(hopper, "takes", hopper.can_take if arrays[0].shape[1] > 8 else hopper.takes):
        assert_close(want, attend(kernels, *arrays, **options))


@paths
@pytest.mark.parametrize("window", [1, 16, 17, 128, 129, 600])
def test_a_window_has_exactly_its_keys(anywhere, path, window):
    """All scores are equal, and the values count the keys."""
    (q, k, v), _ = paged_call(path, page_size=PATHS[path][3])
    keys = np.arange(v.shape[1])
    v = np.broadcast_to((keys[:, None] % 64 == np.arange(64))[:, None], v[:3].shape).astype(BF16)
    got = attend(anywhere, q * BF16.type(0), k[:3], v, window=window)
    for token in range(q.shape[1]):
        seen = keys[: len(keys) - q.shape[1] + token + 1][-window:]
        counts = np.rint(got[:, token].astype(np.float64) * len(seen))
        assert (counts == np.bincount(seen % 64, minlength=64)).all()


@paths
def test_scales_a_soft_cap_and_sinks_act_on_every_path(everywhere, path):
    (q, k, v), pages = paged_call(path, scheme="fp8_tensor", tensor_scale=0.03)
    sinks = np.linspace(-2, 7, q.shape[2], dtype=np.float32)
    check_attention(everywhere, q, k, v, **pages, scale=0.3, soft_cap=2.0, sinks=sinks)


@paths
@pytest.mark.parametrize("name", ["plain", "fp8_row", "rotated"])
def test_what_no_query_sees_affects_nothing(everywhere, path, name):
    (q, k, v), pages = paged_call(path, **CACHES[name])
    window = PATHS[path][3] - 150 * (path != "short") - 20
    want = check_attention(everywhere, q, k, v, **pages, window=window)

    table, is_seen = pages["page_table"], np.zeros(k.shape[:2], bool)
    for sequence, length in enumerate(pages["lengths"]):
        keys = np.arange(max(length - q.shape[1] - window + 1, 0), length)
        is_seen[table[sequence, keys // 16], keys % 16] = True
    table[~is_seen.any(1)[table]] = 2**31 - 1
    for array in (k, v) if name == "plain" else (k.codes, k.scales, v.codes, v.scales):
        array.view(np.uint8)[~is_seen] = 0xFF  # NaN in every float format
    assert_same_bits(want, attend(everywhere, q, k, v, **pages, window=window))


@paths
@pytest.mark.parametrize("entry", [-1, 10**6, 2**32 + 1])
def test_a_page_that_does_not_exist_spoils_its_sequence_alone(anywhere, path, entry):
    arrays, pages = paged_call(path)
    want, table = expected(*arrays, **pages), pages["page_table"].astype(np.int64)
    table[1, (pages["lengths"][1] - 1) // 16] = entry
    got = attend(anywhere, *arrays, lengths=pages["lengths"], page_table=table)
    assert np.isnan(got[1].astype(np.float32)).all()
    assert_close(want[::2], got[::2])


@paths
@pytest.mark.parametrize("name", ["float32", "int8_row", "rotated"])
def test_keys_with_a_large_channel(anywhere, path, name):
    """It adds the same to all of a query's scores, but rounding it to bfloat16 would not."""
    (q, k, v), pages = paged_call(path, dtype=np.float32)
    k = k.astype(np.float32)
    k[..., 5] += 100
    k = k if name == "float32" else quantize(k, **CACHES[name])
    check_attention(anywhere, q.astype(BF16), k, v, **pages)


@pytest.mark.parametrize("path", ["short", "prompt"])
@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
def test_float16_queries_meet_keys_of_any_size(anywhere, path, size):
    (q, k, v), pages = paged_call(path, dtype=np.float16)
    k = quantize(k.astype(np.float32) * size, "fp8_row")
    check_attention(anywhere, q, k, v, **pages, scale=0.125 / size)


@pytest.mark.parametrize("path", ["short", "prompt"])
def test_a_query_that_sees_no_key_gives_zeros_beside_a_sink_and_nan(anywhere, path):
    q, k, v = normal((1, 2, 2, 32)), normal((1, 1, 1, 32)), np.full((1, 1, 1, 32), np.nan, BF16)
    got = attend(anywhere, q, k, v, sinks=np.zeros(2, np.float32), soft_cap=2e-38, scale=100)
    assert_same_bits(np.zeros_like(q[:, 0]), got[:, 0])


@pytest.mark.parametrize("name", ["plain", "float32", "fp8_row", "int8_row", "mxfp4", "nvfp4", "rotated"])
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_values_far_outside_the_range_of_float16(kernels, name, size):
    options = CACHES[name]
    k, v = (
        (cache((1, 40, 1, 64), dtype=np.float32, seed=seed) * size).astype(options.get("dtype", BF16))
        for seed in (1, 2)
    )
    if "scheme" in options:
        k, v = quantize(k, **options), quantize(v, **options)
    check_attention(kernels, normal((1, 1, 2, 64)) * BF16.type(1 / size), k, v)


@pytest.mark.parametrize("scheme", ["fp8_row", INT4_32], ids=str)
def test_a_huge_value_with_no_weight_hides_no_other(kernels, scheme):
    q, k, v = np.ones((1, 1, 2, 64), BF16), cache((1, 40, 1, 64)), cache((1, 40, 1, 64), seed=1)
    k[0, 3], v[0, 3], v[0, 5] = -20, 1e12, 0
    check_attention(kernels, q, quantize(k, scheme), quantize(v, scheme))


@pytest.mark.parametrize(("place", "tokens"), [("numpy", 1), *product(["gpu", "gpu75", "jaxgpu"], [1, 128])])
@mock.patch.object(hopper, "_LEAST_FILL", 0)
@pytest.mark.parametrize("peak", [1.0, 1.7])
def test_one_key_among_128000(place, tokens, peak):
    """The key has about half of the weight, or nearly all. Either way, the others' mean is not lost."""
    q, k, v = (
        normal((1, 1, 1, 128)),
        normal((1, 128_000, 1, 128), seed=1),
        normal((1, 128_000, 1, 128), seed=2),
    )
    k[0, 777], v[0, 777] = q[0, 0] * peak, 0
    k, v = quantize(k, "fp8_row"), quantize(v + (v != 0), "fp8_row")
    with targets.get(place).active() as target:
        got = attend(target, q.repeat(tokens, 1), k, v, causal=False)
    assert_close(expected(q, k, v).repeat(tokens, 1), got)


@pytest.mark.parametrize("batch", [33, 150])
def test_a_large_batch_of_uneven_lengths(anywhere, batch):
    """The sequences share their pages. Most are short, so that a part has many of them."""
    k, v = (cache((70, 16, 1, 64), "int8_row", seed=seed) for seed in (1, 2))
    random = np.random.default_rng(batch)
    lengths = random.integers(0, 40, batch, np.int32)
    lengths[[5, batch - 1]] = 1100, 700
    table = random.integers(0, 70, (batch, 70), np.int32)
    check_attention(anywhere, normal((batch, 1, 2, 64)), k, v, lengths=lengths, page_table=table)


@pytest.mark.parametrize("place", ["cpu90", "gpu", "jaxcpu90", "jaxgpu"])
def test_prompts_take_turns_with_scratch_that_holds_only_some(place):
    arrays, pages = paged_call("prompt", width=32)
    two_sequences = 2 * 2 * 384 * 32 * 2
    patch = mock.patch.multiple(hopper, _SCRATCH_BYTES=two_sequences, takes=hopper.can_take)
    with targets.get(place).active() as target, patch:
        check_attention(target, *arrays, **pages)


@paths
def test_any_strides(anywhere, path):
    (q, k, v), pages = paged_call(path, scheme="int8_row")
    want = expected(q, k, v, **pages)
    k.codes = np.asfortranarray(k.codes)
    v.codes, v.scales = (
        np.ascontiguousarray(a.swapaxes(1, 2)[::-1])[::-1].swapaxes(1, 2) for a in (v.codes, v.scales)
    )
    pages = {"lengths": pages["lengths"].repeat(2)[::2], "page_table": np.asfortranarray(pages["page_table"])}
    out = anywhere.put(np.zeros(q.shape[::-1], BF16).T)
    arrays = [placed(anywhere, x) for x in (np.asfortranarray(q), k, v)]
    assert attention(*arrays, **{name: anywhere.put(x) for name, x in pages.items()}, out=out) is out
    assert_close(want, to_numpy(out))


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "keys"),
    [(0, 1, 2, 5), (2, 0, 2, 5), (2, 1, 0, 5), (2, 1, 2, 0), (1, 130, 2, 0)],
)
def test_empty_arrays(everywhere, batch, tokens, heads, keys):
    q, k = normal((batch, tokens, heads, 64)), cache((batch, keys, 2, 64), "fp8_row")
    assert_same_bits(np.zeros_like(q), attend(everywhere, q, k, k))


@pytest.mark.parametrize("arch", [75, 89])
def test_a_divided_batch_has_no_more_ctas_than_shared_memory_holds(arch):
    gpu = gpu_of(arch)
    launch, _ = attention_launches(gpu, "int4", 16, 2, 4096, width=256)
    assert launch.ctas / gpu.multiprocessors * launch.shared_bytes <= gpu.shared_bytes


def test_the_reference_never_holds_all_the_scores():
    x = normal((1, 6000, 1, 16), np.float32)
    tracemalloc.start()
    got = attention(x, x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000 * 6000 * 4 / 2
    assert_close(expected(x[:, -3:], x, x), got[:, -3:])
