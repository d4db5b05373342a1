"""The comparisons of cuquant.testing."""

import subprocess
import sys

import numpy as np
import pytest

from cuquant.testing import assert_close, assert_equal

from .checks import BF16, E4M3

ONES = np.ones((100, 100), np.float32)


def with_value(value, array=ONES):
    array = array.copy()
    array[3, 7] = value
    return array


@pytest.mark.parametrize(
    ("ref", "tri"),
    [
        (ONES, with_value(1.019, ONES * 1.003)),
        (ONES * 1e-20, (ONES * 1e-20).astype(BF16)),
        (with_value(0), with_value(0.019)),
        (with_value(-np.inf), with_value(-np.inf)),
        (ONES * 0, ONES * 0),
        (ONES[:0], ONES[:0]),
        (with_value(1000, ONES * 1.05), with_value(448).astype(E4M3)),
        (with_value(1000), with_value(127).astype(np.int8)),
    ],
)
def test_close(anywhere, ref, tri, capsys):
    assert_close(anywhere.put(ref), anywhere.put(tri), verbose=False)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("ref", "tri", "message"),
    [
        (
            ONES,
            with_value(1.03),
            r"max relative error 0.03 .* 1 of 10000.*\n  \[3, 7\]: expected 1.0, got 1.0",
        ),
        (ONES, ONES * 1.005, "RMS relative error 0.005 .* 10000 of 10000"),
        (ONES, with_value(np.nan), r"NaN found at 1 of 10000 elements, all within \[3:4, 7:8\]"),
        (with_value(np.nan), with_value(np.nan), "NaN found"),
        (with_value(np.nan), ONES.astype(np.int8), "NaN found"),
        (with_value(np.inf), with_value(-np.inf), "infinities differ"),
        (ONES, with_value(np.inf), "infinities differ"),
        (ONES * 0, with_value(1e-20, ONES * 0), "max relative error"),
        (ONES, ONES[None], r"expected shape \(100, 100\), got \(1, 100, 100\)"),
        ((ONES * 100).astype(np.int8), with_value(101, ONES * 100).astype(np.int8), "one-byte values differ"),
    ],
)
def test_not_close(anywhere, ref, tri, message):
    with pytest.raises(AssertionError, match=f"logits: .*{message}"):
        assert_close(anywhere.put(ref), anywhere.put(tri), description="logits")


def test_a_tolerance_of_zero_is_not_the_default():
    with pytest.raises(AssertionError):
        assert_close(ONES, with_value(1.0001), maxtol=0)


def test_equal(anywhere):
    assert_equal(anywhere.put(ONES.astype(E4M3)), anywhere.put(ONES.astype(BF16)))
    assert_equal(1, anywhere.put(ONES))
    assert_equal((1, "a"), (1, "a"))
    for ref, tri in (
        (ONES, with_value(2)),
        (with_value(np.nan), with_value(np.nan)),
        (ONES[0], ONES),
        (2, ONES),
    ):
        with pytest.raises(AssertionError):
            assert_equal(ref, anywhere.put(tri))
    with pytest.raises(AssertionError, match="expected 'a', got 'b'"):
        assert_equal("a", "b")


def test_checks_survive_python_o():
    code = "import cuquant.testing as t; t.assert_equal(1, 2)"
    assert (
        "AssertionError"
        in subprocess.run([sys.executable, "-Oc", code], capture_output=True, text=True).stderr
    )


def test_importing_brings_in_no_optional_package():
    code = "import sys, cuquant.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"cupy", "jax", "torch", "pytest", "hypothesis", "safetensors", "tqdm"} & set(loaded)
