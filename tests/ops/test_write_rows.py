"""Writing into a KV cache."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from cuquant import SCHEMES, Quantized, Rotation, Scheme, dequantize, quantize, stack, to_numpy, write_rows
from cuquant.testing import assert_close

from ..backends.test_sharding import mesh_of, run
from ..support import targets
from ..support.checks import assert_same_bits, assert_same_quantized, normal, values
from ..support.properties import for_all
from ..support.strategies import layouts_of, schemes


def given_scale(scheme):
    scheme = SCHEMES.get(scheme, scheme)
    return {"tensor_scale": 2.0**-8} if scheme.block is None or scheme.scale == "nvfp4" else {}


def check(target, old, rows, new, scheme, **options):
    """The cache must be what quantizing all its values at once gives, padding included."""
    options |= given_scale(scheme)
    cache = quantize(target.put(old), scheme, **options)
    got = write_rows(cache, target.put(rows), target.put(new))
    assert (got is cache) == ("jax" not in target.name)
    live, want = (rows >= 0) & (rows < len(old)), old.copy()
    want[rows[live]] = new[live]
    if "rotation" in options:  # whose sums may come in another order
        assert_close(
            dequantize(quantize(target.put(want), scheme, **options)), dequantize(got), verbose=False
        )
    else:
        assert_same_quantized(quantize(want, scheme, **options), got)


@for_all(
    schemes,
    st.sampled_from([(), (), (3,), (8,), (40,), (2, 3), (2, 1, 2)]),
    st.sampled_from([5, 48, 128, 131, 384]),
    st.sampled_from([np.int32, np.int64]),
    st.randoms(),
    with_jax=True,
)
def test_it_equals_quantizing_the_whole(kernels, scheme, between, width, index, random):
    assume(scheme.block is not None or scheme.scale in ("float32", "pow2"))
    assume(scheme.block is not None or scheme.element != "uint4")
    assume(between or scheme.block is None or scheme.block[0] == 1)
    slots = 4 if between else 140
    rows = np.array(random.sample(range(-1, slots + 1), 4), index)
    options = {"layout": random.choice(layouts_of(scheme)), "axis": random.choice([-1, 1])}
    old, new = normal((slots, *between, width)), normal((4, *between, width), seed=1)
    check(kernels, old, rows, new, scheme, **options)


@pytest.mark.with_jax
@pytest.mark.sampled("cpu75", "jaxcpu90", "gpu75", "jaxgpu", "jax")
@pytest.mark.parametrize(
    ("shape", "scheme", "options"),
    [
        ((8, 128), "fp8", {}),
        ((259,), "uint4", {"layout": "column"}),
        ((2, 3, 256), "uint4", {}),
        ((2, 128), "int4", {}),
        ((8, 128), "fp8_tensor", {}),
        ((8, 128), "fp8_row", {"rotation": Rotation(seed=1)}),
        ((2, 4, 64), "fp8_tensor", {"rotation": Rotation(32)}),
        ((160,), "nvfp4", {"layout": "swizzled"}),
        ((2, 160), "mxfp8", {"layout": "swizzled"}),
        ((160,), "mxfp4", {"layout": "packed"}),
        ((2, 160), "mxfp4", {"layout": "packed"}),
        ((256,), "int8", {"layout": "column"}),
        ((3, 40), Scheme(block=(None, None)), {}),
    ],
    ids=str,
)
def test_caches_that_people_have(kernels, shape, scheme, options):
    rows = np.int32([139, -1, 0, 140, 37, 2**31 - 1, -(2**31)])
    check(kernels, normal((140, *shape)), rows, normal((7, *shape), seed=1), scheme, **options)


def test_one_exponent_for_the_whole_cache_never_changes(anywhere):
    old = normal((4, 2, 32))
    old[0, 0, 0] = 8
    scheme, new = Scheme("e4m3", None, "mx"), normal((1, 2, 32), seed=1)
    cache = write_rows(quantize(anywhere.put(old), scheme), anywhere.put(np.array([2])), anywhere.put(new))
    old[2] = new[0]
    assert_same_quantized(quantize(old, scheme), cache)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_tensor"])
def test_each_slot_of_a_stack_keeps_its_scale(anywhere, scheme):
    x, sizes = normal((2, 4, 32), np.float32), [0.5, 2.0**-6, 2.0**-12]
    host = stack([quantize(x[0] * 0, scheme, tensor_scale=size) for size in sizes])
    tensor = None if host.tensor_scale is None else anywhere.put(host.tensor_scale)
    cache = Quantized(anywhere.put(host.codes), anywhere.put(host.scales), scheme, tensor_scale=tensor)
    write_rows(cache, anywhere.put(np.array([2, 1])), anywhere.put(x))
    for entry, slot in enumerate([2, 1]):
        assert_same_bits(values(quantize(x[entry], scheme, tensor_scale=sizes[slot])), values(cache)[slot])


def test_a_view_of_a_cache_is_written_in_place(anywhere):
    old, new = normal((2, 6, 3, 4, 64)), normal((2, 2, 3, 64), seed=1)
    cache = quantize(anywhere.put(old), "nvfp4", tensor_scale=0.01)
    write_rows(cache[1, 2:, 1:, :3], anywhere.put(np.array([3, 4])), anywhere.put(new))
    old[1, 5, 1:, :3] = new[0]
    assert_same_quantized(quantize(old, "nvfp4", tensor_scale=0.01), cache)


def test_nothing_to_write(anywhere):
    for slots, count, width in (0, 2, 8), (3, 0, 8), (3, 2, 0):
        check(anywhere, normal((slots, width)), np.arange(count), normal((count, width)), "fp8_tensor")


def test_bad_input_writes_nothing(anywhere):
    x, rows = anywhere.put(normal((2, 128))), anywhere.put(np.arange(2))
    big = anywhere.put(normal((4, 128), seed=1))
    cache = quantize(big)
    for arguments, error, message in [
        (([x], rows, x), TypeError, "cache, unless it is a Quantized, must be a NumPy"),
        ((x, rows, x), ValueError, "cache must not share memory with x"),
        ((anywhere.put(np.zeros((4, 128))), rows, x), TypeError, "or float16, bfloat16 or float32"),
        ((big[0], rows, x[0]), ValueError, r"cache must have shape \(slots, ..., width\)"),
        ((quantize(big, "fp8_block"), rows, x), ValueError, "spans slots"),
        ((quantize(big, axis=0), rows, x), ValueError, "before its quantized axis"),
        ((quantize(big[None], masked_m=rows[:1]), rows[:1], big[None]), ValueError, "no masked_m"),
        ((cache[:, :64], rows, x[:, :64]), ValueError, "shares scales or codes"),
        ((cache, rows, x[:, :64]), ValueError, "x must have the cache's shape"),
        ((cache, rows[:1], x), ValueError, r"rows must have shape \(2,\)"),
        ((cache, [0, 1], x), TypeError, "rows must be a NumPy"),
        ((cache, anywhere.put(np.zeros(2, np.float32)), x), TypeError, "int32 or int64"),
        ((cache, cache.scales[:2, 0].view(np.int32), x), ValueError, "share memory"),
    ]:
        with pytest.raises(error, match=message):
            write_rows(*arguments)
    assert_same_quantized(quantize(to_numpy(big)), cache)


@pytest.mark.parametrize("layout", ["row", "swizzled"])
def test_numpy_touches_only_the_rows(layout):
    cache = quantize(np.zeros((2**15, 128), np.float32), "mxfp8", layout=layout)
    tracemalloc.start()
    write_rows(cache, np.array([5]), np.ones((1, 128), np.float32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < cache.scales.nbytes / 2


@pytest.mark.parametrize("place", ["jax", "jaxgpu"])
@pytest.mark.parametrize(
    ("scheme", "layout"), [("fp8", "row"), ("int8", "row"), ("fp8_tensor", "row"), ("nvfp4", "swizzled")]
)
def test_jax_copies_no_cache_that_is_donated_or_carried(place, scheme, layout):
    put = targets.get(place).put
    cache = quantize(put(np.zeros((2**15, 128), np.float32)), scheme, layout=layout, **given_scale(scheme))
    rows, x = put(np.int32([[1], [4]])), put(normal((2, 1, 128)))

    def loop(cache, rows, x):
        return jax.lax.scan(lambda cache, entry: (write_rows(cache, *entry), None), cache, (rows, x))[0]

    for function, arguments in (write_rows, (rows[0], x[0])), (loop, (rows, x)):
        compiled = jax.jit(function, donate_argnums=0).lower(cache, *arguments).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 2**16
        address = cache.codes.unsafe_buffer_pointer()
        cache = compiled(cache, *arguments)
        assert cache.codes.unsafe_buffer_pointer() == address
    assert np.flatnonzero(values(cache).any(1)).tolist() == [1, 4]


@pytest.mark.parametrize("scheme", ["int8", Scheme("e2m1", (1, 32))], ids=str)
def test_jax_scatters_integer_codes_on_a_cpu(scheme):
    put = targets.get("jax").put
    arguments = quantize(put(normal((8, 128))), scheme), put(np.int32([1, 4])), put(normal((2, 128)))
    assert "while" not in jax.jit(write_rows).lower(*arguments).as_text()  # whose turns slow with the cache


def test_jax_maps_it_and_keeps_heads_on_their_devices():
    old, rows, x = normal((6, 8, 128)), np.int32([5, 0]), normal((2, 8, 128), seed=1)
    want = write_rows(quantize(old), rows, x)
    heads = P(None, ("a", "b"))
    for mode in "auto", "explicit":
        got, traffic = run(write_rows, mesh_of(mode), (quantize(old).to(jnp), heads), (rows, P()), (x, heads))
        assert not traffic
        assert_same_quantized(want, got)
    each = jax.vmap(write_rows, (None, 0, None))
    assert_same_quantized(want, each(quantize(old).to(jnp), jnp.stack([rows + 9, rows]), jnp.array(x))[1])


@pytest.mark.parametrize("spec", [P("a"), P("a", "b"), P()], ids=str)
@pytest.mark.parametrize("scheme", ["fp8", "fp8_tensor"])
def test_jax_keeps_a_cache_sharded_as_it_was(scheme, spec):
    old, rows, x = normal((8, 8, 128)), np.int32([5, 0]), normal((2, 8, 128), seed=1)
    want, mesh = write_rows(quantize(old, scheme), rows, x), mesh_of("explicit")
    old, rows, x = (
        jax.device_put(array, NamedSharding(mesh, axes))
        for array, axes in [(old, spec), (rows, P()), (x, P(None, "a"))]
    )

    def loop(cache, rows, x):
        return jax.lax.fori_loop(0, 2, lambda _, cache: write_rows(cache, rows, x), cache)

    cache = quantize(old, scheme)
    for function in write_rows, jax.jit(loop):
        got = function(cache, rows, x)
        assert jax.typeof(got.codes) == jax.typeof(cache.codes)
        assert_same_quantized(want, got)
    assert_same_quantized(want, write_rows(cache.to(np).to(jnp), rows, x))  # from outside the mesh


def test_a_graph_follows_new_rows(cupy):
    old, new = normal((9, 8, 128)), normal((2, 8, 128), seed=1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cache, rows, x = quantize(cupy.asarray(old)), cupy.asarray([-1, -1]), cupy.asarray(new)
        write_rows(cache, rows, x)
        stream.begin_capture()
        write_rows(cache, rows, x)
        graph = stream.end_capture()
        for slots in [8, 2], [0, 5]:
            rows.set(np.array(slots))
            graph.launch()
            old[slots] = new
            assert_same_quantized(quantize(old), cache)
