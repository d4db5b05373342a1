"""`calibrate`, of one weight."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import cuquant
from cuquant import Rotation, Scheme, calibrate, dequantize, quantize, to_numpy
from cuquant._calibration import factors, rounding
from cuquant._calibration.statistics import Statistics

from ..support.checks import BF16, assert_same_quantized, normal
from ..support.products import check_product

WIDTH = 192
USUAL = ["int4", "uint4", "nvfp4", "mxfp4", "int8_row", "fp8_row"]
UNUSUAL = [
    "mxfp8",
    "int8",
    Scheme("e5m2", (1, 32), "pow2"),
    Scheme("e2m1", (1, 64), "float32"),
    Scheme("e2m1", (16, 16), "nvfp4"),
    Scheme("int4", (1, 256), "float16"),
    Scheme("int4", (32, 1), "float32"),
    Scheme("uint4", (1, None), "bfloat16"),
    Scheme("uint4", None, "float32"),
]


def correlated(rows, seed=1, width=WIDTH):
    strengths = np.geomspace(1, 0.01, width, dtype=np.float32)[:, None]
    return normal((rows, width), np.float32, seed) @ (strengths * normal((width, width), np.float32, 9))


def error_on(x, q, weight):
    exact = x @ weight.astype(np.float32).T
    return np.linalg.norm(x @ to_numpy(dequantize(q, np.float32)).T - exact) / np.linalg.norm(exact)


def check_closer(library, scheme, width=WIDTH, dtype=np.float32, **options):
    weight, unseen = normal((40, width)), correlated(300, 2, width)
    q = calibrate(
        library.put(weight), scheme, library.put(correlated(3000, 1, width).astype(dtype)), **options
    )
    nearest = quantize(weight, scheme, **options)
    assert (q.scheme, q.shape, q.dtype, q.rotation) == (nearest.scheme, weight.shape, BF16, nearest.rotation)
    assert type(q.codes) is type(library.put(nearest.codes))
    assert error_on(unseen, q, weight) < 0.65 * error_on(unseen, nearest, weight)


@pytest.mark.parametrize("scheme", USUAL)
def test_products_of_unseen_inputs_are_closer(library, scheme):
    check_closer(library, scheme, dtype=BF16)


@pytest.mark.parametrize("library", ["numpy", "gpu"], indirect=True)
@pytest.mark.parametrize("scheme", UNUSUAL, ids=str)
def test_any_block_and_an_odd_width(library, scheme):
    check_closer(library, scheme, width=201)


def test_a_rotation_is_applied_to_both_and_kept(library):
    check_closer(library, "int4", rotation=Rotation(64, seed=1))


@pytest.mark.parametrize("scheme", ["int4", "uint4", "nvfp4", "int8_row"])
def test_each_revision_lowers_the_error(monkeypatch, scheme):
    weight, x, errors = normal((100, WIDTH)), correlated(15_000), []
    damped = np.concatenate([x, np.sqrt(0.01 * len(x) * np.mean(x * x)) * np.eye(WIDTH)])
    for revisions in range(3):
        monkeypatch.setattr(rounding, "_REVISIONS", revisions)
        errors.append(error_on(damped, calibrate(weight, scheme, x), weight))
    assert errors[0] > errors[1] > errors[2]


def test_a_wide_factor_is_inverted_by_halves(monkeypatch):
    monkeypatch.setattr(factors, "_WIDEST_INVERTED", 25)
    statistics, x = Statistics(), correlated(30_000, width=101)
    statistics.add(x)
    order, _, factor, mean_energy = factors.factored(np, statistics, 16)
    damped = (x.T @ x)[np.ix_(order, order)] / mean_energy + 0.01 * np.eye(101)
    np.testing.assert_allclose(factor.T @ damped @ factor, np.eye(101), atol=1e-3)
    assert not np.triu(factor, 1).any()
    assert [set(block // 16) for block in np.split(order, range(16, 101, 16))][-1] == {6}


def test_sums_that_are_not_positive_definite_get_more_damping(library):
    weight, statistics = normal((8, 32), np.float32), Statistics()
    statistics.rows, statistics.gram = 10_000, library.put(np.eye(32, dtype=np.float32) * 2 - 1)
    q = rounding.rounded(library.put(weight), cuquant.SCHEMES["nvfp4"], statistics)
    assert error_on(np.eye(32), q, weight) < 0.12


@pytest.mark.parametrize(("is_real", "least", "most"), [(True, 0.85, 1.1), (False, 0, 0.05)])
def test_a_shortfall_is_made_up_for_unless_it_is_noise(is_real, least, most):
    weight, change = normal((2, 64, 64), np.float32)
    statistics = Statistics()
    for half, x in enumerate(normal((2, 500, 64), np.float32, seed=1)):
        statistics.add(x)
        noise = 32 * normal((500, 64), np.float32, seed=2 + half)
        statistics.add_shortfall(x, x @ change.T if is_real else noise, half)
    moved = dequantize(rounding.rounded(weight, cuquant.SCHEMES["int8_row"], statistics)) - weight
    assert least <= np.linalg.norm(moved) / np.linalg.norm(change) < most


@pytest.mark.parametrize(
    "x",
    [correlated(1), correlated(5), np.zeros((300, WIDTH)), np.ones((3000, WIDTH)), np.eye(WIDTH)[:50] * 1e15],
    ids=["one row", "five rows", "zeros", "rank one", "dead columns"],
)
@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_poor_inputs_do_the_weight_little_harm(scheme, x):
    weight = normal((40, WIDTH), np.float32)
    assert error_on(np.eye(WIDTH), calibrate(weight, scheme, x), weight) < 0.14


@pytest.mark.parametrize("scheme", [*USUAL, "mxfp8"])
def test_zeros_stay_zeros(scheme):
    weight = normal((3, WIDTH))
    weight[1] = 0
    assert not dequantize(calibrate(weight, scheme, correlated(300)))[1].any()
    assert not dequantize(calibrate(0 * weight, scheme, correlated(300))).any()


def test_a_weight_near_the_largest_float_has_a_finite_tensor_scale():
    weight, x, huge = normal((8, WIDTH), np.float32), correlated(3000), np.float32(2**126)
    weight *= 3 / abs(weight).max()
    found = dequantize(calibrate(weight * huge, "nvfp4", x)) / huge
    assert np.linalg.norm(found - weight) < 0.2 * np.linalg.norm(weight)


def test_batches_of_any_shape_and_strides_give_what_one_array_does():
    weight, x = normal((8, 64)), np.rint(4 * correlated(120, width=64))  # whose sums are exact
    batches = (
        part for part in (x[0], x[:0], x[1:61].reshape(3, 20, 64), np.asfortranarray(x[61:]).astype(float))
    )
    assert_same_quantized(
        calibrate(weight, "uint4", x), calibrate(np.asfortranarray(weight), "uint4", batches)
    )


@pytest.mark.parametrize("shape", [(0, 32), (4, 0)])
def test_an_empty_weight(shape):
    assert calibrate(np.zeros(shape, np.float32), "int4", np.ones((5, shape[1]))).shape == shape


def test_under_jit_and_vmap(in_jax):
    weights, x = normal((2, 8, 64), np.float32), correlated(1000, width=64)
    each = jax.jit(jax.vmap(lambda w, x: calibrate(w, Scheme("int4", (1, 32), "bfloat16"), x), (0, None)))
    for q, weight in zip(each(in_jax.put(weights), in_jax.put(x)), weights, strict=True):
        assert error_on(x, q, weight) < 0.65 * error_on(x, quantize(weight, q.scheme), weight)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_and_inputs(axis_type):
    weight, x = normal((8, 32), np.float32), correlated(1000, width=32)
    mesh = jax.make_mesh((2,), ("devices",), (axis_type,), devices=jax.devices("cpu")[:2])
    sharded = jax.device_put((weight, x), NamedSharding(mesh, PartitionSpec("devices")))
    q = jax.jit(lambda weight, x: calibrate(weight, "mxfp4", x))(*sharded)
    assert error_on(x, q, weight) < 0.65 * error_on(x, quantize(weight, "mxfp4"), weight)


def test_under_jit_nan_shows_in_the_scales():
    x = correlated(100, width=32)
    x[5, 5] = np.nan
    q = jax.jit(lambda weight, x: calibrate(weight, "int8_row", x))(normal((4, 32)), x)
    assert np.isnan(q.scales).all()


@pytest.mark.tensor_cores
@pytest.mark.sampled("cpu89", "cpu80", "cpu75")
@pytest.mark.parametrize("rows", [1, 40])
def test_products_take_the_negative_scales(kernels, rows):
    q = calibrate(normal((16, 256)), "int4", correlated(300, width=256))
    assert (q.scales < 0).any()
    weight = cuquant.Quantized(kernels.put(q.codes), kernels.put(q.scales), "int4", dtype=BF16)
    check_product(kernels.put(normal((rows, 256))), weight.T)


W, X = np.ones((4, 32), np.float32), np.ones((5, 32), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((W, "fp8_block", X), ValueError, "one row high.*'fp8_block'"),
        ((W, "int3", X), ValueError, "scheme"),
        ((W[0], "int4", X), ValueError, r"weight must be a matrix.*\(32,\)"),
        ((W.astype(int), "int4", X), TypeError, "weight must be float16"),
        ((quantize(W), "int4", X), TypeError, "weight must be a NumPy"),
        ((W * np.nan, "int4", X), ValueError, "weight must be finite"),
        ((W, "int4", X.T), ValueError, r"inputs must have shape \(\.\.\., 32\)"),
        ((W, "int4", X.astype(int)), TypeError, "inputs must be float16"),
        ((W, "int4", None), TypeError, "inputs must be a NumPy"),
        ((W, "int4", []), ValueError, "at least one row"),
        ((W, "int4", [X, X * np.nan]), ValueError, "inputs must hold no NaN"),
        ((W, "int4", X * 1e30), ValueError, "must fit float32"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        calibrate(*arguments)
