"""Slices, joins and transposes, against the same on the dequantized array."""

import copy
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuquant
from cuquant import Quantized, Rotation, Scheme, concatenate, dequantize, quantize, stack, write_rows
from cuquant._formats.layouts import LAYOUTS

from ..support import targets
from ..support.checks import assert_same_bits, assert_same_quantized, normal, values
from ..support.properties import THOROUGH
from ..support.strategies import layouts_of, schemes

INEXACT = "inside a|has blocks|rotation's|quantized one|masked|share|needs element"


@st.composite
def starts(draw, put):
    scheme = draw(schemes | st.sampled_from(["nvfp4", "fp8_tensor"]).map(cuquant.SCHEMES.get))
    shape = [*draw(st.lists(st.integers(1, 3), max_size=2)), draw(st.sampled_from([2, 5, 33, 260]))]
    shape = [*shape, draw(st.sampled_from([7, 32, 64, 160, 259]))][draw(st.sampled_from([0, 0, 0, -1])) :]
    options = {"layout": draw(st.sampled_from(layouts_of(scheme)))}
    options["axis"] = draw(st.just(-1) | st.integers(-len(shape), len(shape) - 1))
    if shape[-1] % 32 == 0 and draw(st.booleans()):
        options["rotation"] = Rotation(32, seed=1)
    x = np.moveaxis(normal(shape, np.float32), -1, options["axis"])
    if len(shape) > 2 and draw(st.integers(0, 3)) == 3:
        options["masked_m"] = put(np.arange(np.prod(shape[:-2]), dtype=np.int32).reshape(shape[:-2]))
    if 1 < len(shape) < 4 and draw(st.booleans()):
        return stack([quantize(put(x * size), scheme, **options) for size in (1, 3)])
    return quantize(put(x), scheme, **options)


@st.composite
def items(draw, size):
    bounds = st.none() | st.sampled_from([0, 16, 32, 128, 256]) | st.integers(-size - 1, size + 1)
    kinds = [st.just(slice(None))] * 4 + [st.builds(slice, bounds, bounds)] * 2
    kinds.append(st.builds(slice, bounds, bounds, st.sampled_from([-1, 2])))
    if size:
        rows = st.integers(-size, size - 1)
        gathers = st.lists(rows, min_size=2, max_size=2).map(np.int32)
        kinds += [rows, gathers, gathers.map(lambda a: np.stack([a, a[::-1], a]))]
    return draw(draw(st.sampled_from(kinds)))


def step(draw, put, q, want):
    kind = draw(st.sampled_from(["cut", "cut", "cut", "join", "join", "stack", "mT", "layout"]))
    if kind == "cut":
        index = [draw(items(size)) for size in q.shape]
        if not isinstance(index[q.axis], slice):
            index[q.axis] = slice(None)
        for axis in [axis for axis, item in enumerate(index) if np.ndim(item)][1:]:
            index[axis] = slice(None)
        return q[tuple(put(item) if np.ndim(item) else item for item in index)], want[tuple(index)]
    if kind == "join":
        axis = draw(st.integers(0, q.ndim - 1))
        front = (*[slice(None)] * axis, slice(draw(st.sampled_from([0, 1, 2, 32, 128, None]))))
        return concatenate([q[front], q], axis), np.concatenate([want[front], want], axis)
    if kind == "stack" and q.ndim < 4:
        return stack([q, copy.deepcopy(q)]), np.stack([want, want])
    if kind == "mT" and q.ndim > 1:
        return q.mT, want.mT
    return q.with_layout(draw(st.sampled_from(layouts_of(q.scheme)))), want


def test_chains_equal_the_same_on_the_values(library):
    examples = {"numpy": 500, "gpu": 15, "jax": 6, "jaxgpu": 3}[library.name] * (20 if THOROUGH else 1)
    exact = []

    @settings(max_examples=examples)
    @given(starts(library.put), st.data())
    def check(q, data):
        want = values(q)
        for _ in range(4):
            try:
                q, want = step(data.draw, library.put, q, want)
            except ValueError as error:
                if not re.search(INEXACT, str(error)):
                    raise
            else:
                exact.append(q.shape)
                assert (q.shape, q.ndim, q.size, len(q)) == (want.shape, want.ndim, want.size, len(want))
                assert_same_bits(want, values(q))

    check()
    assert len(exact) > 2 * examples  # most steps are not refused


@pytest.mark.parametrize(
    ("options", "index", "reason"),
    [
        ({}, np.s_[:, 64:], "start inside a block of 128"),
        ({"scheme": "fp8_block"}, np.s_[1:], "start inside a block of 128"),
        ({"scheme": "fp8_block"}, np.s_[3], "has blocks of 128"),
        ({"scheme": "fp8_row"}, np.s_[:, ::2], "is the quantized one"),
        ({"scheme": "fp8_tensor", "axis": 0}, np.s_[[1, 2]], "is the quantized one"),
        ({"scheme": Scheme("e2m1", (1, None))}, np.s_[:, 1:], "inside a byte"),
        ({"rotation": Rotation(256)}, np.s_[:, :128], "rotation's block of 256"),
    ],
)
def test_a_cut_that_would_round_is_refused(options, index, reason):
    with pytest.raises(ValueError, match=reason):
        quantize(normal((256, 256)), **options)[index]


@pytest.mark.parametrize("index", [None, True, 1.0, np.ones(4, bool), np.ones(2), "a"], ids=repr)
def test_other_indices_are_refused(index):
    with pytest.raises(TypeError, match="indices"):
        quantize(normal((4, 8)))[index]


def test_a_masked_array_is_cut_and_joined_by_experts_only():
    q = quantize(normal((3, 4, 8)), masked_m=np.array([1, 4, 2]))
    assert concatenate([q[::-2], quantize(normal((1, 4, 8)))]).masked_m.tolist() == [2, 1, 4]
    for call in lambda: q[:, :2], lambda: q[..., :4], lambda: concatenate([q, q], 1):
        with pytest.raises(ValueError, match="experts only"):
            call()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scheme": "int8"}, "scheme"),
        ({"rotation": Rotation(32)}, "rotation"),
        ({"axis": 0}, "quantized axis"),
    ],
)
def test_parts_must_be_alike(options, reason):
    x = normal((128, 128))
    assert concatenate([quantize(x, axis=1), quantize(x, axis=-1)]).shape == (256, 128)
    for join in concatenate, stack:
        with pytest.raises(ValueError, match=f"one {reason}"):
            join([quantize(x), quantize(x, **options)])


def test_parts_must_agree_on_what_they_share(library):
    x, y = (library.put(normal((4, 64), seed=seed)) for seed in (0, 1))
    for scheme, axis in ("fp8_tensor", 0), ("nvfp4", 0), ("fp8_row", 1):
        with pytest.raises(ValueError, match="theirs differ"):
            concatenate([quantize(x, scheme), quantize(y, scheme)], axis)
        assert concatenate([quantize(x, scheme), quantize(x, scheme)], axis).size == 512
    with pytest.raises(ValueError, match="inside a block of 128"):
        concatenate([quantize(x), quantize(y)], 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cuts_and_transposes_are_views_where_the_layout_allows(layout):
    q = quantize(normal((2, 256, 256)), "mxfp8", layout=layout)
    for view in q[1], q[:, 128:], q.mT, q[0].T, *[q[:, ::3, 128:]] * (layout != "swizzled"):
        assert np.shares_memory(view.codes, q.codes)
        assert np.shares_memory(view.scales, q.scales)
    cut = q[:, 5:, 32:]
    assert np.shares_memory(cut.codes, q.codes) == np.shares_memory(cut.scales, q.scales)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("place", ["numpy", "gpu"])
def test_new_arrays_are_laid_out_as_quantize_would(place, layout):
    put, x, rows = targets.get(place).put, normal((6, 192)), np.array([4, 0, 4])
    q, ref = (quantize(put(a), "mxfp8", layout=layout) for a in (x, x[rows]))
    copies = copy.deepcopy(ref), pickle.loads(pickle.dumps(ref)), ref.with_layout("row").with_layout(layout)
    for got in q[put(rows)], concatenate([q[4:5], q[:1], q[4:5]]), *copies:
        assert_same_quantized(ref, got)
        assert got.scales.strides == ref.scales.strides


def test_packed_powers_of_two_come_back_as_floats(library):
    x = normal((3, 300))
    x[1, 0] = np.nan
    q = quantize(library.put(x), Scheme(scale="pow2"), layout="packed")
    assert_same_bits(quantize(x, Scheme(scale="pow2")).scales, q.with_layout("row").scales)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_tensor"])
def test_a_stack_from_vmap_or_the_constructor_is_like_any_other(in_jax, scheme, tmp_path):
    x = normal((3, 2, 4, 32), np.float32) * np.float32([1e-3, 1, 1e3])[:, None, None, None]
    want = np.stack([values(quantize(entry, scheme)) for entry in x])
    mapped = jax.vmap(lambda entry: quantize(entry, scheme))(in_jax.put(x))
    cuquant.save(tmp_path / "w.safetensors", {"w": mapped})
    built = Quantized(mapped.codes, mapped.scales, scheme, tensor_scale=mapped.tensor_scale)
    for q in mapped, built, cuquant.load(tmp_path / "w.safetensors")["w"]:
        assert_same_bits(want, values(q))
        assert_same_bits(want[2, 1], values(q[2, 1]))
    assert_same_bits(want, jax.vmap(dequantize)(mapped))


def test_rows_of_matrices_with_equal_tensor_scales_can_be_taken(library):
    x = library.put(normal((2, 4, 32)))
    a, b, c = (quantize(x * size, "nvfp4", tensor_scale=t) for size, t in [(1, 0.01), (2, 0.01), (1, 0.02)])
    joined = concatenate([a, b])
    for q, index in [
        (joined, np.s_[:, 0]),
        (joined, np.s_[[3, 0], 1]),
        (joined, np.s_[:0, 0]),
        (stack([a, c]), np.s_[:, :, 3]),
    ]:
        assert_same_bits(values(q)[index], values(q[index]))
    with pytest.raises(ValueError, match="theirs differ"):
        concatenate([a, c])[:, 0]


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("fp8_block", "row"), ("mxfp8", "swizzled"), ("nvfp4", "row"), ("fp8_tensor", "row")],
)
def test_a_stack_of_vectors_that_is_no_matrix_is_refused(scheme, layout):
    x = jnp.asarray(normal((3, 256), np.float32))
    q = jax.vmap(lambda entry: quantize(entry, scheme, layout=layout))(x)
    for call in [
        lambda: q[1],
        lambda: q[:, 128:],
        lambda: q.T,
        lambda: concatenate([q, q]),
        lambda: stack([q, q]),
        lambda: q.with_layout("row"),
        lambda: write_rows(q, jnp.arange(3), x),
    ]:
        with pytest.raises(ValueError, match="under vmap"):
            call()
    want = jax.vmap(dequantize)(q)
    assert_same_bits(want[1], values(jax.tree.map(lambda a: a[1], q)))
    assert_same_bits(want[:, 128:], jax.vmap(lambda entry: dequantize(entry[128:]))(q))


def test_indices_may_be_traced(in_jax):
    q, ids = quantize(in_jax.put(normal((9, 64))), "nvfp4"), np.int32([[8, 0], [3, 99]])
    rows, row, joined = jax.jit(lambda q, ids: (q[ids], q[ids[0, 0]], concatenate([q[4:], q[:4]])))(q, ids)
    assert_same_bits(jnp.asarray(values(q))[ids], values(rows))
    assert_same_bits(values(q)[8], values(row))
    assert_same_bits(np.roll(values(q), -4, 0), values(joined))
    assert jax.jit(lambda q, ids: concatenate([q[ids[0]], q[ids[1]]]))(q, ids).shape == (4, 64)
    with pytest.raises(ValueError, match="jit cannot compare"):
        jax.jit(lambda *parts: concatenate(parts))(q, q)
