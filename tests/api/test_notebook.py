"""How a `Quantized` and a loaded model show in a notebook."""

from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from matplotlib import pyplot

import cuquant
from cuquant import SCHEMES, Rotation, Scheme, dequantize, quantize

from ..models import makers
from ..support.checks import normal

X = normal((3, 40, 96), "float32")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def rows_of(value):
    page = ElementTree.fromstring(f"<div>{value._repr_html_()}</div>")
    return {row[0].text: [cell.text for cell in row[1:]] for row in page.iter("tr")}


def folded():
    return cuquant.jax.quantize_params(lambda w, x: jax.numpy.tensordot(x, w, 2), X, X[..., 0], scheme="int8")


def test_html_has_the_shape_the_scheme_and_the_size(library):
    rows = rows_of(quantize(library.put(X), "mxfp4", rotation=Rotation(32)))
    assert (rows["shape"], rows["scheme"]) == (["(3, 40, 96)"], ["mxfp4, along axis -1"])
    assert (rows["rotation"], rows["bits a value"]) == ([str(Rotation(32))], ["4.250"])
    assert rows["bytes"] == ["6,120 (6.1 kB), for 46.1 kB of float32"]


def test_html_of_what_is_folded_empty_or_no_array():
    assert rows_of(folded())["shape"] == ["(3, 40, 96), as matrices of (96, 120)"]
    assert rows_of(quantize(X[:0]))["bits a value"] == [None]
    assert jax.tree.map(lambda array: "text", quantize(X))._repr_html_() is None


def test_the_plot_shows_the_codes_the_scales_and_the_error(library):
    x = X[0, :, :95].T
    q = quantize(library.put(x), Scheme("int4", (1, 32)), axis=0)
    codes, scales, errors = q.plot(library.put(x))
    q = q.to(np)
    steps = np.repeat(q.scales, 32, axis=1)[:, :95]
    counts = np.bincount(np.rint(dequantize(q).T / steps).astype(int).ravel() + 8, minlength=16)
    np.testing.assert_allclose([bar.get_height() for bar in codes.patches], 100 * counts / x.size)
    assert [label.get_text() for label in codes.get_xticklabels()] == [*map(str, range(-8, 8))]
    np.testing.assert_array_equal(scales.images[0].get_array(), q.scales)
    np.testing.assert_allclose(errors.images[0].get_array(), abs(dequantize(q) - x).T, atol=1e-3)


def test_one_outlier_shows_in_a_large_map():
    x = np.ones((3000, 128), np.float32)
    x[1501, 5] = 500
    _, scales = quantize(x, "fp8_row").plot()
    assert np.isclose(scales.images[0].get_array().max(), 500 / 448)


CASES = [{"scheme": name} for name in SCHEMES] + [
    {"scheme": "nvfp4", "layout": "swizzled", "rotation": Rotation(32, seed=1)},
    {"scheme": Scheme("e5m2", (1, 32), "pow2"), "layout": "packed"},
    {"scheme": "fp8", "masked_m": np.array([0, 7, 40])},
]


@pytest.mark.parametrize("options", CASES, ids=lambda options: str(options["scheme"]))
def test_every_scheme_can_be_plotted(options):
    q = quantize(X, **options)
    live = np.where(np.arange(40)[:, None] < options.get("masked_m", np.full(3, 40))[:, None, None], X, 0)
    codes, _, errors = q.plot(X)
    assert np.isclose(sum(bar.get_height() for bar in codes.patches), 100)
    assert f"{np.linalg.norm(dequantize(q) - live) / np.linalg.norm(live):.2%}" in errors.get_title()


@pytest.mark.parametrize("x", [0 * X[0], np.nan * X[0], X[0, 0]], ids=["zeros", "NaN", "vector"])
def test_awkward_values_can_be_drawn(x):
    axes = quantize(x, "fp8").plot(x)
    axes[0].figure.draw_without_rendering()
    assert ("not all finite" in axes[2].get_title()) == np.isnan(x).any()


def test_a_plot_takes_an_original_of_its_own_shape():
    assert "0.6" in folded().plot(X)[2].get_title()
    for q in quantize(X), folded():
        with pytest.raises(
            ValueError, match=r"original must be an array of shape \(3, 40, 96\), got \(40, 96\)"
        ):
            q.plot(X[0])
    with pytest.raises(ValueError, match="not empty"):
        quantize(X[:0]).plot()


def test_a_loaded_model_shows_its_layers_with_their_names_as_text(tmp_path):
    tensors, odd_name = makers.tensors_of("llama"), "<script>alert(1)</script>&"
    tensors[odd_name] = np.zeros(3, np.int32)
    makers.write_model(tmp_path / "plain", tensors)
    cuquant.convert(tmp_path / "plain", tmp_path / "<small>", "mxfp4")
    model = cuquant.load_model(tmp_path / "<small>")
    rows, layers = rows_of(model), tensors.config["num_hidden_layers"]
    shape = tensors["model.layers.0.mlp.up_proj.weight"].shape
    assert rows["model.layers.*.mlp.up_proj.weight"][:4] == [
        str(layers),
        str(shape),
        "e2m1 in blocks of 1 x 32",
        "4.25",
    ]
    assert rows[odd_name][:4] == ["1", "(3,)", "int32", "32.00"]
    assert rows["total"][0] == str(len(model))
