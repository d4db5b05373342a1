"""Comparisons. They raise AssertionError themselves, so that `python -O` cannot remove them."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import ml_dtypes
import numpy as np

from .._spec import Array
from ._arguments import is_array, on_host

_SHOWN = 10
_TINY = 1e-30
_FEW_CODES = 4096


def assert_equal(ref: Any, tri: Any) -> None:
    """Check that two arrays have the same shape and values, or that two other objects are equal.

    Parameters
    ----------
    ref, tri : array or object
        The expected and the actual value, on any device. One may be a scalar. NaN equals nothing.

    Examples
    --------
    >>> cuquant.testing.assert_equal(np.zeros(3), 0)
    """
    __tracebackhide__ = True
    if not (is_array(ref) or is_array(tri)):
        if not ref == tri:
            raise AssertionError(f"expected {ref!r}, got {tri!r}")
        return
    ref, tri = _host(ref), _host(tri)
    if ref.ndim and tri.ndim:
        _check_shapes(ref, tri, "")
    ref, tri = np.broadcast_arrays(_widened(ref), _widened(tri))
    _refuse(ref != tri, "values differ", ref, tri)


def assert_close(
    ref: Array,
    tri: Array,
    maxtol: float | None = None,
    rmstol: float | None = None,
    description: str = "--",
    verbose: bool = True,
) -> None:
    """Check the largest and the RMS relative error of `tri`.

    An element's error is relative to its own size in `ref` or to the RMS of `ref`, whichever is larger.
    Infinities must match in place and sign, and a NaN fails.

    Parameters
    ----------
    ref, tri : array
        The expected and the actual values, of one shape, on any device. If `tri` has one-byte elements,
        `ref` is first rounded to its dtype, with ties to even, and saturates. If `ref` has that dtype
        already, they must be equal.
    maxtol, rmstol : float, optional
        The bounds on the largest error (2e-2) and on the RMS error (4e-3).
    description : str
        Names the comparison in messages.
    verbose : bool
        Print both errors.

    Examples
    --------
    >>> cuquant.testing.assert_close(np.ones(4), np.full(4, 1.001), description="sum")
    sum: max relative error 0.001 (limit 0.02), RMS relative error 0.001 (limit 0.004)
    """
    __tracebackhide__ = True
    maxtol, rmstol = _tolerance(maxtol, "maxtol", 2e-2), _tolerance(rmstol, "rmstol", 4e-3)
    ref, tri, label = _host(ref), _host(tri), f"{description}: "
    _check_shapes(ref, tri, label)
    if ref.size == 0:
        return
    if tri.itemsize == 1:
        if ref.dtype == tri.dtype:
            return _refuse(_widened(ref) != _widened(tri), label + "one-byte values differ", ref, tri)
        _refuse(np.isnan(_widened(ref)), label + "NaN found", ref, tri)
        ref = _saturating_cast(ref, tri.dtype)

    with np.errstate(invalid="ignore"):  # memory that nothing wrote can hold a signalling NaN
        ref, tri = (a.astype(np.complex128 if a.dtype.kind == "c" else np.float64) for a in (ref, tri))
    _refuse(np.isnan(ref) | np.isnan(tri), label + "NaN found", ref, tri)
    infinite = np.isinf(ref) | np.isinf(tri)
    _refuse(infinite & (ref != tri), label + "infinities differ", ref, tri)

    with np.errstate(over="ignore"):
        error = _relative_error(np.where(infinite, 0, ref), np.where(infinite, 0, tri))
        largest, rms = error.max(), _rms(error)
    figures = (
        f"{label}max relative error {largest:.3g} (limit {maxtol:g}), "
        f"RMS relative error {rms:.3g} (limit {rmstol:g})"
    )
    if verbose:
        print(figures)
    if not (largest <= maxtol and rms <= rmstol):
        limit = maxtol if largest > maxtol else rmstol
        raise AssertionError(_report(~(error <= limit), f"{figures}; over {limit:g}", ref, tri, error))


def assert_all_close_or_tiny_diff(a: Array, b: Array) -> None:
    """Check that two quantizers' codes differ by no more than a rare rounding in the other direction.

    No code may have the opposite sign (a zero has none), be two or more steps away, or be NaN or infinite
    on one side only. Those one step apart must be under 0.5% of all, or under 4% of at most 4096.

    Parameters
    ----------
    a, b : array
        The expected and the actual codes, FP8 or int8, of one shape and dtype, on any device.

    Examples
    --------
    >>> a = np.full(100, 10, np.int8)
    >>> cuquant.testing.assert_all_close_or_tiny_diff(a, a + (np.arange(100) < 3))
    """
    __tracebackhide__ = True
    a, b = on_host(a, "a"), on_host(b, "b")
    if a.dtype != b.dtype:
        raise AssertionError(f"expected dtype {a.dtype}, got {b.dtype}")
    if a.dtype != np.int8 and not a.dtype.name.startswith("float8"):
        raise TypeError(f"a and b must be FP8 or int8 codes (for values, use assert_close), got {a.dtype}")
    _check_shapes(a, b, "")

    # Tables over the 256 codes. Both zeros get one rank, and so do all NaNs.
    values = np.arange(256, dtype=np.uint8).view(a.dtype).astype(np.float32)
    ranks = np.unique(values, return_inverse=True)[1].astype(np.int16)
    finite, signs = np.isfinite(values), np.sign(np.nan_to_num(values)).astype(np.int8)
    i, j = a.view(np.uint8), b.view(np.uint8)
    steps = np.abs(ranks[i] - ranks[j])
    if not steps.any():
        return
    _refuse((steps > 0) & ~(finite[i] & finite[j]), "NaN or infinity on one side only", a, b)
    _refuse(signs[i] * signs[j] < 0, "signs differ", a, b)
    _refuse(steps > 1, f"codes are 2 or more steps apart (up to {steps.max()})", a, b)
    share, limit = np.count_nonzero(steps) / a.size, most_steps_apart(a.size)
    if share >= limit:
        _refuse(steps > 0, f"{share:.2%} of the codes (must be under {limit:.1%}) are one step apart", a, b)


def most_steps_apart(count: int) -> float:
    """The share of so many codes that may have rounded the other way."""
    return 0.04 if count <= _FEW_CODES else 0.005


def _tolerance(value: Any, name: str, default: float) -> float:
    if value is None:
        return default
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number or None, got {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} must be at least 0, got {value}")
    return float(value)


def _relative_error(ref: Array, tri: Array) -> Array:
    peak = np.abs(ref).max() + _TINY
    ref, tri = ref / peak, tri / peak
    return np.abs(ref - tri) / np.maximum(_rms(ref) + _TINY, np.abs(ref))


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.abs(values) ** 2)))


def _host(value: Any) -> Array:
    return on_host(value, "value") if is_array(value) else np.asarray(value)


def _widened(array: Array) -> Array:
    """In a dtype that NumPy can compare with any other."""
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def _saturating_cast(array: Array, dtype: Any) -> Array:
    if dtype.kind == "b":
        return array.astype(dtype)
    values, is_integer = array.astype(np.float64), "int" in dtype.name
    info: Callable[[Any], Any] = ml_dtypes.iinfo if is_integer else ml_dtypes.finfo
    values = np.clip(values, float(info(dtype).min), float(info(dtype).max))
    return (np.rint(values) if is_integer else values).astype(dtype)  # astype alone truncates to integers


def _check_shapes(ref: Array, tri: Array, label: str) -> None:
    __tracebackhide__ = True
    if ref.shape != tri.shape:
        raise AssertionError(f"{label}expected shape {ref.shape}, got {tri.shape}")


def _refuse(wrong: Array, problem: str, ref: Array, tri: Array) -> None:
    __tracebackhide__ = True
    if wrong.any():
        raise AssertionError(_report(wrong, problem, ref, tri))


def _report(wrong: Array, problem: str, ref: Array, tri: Array, error: Array = None) -> str:
    """How many elements are wrong, the box that holds them, and the first or the worst of them."""
    places = np.argwhere(wrong)
    lines = [f"{problem} at {len(places)} of {wrong.size} elements"]
    if places.size:
        box = ", ".join(f"{low}:{high + 1}" for low, high in zip(places.min(0), places.max(0), strict=True))
        lines[0] += f", all within [{box}]"
    if error is not None:
        places = places[np.argsort(-error[wrong], kind="stable")]
    for place in map(tuple, places[:_SHOWN].tolist()):
        note = "" if error is None else f" (relative error {error[place]:.3g})"
        lines.append(f"  {list(place)}: expected {ref[place]}, got {tri[place]}{note}")
    return "\n".join(lines)
