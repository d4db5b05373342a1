"""The comparisons of cuquant.testing."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from cuquant.testing import assert_all_close_or_tiny_diff, assert_close, assert_equal

from ..support.checks import BF16, E4M3

ONES = np.ones((100, 100), np.float32)
CODES = [np.dtype(np.int8), E4M3, np.dtype(ml_dtypes.float8_e5m2), np.dtype(ml_dtypes.float8_e4m3fnuz)]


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


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4])
def test_a_reference_is_rounded_to_one_byte_integers(dtype):
    ref, rounded = np.float32([0.5, 0.6, 1.5, 2.5, 2.9, 6.4]), np.array([0, 1, 2, 2, 3, 6])
    for sign in [1] if dtype is np.uint8 else [1, -1]:
        assert_close(sign * ref, (sign * rounded).astype(dtype), maxtol=0, rmstol=0)
        with pytest.raises(AssertionError, match="at 3 of 6 elements"):
            assert_close(sign * ref, np.trunc(sign * ref).astype(dtype))


def test_a_tolerance_of_zero_is_not_the_default():
    with pytest.raises(AssertionError, match=r"\(limit 0\).*over 0 at 1 of"):
        assert_close(ONES, with_value(1.0001), maxtol=0)


def test_wider_tolerances_pass_and_verbose_prints_both_figures(capsys):
    assert_close(ONES, ONES * 1.1, maxtol=0.2, rmstol=0.15, description="sum")
    assert capsys.readouterr().out == (
        "sum: max relative error 0.1 (limit 0.2), RMS relative error 0.1 (limit 0.15)\n"
    )


def test_the_worst_mismatches_come_first_and_few_are_shown():
    tri = ONES.copy()
    tri[40:60, 99] = 2 + np.arange(20)
    with pytest.raises(AssertionError) as failure:
        assert_close(ONES, tri)
    head, *lines = str(failure.value).splitlines()
    assert head.endswith("at 20 of 10000 elements, all within [40:60, 99:100]")
    assert lines == [
        f"  [{row}, 99]: expected 1.0, got {row - 38}.0 (relative error {row - 39})"
        for row in range(59, 49, -1)
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"maxtol": "logits"}, TypeError, "maxtol must be a number or None, got 'logits'"),
        ({"rmstol": -1}, ValueError, "rmstol must be at least 0, got -1"),
        ({"maxtol": np.nan}, ValueError, "maxtol must be at least 0, got nan"),
    ],
)
def test_bad_tolerances(options, error, message):
    with pytest.raises(error, match=message):
        assert_close(ONES, ONES, **options)


@pytest.mark.parametrize("check", [assert_close, assert_equal])
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, ml_dtypes.float8_e5m2])
def test_a_signalling_nan_is_reported_like_any_other(check, dtype):
    tri = with_value(np.inf).astype(dtype)
    tri.view(f"u{tri.itemsize}")[3, 7] += 1
    with pytest.raises(AssertionError, match=r"\[3, 7\]: expected 1.0, got nan"):
        check(ONES, tri)


@pytest.mark.parametrize("check", [assert_close, assert_equal])
def test_scalars_and_swapped_bytes(check):
    check(ONES, ONES.astype(">f4"))
    check(ONES, ONES.astype(BF16).byteswap().view(BF16.newbyteorder()))
    with pytest.raises(AssertionError, match=r"1 of 1 elements\n  \[\]: expected 1.0, got 2.0"):
        check(np.float32(1), np.array(2.0))


def test_equal(anywhere):
    assert_equal(anywhere.put(ONES.astype(E4M3)), anywhere.put(ONES.astype(BF16)))
    assert_equal(1, anywhere.put(ONES))
    assert_equal(anywhere.put(ONES), 1)
    assert_equal((1, "a"), (1, "a"))


@pytest.mark.parametrize(
    ("ref", "tri", "message"),
    [
        (
            ONES,
            with_value(2),
            r"1 of 10000 elements, all within \[3:4, 7:8\]\n  \[3, 7\]: expected 1.0, got 2.0",
        ),
        (with_value(np.nan), with_value(np.nan), r"\[3, 7\]: expected nan, got nan"),
        (ONES[0], ONES, r"expected shape \(100,\), got \(100, 100\)"),
        (2, ONES, "10000 of 10000"),
        (0.1, ONES / 10, "expected 0.1, got 0.10000000149"),
        (np.array([2**62]), np.array([2**62 + 1]), f"expected {2**62}, got {2**62 + 1}"),
    ],
)
def test_not_equal(anywhere, ref, tri, message):
    with pytest.raises(AssertionError, match=message):
        assert_equal(ref, anywhere.put(tri))


def test_other_objects_that_differ():
    with pytest.raises(AssertionError, match="expected 'a', got 'b'"):
        assert_equal("a", "b")


def stepped(codes, count, steps=1):
    codes = codes.copy()
    codes.view(np.uint8)[:count] += steps
    return codes


@pytest.mark.parametrize("dtype", CODES, ids=str)
@pytest.mark.parametrize(
    ("size", "most", "limit"), [(10_000, 49, "0.5"), (4097, 20, "0.5"), (4096, 163, "4.0"), (100, 3, "4.0")]
)
def test_how_many_codes_may_be_one_step_apart(anywhere, dtype, size, most, limit):
    a = np.full(size, -10, dtype)
    assert_all_close_or_tiny_diff(anywhere.put(a), anywhere.put(stepped(a, most)))
    with pytest.raises(AssertionError, match=rf"under {limit}%.* one step apart at {most + 1} of {size}"):
        assert_all_close_or_tiny_diff(anywhere.put(a), anywhere.put(stepped(a, most + 1)))


@pytest.mark.parametrize("dtype", CODES, ids=str)
def test_one_code_two_steps_apart_or_of_the_other_sign(dtype):
    a = np.ones(10_000, np.uint8).view(dtype)  # the smallest positive value
    with pytest.raises(AssertionError, match=r"2 or more steps apart \(up to 2\) at 1 of .*\n  \[0\]"):
        assert_all_close_or_tiny_diff(a, stepped(a, 1, 2))
    flipped = a.copy()
    flipped[5] = -a[5]
    with pytest.raises(AssertionError, match=r"signs differ at 1 of .*\n  \[5\]: expected .*, got -"):
        assert_all_close_or_tiny_diff(a, flipped)


def test_the_ends_of_int8_are_not_neighbours():
    with pytest.raises(AssertionError, match=r"signs differ .*\n.*expected 127, got -128"):
        assert_all_close_or_tiny_diff(with_value(127).astype(np.int8), with_value(-128).astype(np.int8))


@pytest.mark.parametrize("dtype", CODES[:3], ids=str)
def test_a_zero_has_no_sign(dtype):
    zeros, below = np.zeros(1000, dtype), -np.ones(1, np.uint8).view(dtype)
    assert_all_close_or_tiny_diff(zeros, -zeros)
    assert_all_close_or_tiny_diff(zeros, np.concatenate([below, zeros[1:]]))
    assert_all_close_or_tiny_diff(zeros[:0], zeros[:0])


@pytest.mark.parametrize("dtype", CODES[1:3], ids=str)
def test_the_code_after_the_largest_is_not_one_step_away(dtype):
    a = np.full(1000, ml_dtypes.finfo(dtype).max, dtype)
    assert_all_close_or_tiny_diff(stepped(a, 1), stepped(a, 1))
    with pytest.raises(AssertionError, match=r"on one side only at 1 of .*\n.*got (nan|inf)"):
        assert_all_close_or_tiny_diff(a, stepped(a, 1))


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (ONES.astype(E4M3), ONES.astype(np.int8), AssertionError, "expected dtype float8_e4m3fn, got int8"),
        (ONES.astype(E4M3), ONES[0].astype(E4M3), AssertionError, r"shape \(100, 100\), got \(100,\)"),
        (ONES, ONES, TypeError, "FP8 or int8 codes .*assert_close.*got float32"),
        (ONES, [1], TypeError, "b must be an array.*got list"),
    ],
)
def test_codes_that_cannot_be_compared(a, b, error, message):
    with pytest.raises(error, match=message):
        assert_all_close_or_tiny_diff(a, b)


def test_checks_survive_python_o():
    code = """
import numpy as np, cuquant.testing as t
for check in t.assert_equal, t.assert_close, t.assert_all_close_or_tiny_diff:
    try:
        check(np.int8([1]), np.int8([9]))
    except AssertionError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-Oc", code], text=True)
    assert output.count("[0]: expected 1, got 9") == 3
