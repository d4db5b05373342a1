"""The search for scales."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from jax.sharding import PartitionSpec as P

from cuquant import Rotation, Scheme, dequantize, fake_quantize, quantize, rotate, to_numpy
from cuquant._formats.schemes import as_scheme, element_of
from cuquant._reference.casts import by_blocks

from ..backends.test_sharding import mesh_of, run
from ..support import strategies
from ..support.checks import assert_same_bits, assert_same_quantized, normal
from ..support.properties import for_all
from ..support.strategies import arrays, shapes

F32 = np.float32
NAMES = ["int4", "uint4", "mxfp4", "nvfp4"]
schemes = strategies.schemes.filter(lambda scheme: element_of(scheme).search)


def errors(x, q):
    """Each block's squared error, and its sum of squares. `x` is as it was quantized."""
    x, y = x.astype(np.float64), to_numpy(dequantize(q, F32, unrotate=False)).astype(np.float64)
    return [by_blocks(np, np.sum, a**2, q.scheme.block) for a in (y - x, x)]


def check_as_good(x, ref, got):
    """Near ties may fall either way, so the errors are compared and not the scales."""
    (want, signal), (found, _) = errors(x, ref), errors(x, got)
    assert_same_bits(np.isnan(want), np.isnan(found))
    # An error is a difference of values that float32 has rounded.
    assert not (abs(found**0.5 - want**0.5) > 1e-5 * want**0.5 + 2**-21 * signal**0.5).any()


@pytest.mark.with_jax
@pytest.mark.parametrize(
    ("scheme", "decibels"), [("int4", 19.8), ("uint4", 20.3), ("mxfp4", 18.9), ("nvfp4", 21.7)]
)
def test_it_gains_on_normal_values(kernels, scheme, decibels):
    x = normal((64, 1024))
    ref, got = quantize(x, scheme, search=True), quantize(kernels.put(x), scheme, search=True)
    check_as_good(x, ref, got)
    noise, signal = errors(x, got)
    assert 10 * np.log10(signal.sum() / noise.sum()) > decibels
    same = ref.scales.astype(F32) == to_numpy(got.scales).astype(F32)
    assert same.mean() > 0.995
    assert_same_bits(
        ref.codes.reshape(*same.shape, -1)[same], to_numpy(got.codes).reshape(*same.shape, -1)[same]
    )


@given(arrays(shapes(most=5000), kinds=[kind for kind in strategies.FINITE if kind != "huge"]), schemes)
def test_no_block_gets_worse(x, scheme):
    (before, signal), (after, _) = (errors(x, quantize(x, scheme, search=s)) for s in (False, True))
    assert (after**0.5 <= (1 + 1e-5) * before**0.5 + 2**-21 * signal**0.5).all()


@for_all(
    arrays(shapes(most=10_000), kinds=["outliers", "one-sided", "zeros", "nonfinite"]), schemes, with_jax=True
)
def test_it_finds_what_the_reference_does(kernels, x, scheme):
    x = kernels.computable(x)
    with np.errstate(invalid="ignore"):
        check_as_good(x, quantize(x, scheme, search=True), quantize(kernels.put(x), scheme, search=True))


@pytest.mark.parametrize("scheme", NAMES)
@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_errors_neither_vanish_nor_overflow(anywhere, scheme, size):
    x = normal((8, 256), F32)
    unit = to_numpy(fake_quantize(anywhere.put(x), scheme, search=True))
    assert_same_bits(unit * F32(size), fake_quantize(anywhere.put(x * F32(size)), scheme, search=True))


@pytest.mark.parametrize("scheme", NAMES)
def test_the_largest_values_stay_finite(anywhere, scheme):
    x = (normal((4, 256), F32).clip(-2, 2) / 2 * np.finfo(F32).max).astype(F32)
    assert np.isfinite(to_numpy(fake_quantize(anywhere.put(x), scheme, search=True))).all()


@pytest.mark.sampled("cpu75", "gpu75")
@pytest.mark.parametrize(
    ("scheme", "shape", "block"),
    [
        (Scheme("int4", (1, None)), (3, 5000), None),
        (Scheme("uint4", (1, None)), (2, 40_001), None),
        (Scheme("uint4", None, "float16"), (3, 20, 259), None),
        (Scheme("int4", None), (2, 64), None),
        (Scheme("uint4", (None, 1)), (2, 300, 48), None),
        (Scheme("e2m1", (256, 256)), (300, 260), None),
        (Scheme("uint4", (128, 128)), (130, 200), None),
        (Scheme("e2m1", (16, 16), "nvfp4"), (40, 50), None),
        (Scheme("e2m1", (32, 1), "mx_up"), (70, 33), None),
        ("uint4", (5, 384), 128),
        ("nvfp4", (5, 1792), 1792),
        (Scheme("int4", (1, None)), (9, 576), 576),
        (Scheme("uint4", (1, None)), (9, 2880), 2880),
        (Scheme("uint4", None), (9, 576), 576),
    ],
    ids=str,
)
def test_any_block_and_rotation(kernels, scheme, shape, block):
    x, rotation = normal(shape, F32), block and Rotation(block, 1)
    ref, got = (quantize(a, scheme, rotation=rotation, search=True) for a in (x, kernels.put(x)))
    rotated = rotate(x, rotation) if block else x
    check_as_good(rotated, ref, got)
    assert errors(rotated, got)[0].sum() < errors(rotated, quantize(x, scheme, rotation=rotation))[0].sum()


@pytest.mark.parametrize("scheme", ["uint4", Scheme("uint4", None), Scheme("int4", (None, 1))], ids=str)
def test_dead_rows_do_not_count(kernels, scheme):
    x, counts = normal((3, 40, 160), F32), np.int32([40, 0, 17])
    live = np.where((np.arange(40) < counts[:, None])[..., None], x, 0)
    x[1:, 17:] = np.nan
    got = quantize(kernels.put(x), scheme, masked_m=kernels.put(counts), search=True)
    check_as_good(live, quantize(live, scheme, search=True), got)


@pytest.mark.parametrize("scheme", NAMES)
def test_out_and_stochastic_rounding_get_the_same_scales(anywhere, scheme):
    x = anywhere.put(normal((8, 256)))
    q, out = quantize(x, scheme, search=True), quantize(x, scheme)
    assert_same_quantized(q, quantize(x, scheme, search=True, out=out))
    assert_same_bits(q.scales, quantize(x, scheme, search=True, stochastic_seed=1).scales)


@pytest.mark.parametrize("scheme", ["uint4", Scheme("uint4", None)], ids=str)
def test_vmap_searches_each_entry(in_jax, scheme):
    x = normal((2, 4, 256), F32)
    q = jax.vmap(partial(quantize, scheme=scheme, search=True))(in_jax.put(x))
    for i, entry in enumerate(x):
        check_as_good(entry, quantize(entry, scheme, search=True), q[i])


@pytest.mark.parametrize(
    ("scheme", "spec", "traffic"),
    [
        ("uint4", P("a", "b"), set()),
        ("nvfp4", P("a", "b"), {"all-reduce"}),
        (Scheme("uint4", (1, None)), P("a", None), set()),
        (Scheme("uint4", (1, None)), P("a", "b"), {"all-gather"}),
    ],
    ids=str,
)
def test_shards_search_whole_blocks(scheme, spec, traffic):
    x, function = normal((16, 1024), F32), partial(quantize, scheme=as_scheme(scheme), search=True)
    got, found = run(function, mesh_of("explicit"), (x, spec))
    check_as_good(x, function(x), got.to(np))
    assert found == traffic


@pytest.mark.parametrize("function", [quantize, fake_quantize])
@pytest.mark.parametrize(
    ("scheme", "options", "error", "message"),
    [
        ("fp8", {"search": True}, ValueError, "search=True needs a 4-bit element"),
        ("int4", {"search": "yes"}, TypeError, "search must be True or False"),
        (Scheme("int4", None), {"search": True, "tensor_scale": 1.0}, ValueError, "no scale to choose"),
    ],
)
def test_where_it_cannot_apply(function, scheme, options, error, message):
    with pytest.raises(error, match=message):
        function(normal(16), scheme, **options)
