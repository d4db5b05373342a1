"""The kernel that rounds columns with error feedback."""

import numpy as np
import pytest

from cuquant import SCHEMES, Scheme, _backends, to_numpy
from cuquant._formats.schemes import element_of, factors_of
from cuquant._ops import Feedback
from cuquant._reference import elements

from ..support.checks import bits, normal

TRIED = {
    "int4": Feedback(SCHEMES["int4"], factors_of(SCHEMES["int4"])),
    "uint4": Feedback(Scheme("uint4", (1, 64), "float16"), factors_of(SCHEMES["uint4"])),
    "nvfp4": Feedback(SCHEMES["nvfp4"], factors_of(SCHEMES["nvfp4"])),
    "mxfp4": Feedback(SCHEMES["mxfp4"], factors_of(SCHEMES["mxfp4"])),
}
GIVEN = {name: Feedback(SCHEMES[name], None) for name in ("int8_row", "fp8_row", "uint4")}


def inputs_for(operation, columns, rows):
    wide = np.tril(normal((columns + 3, columns + 3), np.float32, seed=1)) / np.float32(columns)
    wide += np.diag(np.linspace(1, 3, len(wide), dtype=np.float32))
    inputs = {"values": normal((columns, rows), np.float32), "factor": wide[3:, 3:]}
    element = element_of(operation.scheme)
    if operation.scheme.scale == "nvfp4":
        inputs["tensor_scale"] = np.array(0.003, np.float32)
    if operation.factors is None:
        inputs["given_steps"] = (3 + abs(normal((rows, columns), np.float32, seed=2)).T) / np.float32(
            element.max
        )
        if element.has_zero_point:
            inputs["given_zeros"] = np.arange(columns * rows, dtype=np.float32).reshape(columns, rows) % 16
    return inputs


def results_of(target, operation, inputs):
    found = _backends.run(operation, {name: target.put(array) for name, array in inputs.items()})
    return dict(zip(operation.results(_backends.HOST.specs(inputs)), map(to_numpy, found), strict=True))


def stood_for(operation, inputs, results):
    element = element_of(operation.scheme)
    codes = results["codes"].view(element.dtype)
    zero_points = results.get("zero_points", inputs.get("given_zeros"))
    steps = inputs["given_steps"] if operation.factors is None else results["scales"].astype(np.float32)
    return elements.decode_singly(np, codes, element, zero_points) * steps * inputs.get("tensor_scale", 1)


def check_feedback(target, operation, columns, rows, revises=False):
    inputs = inputs_for(operation, columns, rows)
    if revises:
        inputs["previous"] = normal((columns, rows), np.float32, seed=3)
    results = results_of(target, operation, inputs)
    rounded = stood_for(operation, inputs, results)
    if revises:
        np.testing.assert_allclose(results["errors"], rounded - inputs["previous"], atol=1e-5)
    else:
        np.testing.assert_allclose(
            inputs["factor"] @ results["errors"], inputs["values"] - rounded, atol=1e-5
        )

    # Sums in another order may tip a tie, after which the rest of that row differs.
    wanted = dict(zip(results, _backends.run(operation, inputs), strict=True))
    exact = [(bits(results[name]) == bits(wanted[name])).all(0) for name in results if name != "errors"]
    assert (~np.all(exact, axis=0)).sum() <= 1


@pytest.mark.with_jax
@pytest.mark.parametrize("name", TRIED)
def test_trials_choose_the_references_scales_and_codes(kernels, name):
    for columns, rows in (16, 37), (128, 5), (5, 1):
        check_feedback(kernels, TRIED[name], columns, rows)


@pytest.mark.with_jax
@pytest.mark.parametrize("name", GIVEN)
def test_given_scales_give_the_references_codes(kernels, name):
    check_feedback(kernels, GIVEN[name], 45, 70)


@pytest.mark.with_jax
@pytest.mark.parametrize("scheme", ["mxfp4", "int4"])
def test_a_revision_passes_on_how_far_each_column_moves(kernels, scheme):
    check_feedback(kernels, Feedback(SCHEMES[scheme], None), 45, 70, revises=True)


@pytest.mark.parametrize("name", TRIED)
def test_zeros_stay_and_nan_spoils_only_its_row(kernels, name):
    inputs = inputs_for(TRIED[name], 16, 3)
    inputs["values"][:, 0], inputs["values"][4, 1] = 0, np.nan
    results = results_of(kernels, TRIED[name], inputs)
    assert not stood_for(TRIED[name], inputs, results)[:, 0].any()
    assert np.isnan(results["scales"].astype(np.float32)).tolist() == [[False, True, False]]


@pytest.mark.parametrize("power", [-90, 90])
def test_the_choice_does_not_depend_on_the_size_of_the_values(anywhere, power):
    inputs = inputs_for(TRIED["int4"], 16, 37)
    usual = results_of(anywhere, TRIED["int4"], inputs)
    scaled = results_of(anywhere, TRIED["int4"], inputs | {"values": np.ldexp(inputs["values"], power)})
    np.testing.assert_array_equal(scaled["codes"], usual["codes"])
