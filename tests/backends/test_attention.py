"""Attention under JAX's transformations, in CUDA graphs, and on caches of many gigabytes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from cuquant import Quantized, Rotation, attention, quantize, to_numpy, write_rows, zeros

from ..support import targets
from ..support.attention import assert_close, cache, expected, shuffled_pages
from ..support.checks import BF16, assert_same_bits, normal
from ..support.products import placed
from .test_sharding import mesh_of, run

JAX_PLACES = pytest.mark.parametrize("place", targets.JAX)


def sharded_call(k, spec):
    """Shardings for a cache's arrays, and the function that attends to them."""
    leaves, tree = jax.tree.flatten(k)

    def function(q, sinks, lengths, table, *arrays):
        k = jax.tree.unflatten(tree, arrays)
        return attention(q, k, k, lengths=lengths, page_table=table if table.size else None, sinks=sinks)

    return function, [(leaf, spec if leaf.ndim else P()) for leaf in leaves]


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("scheme", [None, "uint4", "nvfp4"])
@pytest.mark.parametrize(
    ("batch_axes", "head_axes", "kv_heads", "paged"),
    [(None, ("a", "b"), 8, True), ("a", "b", 2, False), ("a", "b", 2, True), (None, ("a", "b"), 1, False)],
)
def test_shards_of_heads_and_sequences_need_no_traffic(mode, scheme, batch_axes, head_axes, kv_heads, paged):
    q, sinks, lengths = normal((4, 2, 16, 32)), normal(16, np.float32), np.int32([8, 0, 3, 5])
    k = cache((9, 4, kv_heads, 32) if paged else (4, 8, kv_heads, 32), scheme)
    table = shuffled_pages(4, 2, 9) if paged else np.zeros((4, 0), np.int32)
    function, arrays = sharded_call(
        k, P(None if paged else batch_axes, None, head_axes if kv_heads > 1 else None)
    )
    mesh, spec = mesh_of(mode), P(batch_axes, None, head_axes)
    got, traffic = run(
        function,
        mesh,
        (q, spec),
        (sinks, P(head_axes)),
        (lengths, P(batch_axes)),
        (table, P(batch_axes)),
        *arrays,
    )
    assert_close(expected(q, k, k, lengths, table if paged else None, sinks=sinks), to_numpy(got))
    assert not traffic
    assert got.sharding.is_equivalent_to(NamedSharding(mesh, spec), 4)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_more_shards_than_kv_heads_give_the_same_result(mode):
    q, k = normal((1, 1, 16, 32)), cache((1, 8, 4, 32), "fp8_row")
    function = partial(attention, k=k.to(jnp), v=k.to(jnp))
    got, _ = run(function, mesh_of(mode), (q, P(None, None, ("a", "b"))))
    assert_close(expected(q, k, k), to_numpy(got))


@JAX_PLACES
def test_a_scan_generates_from_a_cache_that_it_carries(place):
    x, table = normal((5, 1, 2, 64)), np.int32([[2, 0, 1]])

    def step(cache, token):
        position, row = token
        cache = write_rows(cache, (jnp.asarray(table)[0, position // 2] * 2 + position % 2)[None], row)
        pages = cache.reshape(3, 2, 2, 64)
        return cache, attention(
            row[None], pages, pages, lengths=position[None] + 1, page_table=jnp.asarray(table)
        )

    @jax.jit
    def generate(x):
        empty = zeros((6, 2, 64), "int8_row", rotation=Rotation(seed=1), namespace=jnp)
        return jax.lax.scan(step, empty, (jnp.arange(5), x))[1]

    with targets.get(place).active() as target:
        got = to_numpy(generate(target.put(x)))
    q = x.swapaxes(0, 1)
    k = quantize(q, "int8_row", rotation=Rotation(seed=1))
    assert_close(expected(q, k, k), got.reshape(q.shape))


@JAX_PLACES
def test_vmap_over_queries_and_caches(place):
    q, x = normal((3, 2, 1, 2, 32)), cache((3, 2, 9, 1, 32))
    with targets.get(place).active() as target:
        shared = placed(target, x[0])
        got = jax.vmap(lambda q, k: attention(q, quantize(k, "fp8_tensor"), shared))(
            target.put(q), target.put(x)
        )
    for i in range(3):
        assert_close(expected(q[i], quantize(x[i], "fp8_tensor"), x[0]), to_numpy(got[i]))


def test_it_says_that_it_has_no_derivative():
    x = jnp.ones((1, 2, 1, 16))
    with pytest.raises(TypeError, match="attention has no derivative"):
        jax.grad(lambda q: attention(q, x, x).sum())(x)


def test_a_traced_prompt_never_holds_all_the_scores():
    x = jax.ShapeDtypeStruct((1, 32768, 1, 16), np.float32)
    with targets.get("jax").active():
        memory = jax.jit(attention).lower(x, x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 32768**2 * 4 / 32


@pytest.mark.parametrize(
    ("tokens", "each", "scheme"), [(1, 32, "uint4"), (2, 2000, "fp8_row"), (140, 32, "fp8_row")]
)
def test_a_graph_follows_new_lengths_and_pages(cupy, tokens, each, scheme):
    """The three cases run in clusters, in splits and as prompts."""
    gpu, random = targets.get("gpu"), np.random.default_rng(0)
    q, k, v = normal((3, tokens, 16, 64)), *(cache((3 * each, 16, 2, 64), scheme, seed=i) for i in (1, 2))
    arrays = [placed(gpu, x) for x in (q, k, v)]
    lengths, table = cupy.ones(3, np.int32), cupy.zeros((3, each), np.int32)
    call = partial(attention, *arrays, lengths=lengths, page_table=table)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        call()
        stream.begin_capture()
        results = [call() for _ in range(50)]
        graph = stream.end_capture()
        for shares in [1, 1, 1], [0, 0.01, 1], [0.3, 0, 0]:
            new = (np.array(shares) * each * 16).astype(np.int32), random.permutation(3 * each).reshape(3, -1)
            lengths.set(new[0])
            table.set(new[1].astype(np.int32))
            graph.launch()
            assert_close(expected(q, k, v, *new), to_numpy(results[0]))
            for result in results:
                assert_same_bits(call(), result)


@pytest.mark.parametrize("tokens", [1, 128])
@pytest.mark.parametrize("paged", [True, False])
def test_offsets_past_32_bits(cupy, tokens, paged):
    """Only the last keys of a cache of 2^33 codes are written, and a window sees just those."""
    if cupy.cuda.runtime.memGetInfo()[0] < 10 * 2**30:
        pytest.skip("this needs 10 GB of free GPU memory")
    slots, x = 2**23, cache((400, 8, 128))
    whole = Quantized(cupy.empty((slots, 8, 128), np.int8), cupy.empty((slots, 8, 1), np.float32), "int8_row")
    write_rows(whole, cupy.arange(slots - 400, slots), cupy.asarray(x))
    k = whole.reshape(-1, 16, 8, 128) if paged else whole.reshape(1, slots, 8, 128)
    table = cupy.arange(slots // 16)[None] if paged else None
    q, last = normal((1, tokens, 64, 128), BF16), quantize(x[None], "int8_row")
    got = attention(cupy.asarray(q), k, k, page_table=table, window=200)
    assert_close(expected(q, last, last, window=200), to_numpy(got))
    del whole, k
    cupy.get_default_memory_pool().free_all_blocks()
