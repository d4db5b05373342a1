"""A product of activations and a weight, and how its operands become those of `matmul`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from .._spec import Array, Shape
from . import _factors as factors
from ._factors import Axis, Factor, Whole
from ._views import View, is_float, is_view


class Use(NamedTuple):
    """A `dot_general` or a `ragged_dot`. Each pair of axes has those of `x`, and then the weight's."""

    x: Array
    weight: View
    summed: tuple[Shape, Shape]
    batch: tuple[Shape, Shape]
    weight_is_lhs: bool
    result: Any  # its type
    group_sizes: Array | None = None
    group_axis: int | None = None  # of the weight

    @property
    def inputs(self) -> Axis:
        """The factors of the weight that are summed."""
        return self._factors_of(self.summed[1])

    @property
    def outputs(self) -> Axis:
        """Those that reach the result, and that `x` does not have."""
        others = *self.summed[1], *self.stack_axes
        return self._factors_of([axis for axis in range(len(self.weight.axes)) if axis not in others])

    @property
    def stack_axes(self) -> Shape:
        """The axes of the weight along which different activations meet different matrices."""
        return self.batch[1] if self.group_axis is None else (self.group_axis,)

    def _factors_of(self, axes: Sequence[int]) -> Axis:
        return factors.joined(self.weight.axes[axis] for axis in axes)

    def fits_source(self) -> bool:
        """Whether the weight's source is a stack of (out, in) matrices for this product."""
        view, rank = self.weight, self.weight.source.ndim
        if rank < 2 or len(view.stack_indices()) != len(view.indices):
            return False
        if factors.length(self.inputs) != view.source.shape[-1]:
            return False
        summed, kept, stacked = (
            {factor.axis for factor in each}
            for each in (self.inputs, self.outputs, self._factors_of(self.stack_axes))
        )
        if summed != {rank - 1} or rank - 2 in stacked or stacked & kept:
            return False
        groups = self._factors_of(self.stack_axes)
        return self.group_sizes is None or (kept <= {rank - 2} and groups == factors.in_source_order(groups))

    def _stack(self) -> list[int]:
        """The leading axes of the source that no index has taken."""
        taken = self.weight.stack_indices()
        return [axis for axis in range(self.weight.source.ndim - 2) if axis not in taken]

    def _rows(self) -> list[Whole]:
        """The axes that `x` alone has."""
        others = *self.summed[0], *self.batch[0]
        return [Whole(axis, size) for axis, size in enumerate(self.x.shape) if axis not in others]

    def rows_of_x(self) -> Array:
        """`x` as ``(*stack, rows, in)``. Beside one matrix, the rows keep their axes and sharding."""
        rows, batch = self._rows(), self._factors_of(self.batch[1])
        parts_of: dict[int, Sequence[Factor | Whole]] = {row.number: [row] for row in rows}
        for own_axes, weight_axes in self.summed, self.batch:
            parts_of |= {
                own: self.weight.axes[other] for own, other in zip(own_axes, weight_axes, strict=True)
            }
        parts = [part for axis in range(self.x.ndim) for part in parts_of[axis]]

        leading: list[Sequence[Factor | Whole]] = [[row] for row in rows] or [[]]
        if self._stack() and self.group_sizes is None:
            stack = [factors.in_source_order(f for f in batch if f.axis == axis) for axis in self._stack()]
            leading = [*stack, rows]
        return factors.regrouped(self.x, parts, [*leading, factors.in_source_order(self.inputs)])

    def as_result(self, y: Array) -> Array:
        """From ``rows_of_x() @ matrices.mT`` to the axes that the primitive gives."""
        rows, batch, rank = self._rows(), self._factors_of(self.batch[1]), self.weight.source.ndim
        stored = factors.in_source_order((*batch, *self.outputs))
        stack, columns = ([f for f in stored if (f.axis == rank - 2) == is_last] for is_last in (False, True))
        free: list[Factor | Whole] = [*self.outputs, *rows] if self.weight_is_lhs else [*rows, *self.outputs]
        in_order = factors.regrouped(y, [*stack, *rows, *columns], [[part] for part in (*batch, *free)])
        return in_order.reshape(self.result.shape)


def use_in(equation: Any, operands: Sequence[Any]) -> Use | None:
    """What an equation does with a weight, if it multiplies that by activations."""
    name = equation.primitive.name
    if name not in ("dot_general", "ragged_dot_general"):
        return None
    (lhs, rhs, *others), result = operands, equation.outvars[0].aval
    dtypes = [atom.aval.dtype for atom in (*equation.invars[:2], *equation.outvars)]
    if is_view(lhs) == is_view(rhs) or not all(map(is_float, dtypes)):
        return None
    if name == "dot_general":
        summed, batch = equation.params["dimension_numbers"]
        if is_view(lhs):
            return Use(jnp.asarray(rhs), lhs, summed[::-1], batch[::-1], True, result)
        return Use(jnp.asarray(lhs), rhs, summed, batch, False, result)

    numbers = equation.params["ragged_dot_dimension_numbers"]
    (summed, batch), groups = numbers.dot_dimension_numbers, numbers.rhs_group_dimensions
    has_rows_in_groups = is_view(rhs) and len(groups) == 1 and tuple(numbers.lhs_ragged_dimensions) == (0,)
    if not has_rows_in_groups or lhs.ndim != len(summed[0]) + 1 or batch[0]:
        return None
    if equation.params["group_offset"] is not None:
        return None
    return Use(jnp.asarray(lhs), rhs, summed, batch, False, result, jnp.asarray(others[0]), groups[0])
