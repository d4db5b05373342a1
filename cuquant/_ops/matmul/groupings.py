"""The ways in which a product's rows belong to experts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._reference import experts
from ..._spec import Array, Arrays, Shape, Spec, Specs
from ..base import Tracing
from ..common.masks import MASK

FIRST_ROW = "first_row"  # an input beside the group sizes, on a device that has only some of the experts

# BLAS shares even one row's product among its threads. Where the cores are busy, waiting for those threads
# takes many times as long as the product, so NumPy takes a dot product for each output instead.
_MOST_WEIGHTS_ON_ONE_THREAD = 1 << 22


class Grouping:
    """The dense product, in which every row is live and the leading axes broadcast."""

    counts = ""  # the name of the input that the kernel reads when it runs
    can_stack = True

    def __repr__(self) -> str:
        return type(self).__name__

    def check(self, counts: Spec | Array, a: Shape, b: Shape) -> None:
        """Check the counts, for operands that the caller gave in these shapes."""

    def batch(self, inputs: Specs, leading: Sequence[Shape]) -> Shape:
        """The leading axes of the result, given those of a, b and the bias."""
        return np.broadcast_shapes(*leading)

    def multiply(self, xp: Any, inputs: Arrays, a: Array, b: Array) -> Array:
        """The reference for ``a @ b.mT``."""
        if xp is np and a.shape[-2] == 1 and b.flags.c_contiguous and b.size <= _MOST_WEIGHTS_ON_ONE_THREAD:
            return np.vecdot(b, a)[..., None, :]
        return xp.matmul(a, b.mT)

    def bias_of_rows(self, xp: Any, inputs: Arrays, bias: Array, rows: int) -> Array:
        """What is added to the result. It is zero for the rows that are not live."""
        return bias[..., None, :]

    def tangent_of_bias(self, tracing: Tracing, inputs: Arrays, tangent: Array, rows: int) -> Array:
        return self.bias_of_rows(tracing.xp, inputs, tangent, rows)


class Masked(Grouping):
    """Each matrix of a has a count of live rows."""

    counts = MASK.name

    def check(self, counts: Spec | Array, a: Shape, b: Shape) -> None:
        MASK.check(counts, a)

    def live_rows(self, xp: Any, inputs: Arrays, rows: int) -> Array:
        """A column for each matrix."""
        counts = inputs[self.counts]
        return xp.arange(rows).reshape(*[1] * counts.ndim, rows, 1) < counts[..., None, None]

    def bias_of_rows(self, xp: Any, inputs: Arrays, bias: Array, rows: int) -> Array:
        return xp.where(self.live_rows(xp, inputs, rows), bias[..., None, :], 0)


class Grouped(Grouping):
    """The rows of a lie in groups, one after another, and each group has one matrix of b."""

    counts = "group_sizes"
    can_stack = False

    def check(self, counts: Spec | Array, a: Shape, b: Shape) -> None:
        if counts.dtype not in (np.int32, np.int64):
            raise TypeError(f"group_sizes must be int32 or int64, got {counts.dtype}")
        if (len(a), len(b)) != (2, 3):
            raise ValueError(f"group_sizes needs a of (M, K) and b of (experts, K, N), got {a} and {b}")
        if counts.shape != b[:1]:
            raise ValueError(f"group_sizes must have shape {b[:1]}, a size an expert, got {counts.shape}")

    def batch(self, inputs: Specs, leading: Sequence[Shape]) -> Shape:
        return ()

    def multiply(self, xp: Any, inputs: Arrays, a: Array, b: Array) -> Array:
        return experts.grouped_product(xp, self._bounds(xp, inputs, len(a)), a, b)

    def bias_of_rows(self, xp: Any, inputs: Arrays, bias: Array, rows: int) -> Array:
        bounds = self._bounds(xp, inputs, rows)
        if bias.ndim == 2:
            bias = bias[experts.owners(xp, bounds, rows)] if len(bias) else bias.sum(0, keepdims=True)
        return xp.where(experts.in_a_group(xp, bounds, rows), bias, 0)

    def tangent_of_bias(self, tracing: Tracing, inputs: Arrays, tangent: Array, rows: int) -> Array:
        whole = {**inputs, self.counts: tracing.replicated(inputs[self.counts])}  # any row may take any bias
        return self.bias_of_rows(tracing.xp, whole, tracing.replicated(tangent), rows)

    def of_shard(self, xp: Any, inputs: Arrays, shape: Shape, place: Sequence[Any]) -> dict[str, Array]:
        """The groups as a device sees them that has so many experts and rows, at this place among shards."""
        (own_experts, own_rows), (expert_shard, row_shard) = shape, place
        bounds = xp.maximum(self._bounds(xp, inputs, (row_shard + 1) * own_rows) - row_shard * own_rows, 0)
        own = bounds[expert_shard * own_experts + xp.arange(own_experts + 1)].astype(np.int32)
        return {self.counts: xp.diff(own), FIRST_ROW: own[0]}

    def _bounds(self, xp: Any, inputs: Arrays, rows: Any) -> Array:
        return experts.bounds_of(xp, inputs[self.counts], rows, inputs.get(FIRST_ROW))


class Ranged(Grouping):
    """Two matrices give a result for each range of the summed axis, as experts' gradients need."""

    counts = "ranges"  # (experts, 2) int32
    can_stack = False

    def batch(self, inputs: Specs, leading: Sequence[Shape]) -> Shape:
        return inputs[self.counts].shape[:1]

    def multiply(self, xp: Any, inputs: Arrays, a: Array, b: Array) -> Array:
        return experts.ranged_product(xp, inputs[self.counts], a, b)


class Picked(Grouping):
    """Each batch of the result names its matrix of b. A name that is out of range stands for the last."""

    counts = "experts"  # int32, with the batch axes of the result
    can_stack = False

    def batch(self, inputs: Specs, leading: Sequence[Shape]) -> Shape:
        if inputs[self.counts].dtype != np.int32:
            raise TypeError(f"experts must be int32, got {inputs[self.counts].dtype}")
        return inputs[self.counts].shape

    def multiply(self, xp: Any, inputs: Arrays, a: Array, b: Array) -> Array:
        return xp.matmul(a, self._picked(xp, inputs, b).mT)

    def bias_of_rows(self, xp: Any, inputs: Arrays, bias: Array, rows: int) -> Array:
        return self._picked(xp, inputs, bias)[..., None, :]

    def _picked(self, xp: Any, inputs: Arrays, stack: Array) -> Array:
        return stack[xp.minimum(inputs[self.counts].astype(np.uint32), len(stack) - 1)]


DENSE, MASKED, GROUPED, RANGED, PICKED = Grouping(), Masked(), Grouped(), Ranged(), Picked()
