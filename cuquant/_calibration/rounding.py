"""From a weight and the statistics of its inputs to codes and scales."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .. import _backends
from .._api.quantize import dequantize, quantize
from .._api.quantized import Quantized
from .._formats.dtypes import FLOAT32
from .._formats.schemes import Scheme, as_scheme, element_of, factors_of, rule_of
from .._formats.search import Factors
from .._integers import ceil_div
from .._ops import Feedback
from .._ops.cast.feedback import MOST_COLUMNS
from .._reference import casts, elements
from .._reference.scale_rules import tensor_scale_for
from .._spec import Array
from .factors import Factored, factored
from .libraries import linear_algebra_on
from .statistics import Statistics

# Rounds the values of the columns in a slice, given their part of the factor. Its first result is the errors.
RoundColumns: TypeAlias = Callable[[slice, Array, Array], Sequence[Array]]

# With the plain scale these are sixteen, which is half a warp. Twice as many gain under 0.1 dB.
_TRIALS = {
    "e2m1": Factors(51 / 64, 4 / 64, 15),
    "int4": Factors(97 / 128, 3 / 128, 15),
    "uint4": Factors(99 / 128, 2 / 128, 15),
}
_TENSOR_SCALE_ROOM = 2  # for the trials above the plain scale, in the block that has the largest value
_REVISIONS = 2  # the first gains about 0.15 dB, the second 0.04, and a third less again
_SMALLEST_STEP = np.finfo(np.float32).tiny  # whose inverse is finite


def checked_scheme(scheme: str | Scheme) -> Scheme:
    checked = as_scheme(scheme)
    if element_of(checked).per_byte == 1 and not _is_one_row_high(checked):
        raise ValueError(
            "scheme must have 4 bits, or blocks that are one row high as 'fp8_row' and 'int8_row' have, "
            f"to be calibrated, got {scheme!r}"
        )
    return checked


def rounded(weight: Array, scheme: Scheme, statistics: Statistics) -> Quantized:
    """Calibrate a float32 weight. With no inputs to go by, the weight's own error is what a search lowers."""
    if not (statistics.rows and weight.size):
        return _nearest(weight, scheme)
    block_width = _width_for_trials(scheme)
    with linear_algebra_on(weight) as xp:
        inputs = factored(xp, statistics, block_width or 1)
        target = _refitted(xp, weight.T[inputs.order], inputs, statistics)
        # What cannot be refused while JAX traces it shows as NaN scales.
        target = xp.where(xp.isfinite(inputs.factor.sum()), target, np.float32(np.nan))
        if block_width:
            q = _with_trials(xp, target, inputs, scheme, block_width)
        else:
            q = _nearest(_in_place_again(xp, target, inputs.order), scheme)
            q = _with_new_codes(xp, q, target, inputs.factor, inputs.order)
        return _revised(xp, q, target, inputs)


def _is_one_row_high(scheme: Scheme) -> bool:
    return scheme.block is not None and scheme.block[0] == 1


def _width_for_trials(scheme: Scheme) -> int | None:
    """The width of the blocks, if the kernel can try scales for them. At 8 bits that would gain nothing."""
    height, width = scheme.block or (None, None)
    is_narrow = width is not None and 1 < width <= MOST_COLUMNS
    return width if height == 1 and is_narrow and scheme.element in _TRIALS else None


def _nearest(weight: Array, scheme: Scheme) -> Quantized:
    return quantize(weight, scheme, search=element_of(scheme).search is not None)


def _refitted(xp: Any, columns: Array, inputs: Factored, statistics: Statistics) -> Array:
    """Move the weight towards the one that makes up for the shortfall, by least squares.

    Much of that move only fits the noise of the samples. What the two halves of them agree on does not, so
    their agreement is the share of the move that is made.
    """
    if len(statistics.shortfalls) < 2:
        return columns
    first, second = (
        inputs.factor.T @ (half.T[inputs.order] / inputs.mean_energy)
        for half in statistics.shortfalls.values()
    )
    whole = first + second
    agreement = 4 * (first * second).sum() / xp.maximum((whole * whole).sum(), np.finfo(np.float32).tiny)
    return columns + xp.maximum(agreement, 0) * (inputs.factor @ whole)


def _with_trials(xp: Any, target: Array, inputs: Factored, scheme: Scheme, block_width: int) -> Quantized:
    """Choose each block's scale when its turn comes, by rounding it with every candidate."""
    rule, backend = rule_of(scheme), _backends.backend_of(target, "weight")
    operation = Feedback(scheme, factors_of(scheme) if rule.powers_of_two else _TRIALS[scheme.element])
    shared = {}
    if rule.two_levels:
        amax = xp.minimum(_TENSOR_SCALE_ROOM * abs(target).max(), np.finfo(np.float32).max)
        shared["tensor_scale"] = xp.asarray(tensor_scale_for(xp, amax, scheme))
    bits = np.dtype(f"u{rule.dtype.itemsize}")  # as which the scales are moved, since CuPy joins no float8

    def round_block(columns: slice, values: Array, factor: Array) -> Sequence[Array]:
        operands = {"values": values, "factor": factor, **shared}
        errors, codes, scales, *zero_points = _backends.run(operation, operands)
        return errors, codes, backend.typed(scales, bits), *zero_points

    _, codes, *of_blocks = _by_halves(xp, target, inputs.factor, 0, block_width, round_block)
    blocks = inputs.order[::block_width] // block_width
    scale_bits, *zero_points = (_in_place_again(xp, each, blocks) for each in of_blocks)
    return Quantized(
        _stored_codes(xp, codes, inputs.order, scheme),
        backend.typed(scale_bits, rule.dtype),
        scheme,
        zero_points=zero_points[0] if zero_points else None,
        width=len(target),
        **shared,
    )


def _revised(xp: Any, q: Quantized, target: Array, inputs: Factored) -> Quantized:
    """Give each column in turn the codes that are best now that all the others have theirs."""
    couplings = inputs.gram / xp.diagonal(inputs.gram)[:, None]
    for _ in range(_REVISIONS):
        previous = dequantize(q).T[inputs.order]
        best = previous + couplings @ (target - previous)  # for each column, if no other moved
        q = _with_new_codes(xp, q, best, couplings, inputs.order, previous=previous)
    return q


def _with_new_codes(
    xp: Any, q: Quantized, values: Array, factor: Array, order: Array, **given: Array
) -> Quantized:
    """Round columns under the scales of `q`. `given` has any more of `Feedback`'s inputs for each value."""

    def for_each_value(of_blocks: Array) -> Array:
        return xp.broadcast_to(casts.spread(xp, of_blocks, q.scheme.block, q.shape), q.shape).T[order]

    steps = q.scales.astype(FLOAT32) * (1 if q.tensor_scale is None else q.tensor_scale)
    given["given_steps"] = for_each_value(xp.where(abs(steps) < _SMALLEST_STEP, _SMALLEST_STEP, steps))
    if q.zero_points is not None:
        given["given_zeros"] = for_each_value(q.zero_points.astype(FLOAT32))
    operation = Feedback(q.scheme, None)

    def round_columns(columns: slice, values: Array, factor: Array) -> Sequence[Array]:
        own = {name: array[columns] for name, array in given.items()}
        return _backends.run(operation, {"values": values, "factor": factor, **own})

    _, codes = _by_halves(xp, values, factor, 0, MOST_COLUMNS, round_columns)
    return Quantized(
        _stored_codes(xp, codes, order, q.scheme),
        q.scales,
        q.scheme,
        tensor_scale=q.tensor_scale,
        zero_points=q.zero_points,
        width=len(values),
    )


def _by_halves(
    xp: Any, values: Array, factor: Array, start: int, width: int, round_columns: RoundColumns
) -> Sequence[Array]:
    """Round the columns from `start` on, `width` at a time. Halving leaves the work to large products."""
    end = start + len(values)
    if len(values) <= width:
        return round_columns(slice(start, end), values, factor[start:end, start:end])
    half = ceil_div(len(values), 2 * width) * width
    first = _by_halves(xp, values[:half], factor, start, width, round_columns)
    owed = factor[start + half : end, start : start + half] @ first[0]
    second = _by_halves(xp, values[half:] - owed, factor, start + half, width, round_columns)
    return [xp.concatenate(pair) for pair in zip(first, second, strict=True)]


def _in_place_again(xp: Any, columns: Array, order: Array) -> Array:
    """From columns in this order to the matrix that has them."""
    return columns[xp.argsort(order)].T.copy()


def _stored_codes(xp: Any, codes: Array, order: Array, scheme: Scheme) -> Array:
    element, matrix = element_of(scheme), _in_place_again(xp, codes, order)
    if element.per_byte == 2:
        return elements.paired(xp, matrix)
    return _backends.backend_of(matrix, "weight").typed(matrix, element.dtype)
