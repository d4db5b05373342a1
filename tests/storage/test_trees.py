"""`save` and `load` of nested dictionaries, lists and tuples, which need version 4 of the format."""

import json
import pickle
from collections import namedtuple

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

import cuquant
from cuquant import Folded, Quantized, dequantize, load, quantize, save
from cuquant._storage import trees

from .common import STORED

X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
KEYS = st.sampled_from(
    ["w", "w.codes", "w#2", "w.0", "0", "", ".", "__metadata__", "dict", "é", 0, -1, 2**70]
)
TREES = st.recursive(
    st.sampled_from([None, X, X[0], quantize(X), quantize(-X, "uint4")]),
    lambda inner: (
        st.dictionaries(KEYS, inner, max_size=4) | st.lists(inner, max_size=3) | st.tuples(inner, inner)
    ),
    max_leaves=8,
)


def plainly(tree):
    """With lists of numbers in the place of arrays, so that trees can be compared."""
    if isinstance(tree, dict):
        return {key: plainly(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(plainly, tree))
    if isinstance(tree, Quantized | Folded):
        return type(tree).__name__, dequantize(tree).tolist()
    return None if tree is None else ("array", tree.tolist())


def contents_of(path):
    return json.loads(safetensors.safe_open(path, "numpy").metadata()["cuquant"])


@given(st.dictionaries(KEYS, TREES, max_size=5) | st.lists(TREES, max_size=2))
def test_the_nesting_comes_back_whatever_the_keys(tmp_path, tree):
    save(tmp_path / "tree", tree)
    assert plainly(load(tmp_path / "tree")) == plainly(tree)


def test_the_file_is_as_documented(tmp_path):
    Pair = namedtuple("Pair", "first second")
    save(tmp_path / "tree", {"b": [Pair(X, None)], 7: {}, "b.0.0": quantize(X), "b.0.0#2.codes": X})
    contents = contents_of(tmp_path / "tree")
    pairs = [[7, {"dict": []}], ["b", {"list": [{"tuple": ["b.0.0", None]}]}], ["b.0.0", "b.0.0#2"]]
    assert (contents["version"], contents["tree"]) == (
        4,
        {"dict": [*pairs, ["b.0.0#2.codes", "b.0.0#2.codes#2"]]},
    )
    assert list(contents["crc32"]) == ["b.0.0", "b.0.0#2.codes", "b.0.0#2.codes#2", "b.0.0#2.scales"]


def test_version_4_and_its_pickles_open_for_ever():
    """Never write the stored files again."""
    tree = load(STORED / "version-4.safetensors")
    assert plainly(pickle.loads((STORED / "version-4.pickle").read_bytes())) == plainly(tree)
    (layer, nothing), kernel = tree["layers"], tree["layers"][0]["kernel"]
    assert (type(tree["layers"]), nothing, tree[3], type(kernel)) == (tuple, None, [], Folded)
    assert (kernel.matrices.shape, kernel.shape) == ((2, 6, 16), (2, 16, 2, 3))
    assert (dequantize(kernel) == layer["values"]).all()


def test_a_folded_weight_alone_needs_version_4(tmp_path):
    kernel = cuquant.jax.quantize_params(lambda w, x: jnp.tensordot(x, w, 1), X.reshape(16, 2, 2), X[0, :16])
    save(tmp_path / "tree", {"kernel": kernel})
    contents = contents_of(tmp_path / "tree")
    folding = {"stored": [4, 16], "split": [2, 2, 16], "order": [2, 0, 1], "shape": [16, 2, 2]}
    assert (contents["version"], contents["quantized"]["kernel"]["folding"]) == (4, folding)
    assert plainly(load(tmp_path / "tree", jnp)) == plainly({"kernel": kernel})


def test_a_flax_variable_stands_for_whatever_it_holds(tmp_path):
    nnx = pytest.importorskip("flax.nnx")
    tree = {"kernel": quantize(X), "bias": None, "pair": (X, X[0])}
    save(tmp_path / "tree", {name: nnx.Param(value) for name, value in tree.items()})
    assert plainly(load(tmp_path / "tree")) == plainly(tree)


def test_a_tree_that_holds_itself_is_refused(tmp_path):
    tree = [X]
    tree.append(tree)
    with pytest.raises(ValueError, match="at most 100 levels"):
        save(tmp_path / "tree", tree)
    deepest = X
    for _ in range(100):
        deepest = {"a": deepest}
    save(tmp_path / "tree", deepest)
    assert plainly(load(tmp_path / "tree")) == plainly(deepest)


@pytest.mark.parametrize(
    "outline", [{"list": ["0", "0"]}, {"list": []}, {"set": ["0"]}, {"dict": [[[], "0"]]}, {"dict": ["0"]}, 7]
)
def test_a_tree_that_does_not_fit_the_arrays_is_damage(outline, tmp_path, monkeypatch):
    leaves, _ = trees.taken_apart([X])
    monkeypatch.setattr(trees, "taken_apart", lambda tree: (leaves, outline))
    save(tmp_path / "tree", [X])
    with pytest.raises(ValueError, match="is damaged: its tree"):
        load(tmp_path / "tree")
