"""`matmul` and `@`: shapes, rotations and refusals."""

import numpy as np
import pytest

import cuquant
from cuquant import Rotation, matmul, quantize, to_numpy
from cuquant.testing import assert_close

from ..support import targets
from ..support.checks import BF16, assert_same_bits, normal
from ..support.products import assert_product, check_product, exact, operand, placed


@pytest.mark.parametrize(("left", "right"), [("fp8", "fp8_block"), ("nvfp4", None), (None, "fp8_tensor")])
@pytest.mark.parametrize(
    ("a", "b"),
    [((), ()), ((), (5,)), ((3,), ()), ((2, 3), ()), ((), (2, 5)), ((2, 1, 3), (4, 5)), ((0, 3), (5,))],
)
def test_shapes_follow_numpys_rules(anywhere, left, right, a, b):
    x, w = operand(anywhere, (*a, 160), left), operand(anywhere, (*b, 160), right)
    check_product(x, (w.mT if right else w.swapaxes(-1, -2)) if b else w)


@pytest.mark.parametrize("layout", ["column", "swizzled"])
def test_vectors_take_any_layout_and_out(anywhere, layout):
    x, w = (operand(anywhere, shape, "mxfp8", layout=layout) for shape in [(160,), (5, 160)])
    for a, b, shape in (x, w.T, (5,)), (w, x, (5,)), (x, x, ()):
        out = anywhere.empty(shape, BF16)
        assert matmul(a, b, out=out) is out
        assert_product(out, a, b)


def test_the_operator_takes_an_array_on_either_side(library):
    x, w = operand(library, (4, 128), None), operand(library, (4, 128), "fp8")
    assert_same_bits(matmul(x, w.T), x @ w.T)
    assert_same_bits(matmul(w, x.T), w @ x.T)


@pytest.mark.parametrize("axes", [(0, 0), (1, 2), (2, 0)], ids=str)
def test_any_axis_may_be_the_quantized_one(library, axes):
    a = operand(library, (32, 48, 64), "mxfp8", axis=axes[0], rotation=Rotation(16, 1))
    check_product(a, operand(library, (32, 64, 16), "fp8_row", axis=axes[1], rotation=Rotation(16, 2)))


@pytest.mark.parametrize("scheme", ["fp8_tensor", "nvfp4"])
def test_each_matrix_of_a_stack_has_its_own_scale(anywhere, scheme):
    a, b = (
        placed(
            anywhere,
            cuquant.stack([quantize(normal((rows, 128), np.float32, rows) * s, scheme) for s in (1, 9)]),
        )
        for rows in (3, 20)
    )
    check_product(a, b.mT)


@pytest.mark.parametrize("right", [None, Rotation(64, 1)], ids=str)
@pytest.mark.parametrize("left", ["plain", None, Rotation(64, 1), Rotation(64, 2), Rotation(32, 1)], ids=str)
def test_rotations_do_not_change_the_product(anywhere, left, right):
    x, b = (
        normal((24, 256)),
        placed(anywhere, quantize(normal((40, 256), seed=1), "fp8_block", rotation=right)),
    )
    a = placed(anywhere, x if left == "plain" else quantize(x, rotation=left))
    assert_close(exact(a) @ exact(b).T, a @ b.T, verbose=False)


@pytest.mark.parametrize(
    ("rotation", "expected"), [(Rotation(64, 1), ["Matmul"]), ("plain", ["Hadamard", "Matmul"])]
)
def test_a_rotated_weight_is_never_turned_back(monkeypatch, rotation, expected):
    x, w, ran = normal((4, 128)), quantize(normal((8, 128)), rotation=Rotation(64, 1)), []
    a, run = x if rotation == "plain" else quantize(x, rotation=rotation), cuquant._backends.run
    monkeypatch.setattr(cuquant._backends, "run", lambda op, *rest: ran.append(op) or run(op, *rest))
    a @ w.T
    assert [type(op).__name__ for op in ran] == expected
    assert ran[-1].b.transform is None


def test_dead_rows_reach_no_live_one(anywhere):
    x, counts = normal((2, 6, 128)), np.int32([6, 2])
    x[1, 2:] = np.nan
    q, w = placed(anywhere, quantize(x, masked_m=counts)), operand(anywhere, (6, 128), "fp8")
    assert_product(to_numpy(q @ w.T)[1, :2], quantize(x[1, :2]), w.T)
    assert_close(exact(w) @ exact(q).mT, w @ q.mT, verbose=False)


@pytest.mark.parametrize("scheme", ["fp8", "fp8_row", "nvfp4", None])
def test_nothing_to_sum_gives_the_bias(anywhere, scheme):
    a, b = operand(anywhere, (3, 0), scheme), operand(anywhere, (2, 0), scheme)
    assert_same_bits(np.array([[1, 2]] * 3, BF16), matmul(a, b.T, bias=anywhere.put(np.float32([1, 2]))))


def test_the_bias_is_added_before_the_one_rounding(anywhere):
    q = placed(anywhere, cuquant.Quantized(np.int8([[16, 1]]), np.float32([[1]]), "int8_row", dtype=BF16))
    assert to_numpy(matmul(q, q.T, bias=anywhere.put(np.float32([-256])))).item() == 1


X, W = quantize(normal((4, 256))), quantize(normal((8, 256)), "fp8_block")
SQUARE, STACK, COUNTS = normal((256, 256)), quantize(normal((2, 8, 256))), np.int32([1, 3])


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (X, W, {}, ValueError, "got 256 and 8"),
        (normal((2, 4, 256)), normal((3, 256, 8)), {}, ValueError, "must broadcast"),
        (np.float32(2), W, {}, ValueError, "at least one axis"),
        (X, [[1.0]], {}, TypeError, "b must be a NumPy"),
        (None, W, {}, TypeError, "a must be a NumPy"),
        (X, np.ones((256, 8), np.int8), {}, TypeError, "b must be float16"),
        (X, W.T, {"dtype": np.int32}, TypeError, "dtype must be float16"),
        (X, W.T, {"bias": normal((4, 8))}, ValueError, r"bias must have shape \(8,\)"),
        (X, W.T, {"bias": np.arange(8)}, TypeError, "bias must be float16"),
        (X, W.T, {"bias": 1.0}, TypeError, "bias must be a NumPy"),
        (X, W.T, {"out": normal((8, 4))}, ValueError, r"out must have shape \(4, 8\)"),
        (X, W.T, {"out": normal((4, 8), np.float32)}, TypeError, "out must have dtype bfloat16"),
        (X, W.T, {"out": X}, TypeError, "out must be a NumPy"),
        (SQUARE, quantize(SQUARE).T, {"out": SQUARE}, ValueError, "out must not share memory with a"),
        (X, STACK.mT, {"group_sizes": COUNTS, "masked_m": COUNTS}, ValueError, "not both"),
        (X, STACK.mT, {"group_sizes": [1, 3]}, TypeError, "group_sizes must be a NumPy"),
        (X, STACK.mT, {"group_sizes": np.ones(2)}, TypeError, "group_sizes must be int32 or int64"),
        (X, STACK.mT, {"group_sizes": COUNTS[:1]}, ValueError, r"group_sizes must have shape \(2,\)"),
        (X, W.T, {"group_sizes": COUNTS}, ValueError, r"b of \(experts, K, N\)"),
        (X, STACK.mT, {"group_sizes": COUNTS, "bias": normal((3, 8))}, ValueError, r"\(8,\) or \(2, 8\)"),
        (X, STACK.mT, {"group_sizes": COUNTS, "out": normal((2, 4, 8))}, ValueError, r"shape \(4, 8\)"),
        (
            quantize(normal((2, 4, 256)), masked_m=COUNTS)[0],
            STACK.mT,
            {"group_sizes": COUNTS},
            ValueError,
            "no masked_m",
        ),
        (STACK, STACK.mT, {"masked_m": np.ones(2)}, TypeError, "masked_m must be int32 or int64"),
        (STACK, STACK.mT, {"masked_m": COUNTS[:1]}, ValueError, r"masked_m must have shape \(2,\)"),
        (X, STACK.mT, {"masked_m": COUNTS}, ValueError, "masked_m needs an array of"),
    ],
)
def test_bad_arguments_are_named(a, b, options, error, message):
    with pytest.raises(error, match=message):
        matmul(a, b, **options)


def test_operands_must_be_in_one_place():
    with pytest.raises(ValueError, match="b must be where a is"):
        targets.get("jax").put(normal((4, 256))) @ W.T
