"""Norms, gates and round trips under grad, vmap and sharding."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from cuquant import Gate, Rotation, dequantize, fake_quantize, quantize, rms_norm
from cuquant.testing import assert_close

from ..support.checks import BF16, assert_same_bits, normal
from .test_jax import assert_same_trees, for_gpu, stacked  # noqa: F401
from .test_sharding import BOTH, COLUMNS, MODES, ROWS, mesh_of, run

F32 = np.float32


def launches(text):
    assert "stablehlo.while" not in text
    return text.count("__gpu$xla.gpu.ptx")


def test_the_derivatives_of_a_norm(in_jax):
    x, weight, residual, dn, dh = (normal(s, F32, i) for i, s in enumerate([(3, 40), 40, *[(3, 40)] * 3]))

    def norm(x, weight, residual):
        return rms_norm(x, weight, eps=0.1, offset=1, residual=residual)

    dx, dweight, dresidual = jax.jit(lambda *a: jax.vjp(norm, *a)[1]((dn, dh)))(
        *map(in_jax.put, (x, weight, residual))
    )
    h = (x + residual).astype(np.float64)
    gain, scaled = ((h * h).mean(-1, keepdims=True) + 0.1) ** -0.5, dn * (weight + 1)
    want = dh + gain * scaled - h * gain**3 * (scaled * h).mean(-1, keepdims=True)
    for exact, got in (want, dx), (want, dresidual), ((dn * h * gain).sum(0), dweight):
        assert_close(exact, got, 3e-6, 1e-6, verbose=False)


def test_a_gradient_has_its_input_s_dtype_and_a_cast_has_none():
    x, weight = jnp.asarray(normal((3, 40))), jnp.ones(40, F32)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        slopes = jax.grad(lambda *a: rms_norm(*a).astype(F32).sum(), (0, 1))(x, weight)
    assert [slope.dtype for slope in slopes] == [BF16, F32]
    with pytest.raises(TypeError, match="rounding has no derivative"):
        jax.grad(lambda x: dequantize(rms_norm(x, scheme="fp8")).astype(F32).sum())(x)


def test_the_formula_for_derivatives_is_not_computed_without_them():
    def count(function):
        return jax.jit(function).lower(jnp.ones((8, 64))).compile().as_text().count(" power(")

    assert count(rms_norm) == count(partial(rms_norm, scheme="fp8")) > 0


@pytest.mark.sampled("jaxcpu90", "jax")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scheme": "fp8", "layout": "column"},
        {"scheme": "nvfp4"},
        {"scheme": "fp8_tensor"},
        {"scheme": "fp8_tensor", "tensor_scale": 0.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("axes", [(0, None, 0), (0, 0, None), (None, 0, 0)], ids=str)
def test_vmap_of_a_norm_equals_a_loop(in_jax, options, axes):
    def norm(x, weight, residual):
        return rms_norm(x, weight, residual=residual, **options)

    arrays = [
        in_jax.put(normal(shape, seed=i)) for i, shape in enumerate([(3, 2, 5, 64), (3, 64), (3, 2, 5, 64)])
    ]
    given = [a if axis == 0 else a[0] for a, axis in zip(arrays, axes, strict=True)]
    each = [a if axis == 0 else [a] * 3 for a, axis in zip(given, axes, strict=True)]
    assert_same_trees(stacked(norm, *each), jax.vmap(norm, axes)(*given))


@pytest.mark.parametrize("shape", [(2, 3, 48), (2, 3, 5, 48), (2, 3, 4, 5, 48)], ids=str)
@pytest.mark.parametrize("function", [quantize, fake_quantize])
def test_each_call_under_vmap_has_its_own_tensor_scale(in_jax, shape, function):
    x = normal(shape, F32) * np.arange(1, 7, dtype=F32).reshape(2, 3, *[1] * (len(shape) - 2))
    x[0, 1, ..., 0], cast = np.inf, partial(function, scheme="nvfp4")
    assert_same_trees(stacked(partial(stacked, cast), x), jax.vmap(jax.vmap(cast))(in_jax.put(x)))


def test_a_stack_may_have_more_tensor_scales_than_a_mask_has_threads(in_jax):
    x, counts = in_jax.put(np.full((7000, 1, 1, 16), 2688, F32)), in_jax.put(np.ones((7000, 1), np.int32))
    q = jax.vmap(lambda x, counts: quantize(x, "nvfp4", masked_m=counts))(x, counts)
    np.testing.assert_allclose(q.tensor_scale, 1, 1e-6)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (partial(quantize, scheme="nvfp4"), 3),
        (partial(quantize, scheme="nvfp4", tensor_scale=jnp.ones(())), 1),
        (partial(fake_quantize, scheme="int4", rotation=Rotation(128, 1)), 1),
        (partial(quantize, scheme="fp8_block", axis=1, rotation=Rotation(128, 1)), 1),
        (partial(rms_norm, weight=jnp.ones(4096), scheme="fp8", rotation=Rotation()), 1),
    ],
)
def test_vmap_is_no_loop(for_gpu, function, count):  # noqa: F811
    assert launches(for_gpu(jax.vmap(function), jnp.ones((3, 2, 128, 4096), BF16))) == count


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("spec", [ROWS, BOTH], ids=str)
@pytest.mark.parametrize("scheme", [None, "fp8", "nvfp4"])
def test_a_norm_keeps_its_rows_whole(mode, spec, scheme):
    def norm(x, weight, residual):
        return rms_norm(x, weight, residual=residual, scheme=scheme)

    x, weight, residual = normal((64, 256)), normal(256, seed=1), normal((64, 256), seed=2)
    got, traffic = run(norm, mesh_of(mode), (x, spec), (weight, P()), (residual, spec))
    assert_same_trees(norm(*map(jnp.asarray, (x, weight, residual))), got)
    if spec == ROWS and mode != "mixed":
        assert traffic == ({"all-reduce"} if scheme == "nvfp4" else set())


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("spec", [ROWS, BOTH], ids=str)
def test_a_sharded_norm_has_derivatives(mode, spec):
    slopes = jax.grad(lambda x, weight: (rms_norm(x, weight) ** 3).sum(), (0, 1))
    x, weight, mesh = normal((64, 256), F32), normal(256, F32, 1), mesh_of(mode)
    with jax.set_mesh(mesh):
        got = run(slopes, mesh, (x, spec), (weight, P()))[0]
    for want, found in zip(slopes(jnp.asarray(x), jnp.asarray(weight)), got, strict=True):
        assert_close(want, found, 1e-5, 1e-5, verbose=False)


@pytest.mark.parametrize("residual_spec", [ROWS, COLUMNS], ids=str)
def test_the_operands_of_a_norm_may_be_sharded_unlike(residual_spec):
    def slopes(*arrays):
        return jax.grad(lambda x, w, r: (rms_norm(x, w, residual=r)[0] ** 3).sum(), (0, 1, 2))(*arrays)

    arrays, mesh = [normal(s, F32, i) for i, s in enumerate([(64, 256), 256, (64, 256)])], mesh_of("explicit")
    with jax.set_mesh(mesh):
        got = run(slopes, mesh, *zip(arrays, (ROWS, P(ROWS[0]), residual_spec), strict=True))[0]
    for want, found in zip(slopes(*map(jnp.asarray, arrays)), got, strict=True):
        assert_close(want, found, 1e-5, 1e-5, verbose=False)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_interleaved_columns_are_cut_with_no_traffic(mode):
    x, cast = normal((8, 2048)), partial(quantize, activation=Gate("gelu", interleaved=True))
    got, traffic = run(cast, mesh_of(mode), (x, COLUMNS))
    assert_same_trees(cast(jnp.asarray(x)), got)
    assert not traffic


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_stack_of_tensor_scales_is_sharded(mode):
    x, cast = normal((4, 2, 3, 64)), partial(fake_quantize, scheme="nvfp4")
    got, traffic = run(jax.vmap(cast), mesh_of(mode), (x, BOTH))
    assert_same_bits(stacked(cast, x), got)
    assert traffic == {"all-reduce"}
