"""The product of two operands whose last axes are summed."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from ..._formats.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ..._launch import Gpu, Plan
from ..._spec import Array, Arrays, DType, Shape, Spec, Specs
from ..base import Axes, Buffers, Operation, Partitioning, Shard, Stack, Tracing, common_multiple
from ..cast.dequantize import Dequantize
from . import fallback, few_rows, hopper, library, mma_sync
from .arguments import Product
from .groupings import DENSE, GROUPED, MASKED, PICKED, RANGED, Grouping
from .inputs import OperandInputs
from .operands import MOST_ROWS, Operand, arranged, dequantized

KERNELS = library, few_rows, hopper, mma_sync, fallback  # a product goes to the first that takes it


def fastest_kernel(gpu: Gpu, product: Product) -> ModuleType:
    return next(kernel for kernel in KERNELS if kernel.takes(gpu, product))


@dataclass(frozen=True)
class Matmul(Operation):
    """``a @ b.mT + bias``, of (..., M, K), (..., N, K) and maybe (..., N)."""

    a: Dequantize | None  # what reads a quantized operand
    b: Dequantize | None
    working: DType  # what the kernels round operands to, unless they multiply codes
    dtype: DType
    grouping: Grouping = DENSE
    frozen_b: bool = False  # no launch, queued or to come, writes to b

    @property
    def sides(self) -> tuple[OperandInputs, OperandInputs]:
        return OperandInputs("a", self.a), OperandInputs("b", self.b)

    @property
    def constants(self) -> Collection[str]:
        return self.sides[1].inputs.values() if self.frozen_b else ()

    def results(self, inputs: Specs) -> dict[str, Spec]:
        a, b = (side.shape(inputs) for side in self.sides)
        m, n, k = a[-2], b[-2], a[-1]
        if max(m, n, 4 * k) > MOST_ROWS:
            raise ValueError(f"a product takes M and N under 2^31 and K under 2^29, got {m}, {n} and {k}")
        bias = inputs["bias"].shape if "bias" in inputs else (n,)
        batch = self.grouping.batch(inputs, [a[:-2], b[:-2], bias[:-1]])
        return {"out": Spec.dense((*batch, m, n), self.dtype)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        a, b = (side.values(xp, inputs) for side in self.sides)
        return (self._finish(xp, inputs, self.grouping.multiply(xp, inputs, a, b)),)

    def _finish(self, xp: Any, inputs: Arrays, sums: Array) -> Array:
        """Add any bias, and round."""
        if "bias" in inputs:
            sums = sums + self.grouping.bias_of_rows(
                xp, inputs, inputs["bias"].astype(np.float32), sums.shape[-2]
            )
        return sums.astype(self.dtype)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        if operands["out"].spec.size == 0:
            return
        with self.arranged(plan, operands) as product:
            fastest_kernel(plan.gpu, product).launch(plan, product)

    def arranged(self, plan: Plan, operands: Buffers) -> AbstractContextManager[Product]:
        """Bring the operands to the form that kernels take. Launch one inside the block."""
        a, b = (Operand(side.among(operands), side.reader) for side in self.sides)
        if self.grouping is DENSE and library.wants_values(plan.gpu, a, b, operands, self.working):
            a, b = (dequantized(plan, operand, self.working) for operand in (a, b))
        return arranged(plan, a, b, operands, self.working, self.grouping, self.frozen_b)

    def partitioning(self, inputs: Specs) -> Partitioning:
        """The dimensions are any groups' experts, the result's axes, and then the summed one."""
        experts = inputs[GROUPED.counts].shape if self.grouping is GROUPED else ()
        shape = experts + self.results(inputs)["out"].shape
        rows, cols, depth = range(len(shape) - 2, len(shape) + 1)

        def leading(own: Shape) -> Axes:
            """The dimensions of an operand's leading axes. One that is broadcast has none."""
            return tuple(d if n == shape[d] else None for d, n in enumerate(own, rows - len(own)))

        axes: dict[str, Axes] = {"out": tuple(range(len(experts), depth))}
        multiples: list[int | None] = [1] * (depth + 1)
        for side, own_rows in zip(self.sides, (rows, cols), strict=True):
            dimensions = (*leading(side.shape(inputs)[:-2]), own_rows, depth)
            if side.reader is None:
                axes[side.name] = dimensions
                continue
            own = side.reader.partitioning(side.among(inputs))
            for array, name in side.inputs.items():
                axes[name] = tuple(None if d is None else dimensions[d] for d in own.axes[array])
            for d, multiple in zip(dimensions, own.multiples, strict=True):
                if d is not None:
                    per_code = side.per_byte if d == depth else 1
                    multiples[d] = common_multiple(multiples[d], multiple and multiple * per_code)
        if values := multiples[depth]:  # that dimension has the length of a's codes
            multiples[depth] = values // self.sides[0].per_byte

        if "bias" in inputs:
            axes["bias"] = (*leading(inputs["bias"].shape[:-1]), cols)
        if self.grouping is MASKED:  # a shard of the rows has no more live ones than the whole
            axes[MASKED.counts] = leading(inputs[MASKED.counts].shape)
        elif self.grouping is PICKED:
            axes[PICKED.counts] = leading(inputs[PICKED.counts].shape)
        elif self.grouping is GROUPED:
            axes[GROUPED.counts] = (None,)
        elif self.grouping is RANGED:
            axes[RANGED.counts], multiples[depth] = (0, None), None
        return Partitioning(
            tuple(multiples),
            axes,
            also_sharded_by=(self.sides[1].inputs["codes"],),
            summed=(0, depth) if experts else (depth,),
            on_shard=self._on_shard,
        )

    def _on_shard(self, shard: Shard, inputs: Arrays) -> tuple[Array]:
        *places, depth_place = shard.places
        splits_groups = self.grouping is GROUPED and any(place is not None for place in places[:2])
        if splits_groups:
            rows, experts = (len(side.among(inputs)["codes"]) for side in self.sides)
            place = [0 if each is None else each for each in places[:2]]
            inputs = {**inputs, **GROUPED.of_shard(shard.xp, inputs, (experts, rows), place)}
        if depth_place is None:
            (y,) = shard.run(self, inputs)
        else:
            (part,) = shard.run(replace(self, dtype=FLOAT32), _without_bias(inputs))
            y = self._finish(shard.xp, inputs, shard.add(part, len(places)))
        return (shard.add(y, 0) if splits_groups else y,)  # each row is zero on all devices but one

    def stack(self, inputs: Specs) -> Stack | None:
        if not self.grouping.can_stack:
            return None
        rank = len(self.results(inputs)["out"].shape)
        shapes: dict[str, Shape] = {}
        readers = []
        for side in self.sides:
            own, reader = side.among(inputs), side.reader
            own["codes"] = own["codes"].with_rank(rank)
            own_shapes = {"codes": own["codes"].shape}
            if reader:
                reader, own_shapes = reader.stacked(own)
            readers.append(reader)
            shapes |= {name: own_shapes[array] for array, name in side.inputs.items()}

        # The arrays of one operand are broadcast over the calls together, or not at all.
        groups = [[*side.inputs.values()] for side in self.sides]
        if "bias" in inputs:
            shapes["bias"] = inputs["bias"].with_rank(rank - 1).shape
            groups.append(["bias"])
        if self.grouping is MASKED:
            shapes[MASKED.counts] = inputs[MASKED.counts].with_rank(rank - 2).shape
            groups[0].append(MASKED.counts)
        return Stack(replace(self, a=readers[0], b=readers[1]), shapes, groups)

    def tangent_terms(self, tracing: Tracing, inputs: Arrays, tangents: Arrays) -> list[Array]:
        """There is a term for each plain operand, which is a product again, and one for the bias."""
        if not tangents.keys() <= {"a", "b", "bias"}:
            return super().tangent_terms(tracing, inputs, tangents)
        if self.grouping is GROUPED and "b" in tangents:
            raise TypeError(
                "matmul has no derivative in b under group_sizes: "
                "use cuquant.jax.ragged_dot, or stop_gradient"
            )
        rows = self.sides[0].among(inputs)["codes"].shape[-2]

        def term(name: str, tangent: Array) -> Array:
            if name == "bias":
                return self.grouping.tangent_of_bias(tracing, inputs, tangent.astype(FLOAT32), rows)
            return tracing.run(self, {**_without_bias(inputs), name: tangent})[0]

        return [term(name, tangent) for name, tangent in tangents.items()]

    def cotangent(self, tracing: Tracing, inputs: Arrays, name: str, like: Any, dy: Array) -> Array:
        """It is the product of `dy` and the other operand."""
        xp, is_of_a = tracing.xp, name == "a"
        # A wider result's cotangent may lie outside float16's range.
        working = BFLOAT16 if self.working == FLOAT16 and dy.dtype != FLOAT16 else self.working
        other = _in_columns(tracing, self.sides[1 if is_of_a else 0], inputs, working)
        if self.grouping is MASKED:  # the other rows hold anything, and have no effect
            live = MASKED.live_rows(xp, inputs, dy.shape[-2])
            dy, other = xp.where(live, dy, 0), other if is_of_a else xp.where(live, other, 0)
        if not is_of_a:
            rows_can_merge = not set(tracing.sharded_axes(dy)) & set(range(1, dy.ndim - 1))
            if rows_can_merge and prod(like.shape[:-2]) == 1:  # one sum over all rows, not one a batch
                dy, other = (x.reshape(prod(x.shape[:-1]), x.shape[-1]) for x in (dy, other))
            dy = dy.mT

        own_shape = (*[1] * dy.ndim, *like.shape)[-dy.ndim :]
        broadcast = tuple(axis for axis in range(dy.ndim - 2) if own_shape[axis] != dy.shape[axis])
        grouping = GROUPED if self.grouping is GROUPED else DENSE
        backward = Matmul(None, None, working, FLOAT32 if broadcast else like.dtype, grouping)
        counts = {GROUPED.counts: inputs[GROUPED.counts]} if grouping is GROUPED else {}
        (result,) = tracing.run(backward, {"a": dy, "b": other.mT, **counts})
        return (result.sum(broadcast) if broadcast else result).astype(like.dtype).reshape(like.shape)


def _without_bias(inputs: Arrays) -> dict[str, Array]:
    return {name: array for name, array in inputs.items() if name != "bias"}


def _in_columns(tracing: Tracing, side: OperandInputs, inputs: Arrays, dtype: DType) -> Array:
    """An operand's values. Dequantized ones are laid out for a product that sums along their rows."""
    own = side.among(inputs)
    if side.reader is None:
        return own["codes"]
    *batch, rows, cols = range(own["codes"].ndim)
    return tracing.run(replace(side.reader, dtype=dtype, order=(*batch, cols, rows)), own)[0]
