"""Rounding with error feedback. Arrays are (columns, rows), which is a weight transposed."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._formats.elements import Element
from .._formats.schemes import Scheme, element_of
from .._formats.search import Factors
from .._spec import Array
from . import elements
from .floats import magnitude_bits
from .scale_rules import Scaling, scaling_for

_ONE = np.float32(1)


class Grid(NamedTuple):
    """A value is ``(code - zero_point) * step``. Each array has a first axis for the columns."""

    steps: Array
    inverses: Array
    zero_points: Array | None


def rounded_in_turn(
    xp: Any, values: Array, factor: Array, element: Element, grid: Grid, previous: Array | None = None
) -> tuple[Array, Array]:
    """Round each column less what it owes for the earlier ones, and return the errors and the codes.

    `values` broadcasts against the grid, whose columns are vectors. The codes are one to a byte. If the
    columns have `previous` rounded values, their errors are how far they move from those.
    """

    def round_column(column: Any, owed: Array) -> tuple[Array, Array]:
        zero_points = None if grid.zero_points is None else grid.zero_points[column]
        value = values[column] - owed.reshape(grid.steps.shape[1:])
        scaled = value * grid.inverses[column]
        codes = elements.encode(xp, scaled, element, zero_points=zero_points, singly=True)
        rounded = elements.decode_singly(xp, codes, element, zero_points) * grid.steps[column]
        error = (value - rounded) / factor[column, column] if previous is None else rounded - previous[column]
        return error, codes.view(np.uint8)

    return _substituted(xp, factor, round_column, grid.steps.shape)


def _substituted(
    xp: Any, factor: Array, step: Callable[[Any, Array], tuple[Array, Array]], shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Stack the results of `step`, which gets a row of `factor` times the errors that it gave before."""
    errors, codes = xp.zeros(shape, np.float32), xp.zeros(shape, np.uint8)
    if xp is np:
        flat = errors.reshape(len(errors), -1)
        for column in range(len(errors)):
            errors[column], codes[column] = step(column, factor[column, :column] @ flat[:column])
        return errors, codes

    def body(column: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        errors, codes = state
        error, code = step(column, xp.tensordot(factor[column], errors, 1))  # the later errors are still 0
        return errors.at[column].set(error), codes.at[column].set(code)

    results: tuple[Array, Array] = sys.modules["jax"].lax.fori_loop(0, shape[0], body, (errors, codes))
    return results


def best_of_trials(
    xp: Any, values: Array, factor: Array, scheme: Scheme, factors: Factors, tensor_scale: Array | None
) -> tuple[Array, ...]:
    """Round one block with each candidate scale. Give the best errors, codes, scales and any zero points."""
    scaling = _candidates(xp, values, scheme, factors, tensor_scale)
    steps = scaling.scales.astype(np.float32) * (_ONE if tensor_scale is None else tensor_scale)

    def for_each_column(array: Array | None) -> Array:
        return None if array is None else xp.broadcast_to(array, (len(values), *array.shape))

    grid = Grid(*map(for_each_column, (steps, scaling.inverses, scaling.zero_points)))
    errors, codes = rounded_in_turn(xp, values, factor, element_of(scheme), grid)

    # Losses count in the plain rule's steps, whose squares stay within float32. As bits, NaN is the largest.
    in_steps = errors * scaling.inverses[0]
    best = magnitude_bits(xp.einsum("ctr,ctr->tr", in_steps, in_steps)).argmin(0)
    rows = xp.arange(values.shape[1])
    of_blocks = [each[None, best, rows] for each in (scaling.scales, scaling.zero_points) if each is not None]
    return errors[:, best, rows], codes[:, best, rows], *of_blocks


def _candidates(
    xp: Any, values: Array, scheme: Scheme, factors: Factors, tensor_scale: Array | None
) -> Scaling:
    """Of shape (trials, rows)."""
    magnitudes, is_below = magnitude_bits(values), xp.signbit(values)
    above, below = (xp.where(side, magnitudes, 0).max(0) for side in (~is_below, is_below))
    sides = xp.stack([above, below] if element_of(scheme).has_zero_point else [xp.maximum(above, below)])
    multiples = np.array(factors.values, np.float32)[:, None]
    scaling = scaling_for(xp, sides.view(np.float32)[:, None] * multiples, scheme, 0, tensor_scale)
    if scheme.element != "int4":
        return scaling
    # int4 has a code more below 0, which a negative scale gives to a largest value that is above.
    scales, inverses = (xp.where(above > below, -each, each) for each in (scaling.scales, scaling.inverses))
    return Scaling(scales, inverses)
