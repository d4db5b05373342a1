"""Comparing two quantized arrays, block by block."""

from typing import Any

import numpy as np

from .._api import scales
from .._api.fields import per_matrix, stored_shape
from .._api.quantized import Quantized
from .._formats.dtypes import FLOAT32
from .._formats.schemes import element_of, rule_of
from .._reference import casts, elements
from .._spec import Array
from ._compare import most_steps_apart

_SHOWN = 5


def assert_quantized_equal(ref: Quantized, tri: Quantized, *, exact: bool = True) -> None:
    """Check that two quantized arrays have the same scales and codes, whatever their layouts and devices.

    Padding does not count, nor rows beyond `masked_m`, nor the codes of a block whose scale is NaN in both.
    A zero has no sign.

    Parameters
    ----------
    ref, tri : Quantized
        The expected and the actual one. Wrap a kernel's own output as ``Quantized(codes, scales, scheme)``.
    exact : bool
        With False, scales may be neighbours in their format, and a few codes may be one step apart, as in
        `assert_all_close_or_tiny_diff`. Unless scales are any float32, all the codes under such a scale
        count among those few.

    Examples
    --------
    >>> ref, tri = (cuquant.quantize(np.ones((2, 256), np.float32)) for _ in range(2))
    >>> tri.codes[1, 200] = 416
    >>> cuquant.testing.assert_quantized_equal(ref, tri)
    Traceback (most recent call last):
    AssertionError: codes differ in 1 of 4 blocks
      block [1, 1]: at [1, 200], expected 448.0, got 416.0
    """
    __tracebackhide__ = True
    for name, q in ("ref", ref), ("tri", tri):
        if not isinstance(q, Quantized):
            raise TypeError(f"{name} must be a Quantized, got {type(q).__name__}")
    ref, tri = (q.to(np).with_layout("row") for q in (ref, tri))
    for name, want in _facts(ref).items():
        if want != (got := _facts(tri)[name]):
            raise AssertionError(f"expected {name} {want}, got {got}")
    live = _live(ref, tri)
    if ref.tensor_scale is not None:
        want, got = (per_matrix(q.tensor_scale, q.codes) for q in (ref, tri))
        if (_steps(want, got) > (not exact)).any():
            raise AssertionError(f"expected tensor_scale {ref.tensor_scale}, got {tri.tensor_scale}")

    with np.errstate(all="ignore"):  # dead rows hold anything
        want, got = (_spread(q, q.scales) for q in (ref, tri))
        apart = _steps(want, got)
        _refuse(ref, live & (apart > (not exact)), "scales differ", want, got)
        live = live & ~np.isnan(want.astype(np.float32))
        zeros = [None if q.zero_points is None else _spread(q, q.zero_points) for q in (ref, tri)]
        if ref.zero_points is not None:
            _refuse(ref, live & (_steps(*zeros) > (not exact)), "zero points differ", *zeros)
        codes = [_values(q, q.codes, zero) for q, zero in zip((ref, tri), zeros, strict=True)]
        # A coarse scale moves every code when it rounds the other way, so the values are rounded again.
        moved = live & (apart > 0) & (want.dtype != FLOAT32 or rule_of(ref.scheme).powers_of_two)
        again = elements.encode(
            np,
            codes[0] * (want.astype(np.float32) / got.astype(np.float32)),
            element_of(ref.scheme),
            None,
            zeros[1],
        )
        codes[0] = np.where(moved, _values(tri, again, zeros[1]), codes[0])
        _compare_codes(ref, codes[0], codes[1], live, moved, exact)


def _compare_codes(q: Quantized, want: Array, got: Array, live: Array, moved: Array, exact: bool) -> None:
    __tracebackhide__ = True
    differ = live & (want != got) & ~(np.isnan(want) & np.isnan(got))
    if exact:
        return _refuse(q, differ, "codes differ", want, got)
    _refuse(q, differ & ~np.isfinite(want + got), "NaN or infinity is on one side only", want, got)
    element = element_of(q.scheme)
    grid = np.unique(np.arange(256, dtype=np.uint8).view(element.type).astype(np.float32))
    steps = abs(want - got if element.is_integer else grid.searchsorted(want) - grid.searchsorted(got))
    # Under the smaller of two MX scales, a block's largest value may have been clipped.
    _refuse(q, differ & (steps > 1 + moved), "codes are 2 or more steps apart", want, got)
    count = int(live.sum())
    if (share := np.count_nonzero(differ | moved) / max(count, 1)) >= (limit := most_steps_apart(count)):
        _refuse(
            q,
            differ | moved,
            f"{share:.2%} of the codes (must be under {limit:.1%}) are a step apart",
            want,
            got,
        )


def _facts(q: Quantized) -> dict[str, Any]:
    return {"scheme": q.scheme, "shape": q.shape, "axis": q.axis % q.ndim, "rotation": q.rotation}


def _live(ref: Quantized, tri: Quantized) -> Array:
    """Of each value. One of the two may lack the counts."""
    __tracebackhide__ = True
    shape = stored_shape(ref)
    counts = [q.masked_m.clip(0, shape[-2]) for q in (ref, tri) if q.masked_m is not None]
    if not counts:
        return np.ones(shape, bool)
    if (counts[0] != counts[-1]).any():
        raise AssertionError(f"expected masked_m {ref.masked_m}, got {tri.masked_m}")
    return np.broadcast_to(np.arange(shape[-2])[:, None] < counts[0][..., None, None], shape)


def _spread(q: Quantized, array: Array) -> Array:
    """From one for each block to one for each value."""
    shape = stored_shape(q)
    if q.scheme.block is None and q.ndim > 1:
        array = per_matrix(array, q.codes)[..., None, None]
    return np.broadcast_to(casts.spread(np, array, q.scheme.block, shape), shape)


def _values(q: Quantized, codes: Array, zero_points: Array | None) -> Array:
    return elements.decode(np, codes, element_of(q.scheme), stored_shape(q)[-1], zero_points)


def _steps(a: Array, b: Array) -> Array:
    """Between scales or zero points, which order as their bits do. A NaN is far from every number."""
    a, b = (
        np.where(np.isnan(x.astype(np.float32)), -9, x.view(f"u{x.itemsize}").astype(np.int64))
        for x in (a, b)
    )
    return abs(a - b)


def _refuse(q: Quantized, wrong: Array, problem: str, want: Any, got: Any) -> None:
    """Names the first blocks that have a wrong value, by their places among the scales."""
    __tracebackhide__ = True
    if not wrong.any():
        return
    places, sides = (
        np.argwhere(wrong),
        [side or n for side, n in zip(scales.block_sides(q), wrong.shape, strict=True)],
    )
    blocks, firsts = np.unique((places // sides)[:, : q.scales.ndim], axis=0, return_index=True)
    lines = [f"{problem} in {len(blocks)} of {q.scales.size} blocks"]
    for block, place in zip(blocks[:_SHOWN].tolist(), places[firsts].tolist(), strict=False):
        values = (float(each[tuple(place)]) for each in (want, got))
        lines.append("  block {}: at {}, expected {}, got {}".format(block, place, *values))
    raise AssertionError("\n".join(lines))
