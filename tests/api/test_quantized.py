"""`Quantized` as a Python object: operators, copies and reprs."""

import copy
import operator
import pickle
from unittest import mock

import jax
import numpy as np
import pytest

from cuquant import Rotation, Scheme, quantize

from ..support.checks import assert_same_bits, normal
from ..support.products import placed


def test_it_is_no_array_of_numbers(library):
    x = library.put(normal((2, 4), np.float32))
    q = quantize(x)
    for function in operator.add, operator.sub, operator.mul, operator.truediv, operator.pow:
        for operands in (q, 2), (2, q), (q, x), (x, q):
            with pytest.raises(TypeError, match="dequantize"):
                function(*operands)
    for function in np.asarray, np.exp, abs, operator.neg, float:
        with pytest.raises(TypeError, match="dequantize"):
            function(q)
    assert q[:0]
    assert q != copy.copy(q)
    assert len({q, q}) == 1
    assert [row.shape for row in q] == [(4,), (4,)]
    assert q.nbytes == 8 + 2 * 4


@pytest.mark.parametrize(
    "leaf",
    [lambda a: np.zeros((), "f4"), lambda a: np.float32(1), lambda a: np.ones(3), lambda a: np.ones(a.shape)],
)
@pytest.mark.parametrize("layout", ["column", "packed"])
def test_a_tree_of_other_leaves_is_copied_as_it_is(layout, leaf):
    tree = jax.tree.map(leaf, quantize(normal((6, 256)), "mxfp8", layout=layout))
    for got in copy.deepcopy(tree), pickle.loads(pickle.dumps(tree)):
        jax.tree.map(assert_same_bits, *(jax.tree.map(np.asarray, each) for each in (tree, got)))


def test_a_repr_reads_no_values(anywhere):
    rotation = Rotation(12, 2**64 - 1)
    q = placed(anywhere, quantize(normal((24, 5), np.float16), "int8", axis=0, rotation=rotation))
    with mock.patch.object(type(anywhere.backend), "to_numpy", side_effect=AssertionError):
        assert repr(q) == (
            f"Quantized(shape=(24, 5), dtype=float16, scheme='int8', axis=0, rotation={q.rotation}, "
            f"codes=int8[5, 24], scales=float32[5, 1], in {anywhere.backend})"
        )


def test_reprs_of_schemes_and_of_what_jax_makes():
    q = quantize(normal((3, 18, 67)), Scheme(block=(1, 16), scale="pow2"), layout="packed")
    assert "scheme=Scheme(element='e4m3', block=(1, 16), scale='pow2'), layout='packed'" in repr(q)
    assert "codes=float8_e4m3fn[3, 18, 67]" in repr(jax.eval_shape(lambda q: q, q))
    assert "codes=3, scales=3" in repr(jax.tree.map(np.ndim, q))
