"""`compare` of models and trees, and its options."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from matplotlib.figure import Figure

import cuquant
from cuquant import Rotation, compare

from ..models import makers
from ..support.checks import normal

W = normal((64, 256), "float32")
ODD_NAME = "<b>$\\no{$&"


def error_of(x, scheme, **options):
    return np.linalg.norm(cuquant.fake_quantize(x, scheme, **options) - x) / np.linalg.norm(x)


def test_a_search_applies_to_the_schemes_that_have_one():
    found = [
        record.relative_error for record in compare(W, schemes=["fp8", "int4"], rotations=[None], search=True)
    ]
    np.testing.assert_allclose(found, [error_of(W, "fp8"), error_of(W, "int4", search=True)], rtol=1e-4)
    plain, searched = (compare(W, weight=W.T, schemes="nvfp4", search=search)[0] for search in (False, True))
    assert searched.relative_error < 0.95 * plain.relative_error


def test_a_tree_gives_each_matrix_by_its_path():
    spiky = W * np.where(np.arange(256) % 128, 1, 30).astype(np.float32)
    tree = {
        "10": (W, W[0], None, 3),
        "2": {"w": spiky, "ids": W.astype(int)},
        "q": cuquant.quantize(W, "int8"),
    }
    table = compare(tree, schemes=["int4", "int8"], axis=0)
    assert [(r.layer, r.scheme) for r in table] == [
        (n, s) for n in ("2.w", "10.0", "q") for s in ("int4", "int8")
    ]
    assert table[0].relative_error == pytest.approx(error_of(spiky, "int4", axis=0), rel=1e-4)
    assert repr(table[:2]).split() == [
        "layer",
        "int4",
        "int8",
        "2.w",
        *(f"{r.relative_error:.2%}" for r in table[:2]),
    ]


def test_a_flax_module_is_a_tree():
    layer = nnx.Linear(256, 8, rngs=nnx.Rngs(0))
    small = cuquant.jax.quantize_params(nnx.Linear.__call__, layer, jnp.ones(256), scheme="int8_row")
    for tree in layer, nnx.state(layer), small:
        (record,) = compare(tree, schemes="int4", axis=-2)
        assert record.layer == "kernel"
        assert record.relative_error == pytest.approx(error_of(layer.kernel[...], "int4", axis=0), rel=0.02)


def test_a_model_in_any_of_its_forms(tmp_path):
    tensors = makers.tensors_of("llama")
    folder = tmp_path / "model"
    makers.write_model(folder, tensors)
    table = compare(cuquant.load_model(folder), schemes="int4")
    assert {record.layer for record in table} == {
        name for name, tensor in tensors.items() if tensor.ndim == 2
    }
    assert compare(cuquant.Model(folder, np), schemes="int4") == table
    assert [r.relative_error for r in compare(folder, schemes="int4")] == pytest.approx(
        [r.relative_error for r in table]
    )
    with pytest.raises(ValueError, match="read from files"):
        compare(cuquant.Model(tensors, np))


def test_the_plot_has_every_error_and_names_the_worst_layers():
    tree = {f"layer.{number}": W[:2, :128] for number in range(99)}
    tree[ODD_NAME] = tree["layer.51"] = W[:2, :128] ** 3
    table = compare(tree, schemes="int4", rotations=[None, Rotation(128)])
    ax = table.plot(Figure().subplots())
    ax.figure.draw_without_rendering()
    assert [line.get_label() for line in ax.lines] == ["int4", f"int4, {Rotation(128)}"]
    np.testing.assert_allclose(
        ax.lines[0].get_xdata(), [100 * record.relative_error for record in table[::2]]
    )
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert len(names) <= 40
    assert {ODD_NAME, "layer.51"} <= set(names)
    assert "&lt;b&gt;" in table._repr_html_()


@pytest.mark.parametrize(
    ("tree", "options", "kind", "message"),
    [
        ({"bias": W[0]}, {}, TypeError, "float arrays of two axes or more, got a dict with none"),
        ({"a": W, "b": W * np.nan}, {}, ValueError, "b: x cannot be measured"),
        ({"a": W}, {"axis": 2}, ValueError, "a: axis must be from -2 to 1"),
        ({"a": W}, {"weight": W.T}, ValueError, "weight needs an array as x"),
        (W, {"search": "yes"}, TypeError, "search must be True or False"),
    ],
)
def test_bad_arguments_are_refused(tree, options, kind, message):
    with pytest.raises(kind, match=message):
        compare(tree, **options)
