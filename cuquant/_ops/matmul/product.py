"""The product of two operands whose last axes are summed."""

from collections.abc import Mapping
from math import lcm
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.schemes import element_of
from ..._launch import Plan
from ..._spec import Array, Arrays, DType, Shape, Spec, Specs
from ..base import Axes, Buffers, Orders, Partitioning, Shard, Stack
from ..cast.dequantize import Dequantize
from ..cast.options import MASK
from . import experts, hopper, portable
from .experts import GROUP_SIZES, RANGES
from .operands import MOST_ROWS, Operand, arranged

T = TypeVar("T")


class Matmul(NamedTuple):
    """`a @ b.mT + bias`, of (..., M, K), (..., N, K) and maybe (..., N). The leading axes broadcast.

    A plain operand is the input "a" or "b". A quantized one has its reader's inputs: "a.codes", and so on.
    "masked_m" has a count for each of a's matrices. With "group_sizes", the result lacks b's first axis.
    With "ranges", two matrices give a result for each.
    """

    a: Dequantize | None  # to float32
    b: Dequantize | None
    working: DType  # what the kernels round operands to, unless they multiply codes
    dtype: DType

    @property
    def orders(self) -> Orders:
        return {}

    @property
    def transpose(self) -> None:
        return None

    @property
    def readers(self) -> dict[str, Dequantize | None]:
        return {"a": self.a, "b": self.b}

    def _values(self, side: str, inputs: Specs) -> Shape:
        if reader := self.readers[side]:
            return reader.results(inputs_of(side, inputs))["out"].shape
        float_dtype(inputs[side].dtype, side)
        return inputs[side].shape

    def results(self, inputs: Specs) -> dict[str, Spec]:
        (*a_batch, m, k), (*b_batch, n, _) = self._values("a", inputs), self._values("b", inputs)
        if max(m, n, 4 * k) > MOST_ROWS:
            raise ValueError(f"a product takes M and N under 2^31 and K under 2^29, got {m}, {n} and {k}")
        bias = inputs["bias"].shape[:-1] if "bias" in inputs else ()
        batch = () if GROUP_SIZES in inputs else np.broadcast_shapes(a_batch, b_batch, bias)
        batch = inputs[RANGES].shape[:1] if RANGES in inputs else batch
        return {"out": Spec.dense((*batch, m, n), self.dtype)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        a, b = (
            reader.reference(xp, inputs_of(side, inputs))[0] if reader else inputs[side].astype(np.float32)
            for side, reader in self.readers.items()
        )
        if RANGES in inputs:
            return (experts.ranged_product(xp, inputs[RANGES], a, b).astype(self.dtype),)
        sums = experts.grouped_product(xp, inputs, a, b) if GROUP_SIZES in inputs else xp.matmul(a, b.mT)
        return (self._finish(xp, inputs, sums),)

    def _finish(self, xp: Any, inputs: Arrays, sums: Array) -> Array:
        if "bias" in inputs:
            sums = sums + experts.bias_of_rows(xp, inputs, inputs["bias"].astype(np.float32), sums.shape[-2])
        return sums.astype(self.dtype)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        if operands["out"].spec.size:
            a, b = (
                Operand(inputs_of(side, operands) if reader else {"codes": operands[side]}, reader)
                for side, reader in self.readers.items()
            )
            with arranged(plan, a, b, operands, self.working) as product:
                (hopper if hopper.serves(plan.gpu, product) else portable).launch(plan, product)

    def partitioning(self, inputs: Specs) -> Partitioning:
        """The dimensions are any groups' experts, the result's axes, and then the summed one."""
        groups = inputs[GROUP_SIZES].shape if GROUP_SIZES in inputs else ()
        shape = groups + self.results(inputs)["out"].shape
        rank, axes = len(shape), dict[str, Axes]()
        multiples: list[int | None] = [1] * (rank + 1)

        def leading(own: Shape) -> Axes:
            return tuple(d if n == shape[d] else None for d, n in enumerate(own, rank - 2 - len(own)))

        for row, (side, reader) in enumerate(self.readers.items(), rank - 2):
            dimensions = (*leading(self._values(side, inputs)[:-2]), row, rank)
            if not reader:
                axes[side] = dimensions
                continue
            own = reader.partitioning(inputs_of(side, inputs))
            for name in inputs_of(side, inputs):
                axes[f"{side}.{name}"] = tuple(None if d is None else dimensions[d] for d in own.axes[name])
            for d, multiple in zip(dimensions, own.multiples, strict=True):
                if d is not None:
                    values = multiple and multiple * (_per_byte(reader) if d == rank else 1)
                    multiples[d] = values and (before := multiples[d]) and lcm(before, values)
        multiples[rank] = (depth := multiples[rank]) and depth // _per_byte(self.a)
        if RANGES in inputs:
            axes[RANGES], multiples[rank] = (0, None), None
        if "bias" in inputs:
            axes["bias"] = (*leading(inputs["bias"].shape[:-1]), rank - 1)
        if MASK.name in inputs:  # a shard of the rows has no more live ones than the whole
            axes[MASK.name] = leading(inputs[MASK.name].shape)
        return Partitioning(
            tuple(multiples),
            axes | {GROUP_SIZES: (None,), "out": tuple(range(len(groups), rank))},
            also_cut_by=("b.codes" if self.b else "b",),
            summed=(0, rank) if groups else (rank,),
            on_shard=self._on_shard,
        )

    def _on_shard(self, shard: Shard, inputs: Arrays) -> tuple[Array]:
        *places, depth = shard.places
        grouped = GROUP_SIZES in inputs and any(place is not None for place in places[:2])
        if grouped:
            shape = tuple(len(inputs.get(side, inputs.get(f"{side}.codes"))) for side in "ba")
            inputs = {
                **inputs,
                **experts.of_shard(shard.xp, inputs, shape, [0 if p is None else p for p in places[:2]]),
            }
        if depth is None:
            (y,) = shard.run(self, inputs)
        else:
            (part,) = shard.run(
                self._replace(dtype=FLOAT32), {n: x for n, x in inputs.items() if n != "bias"}
            )
            y = self._finish(shard.xp, inputs, shard.add(part, len(places)))
        return (shard.add(y, 0) if grouped else y,)  # each row is zero on all devices but one

    def stack(self, inputs: Specs) -> Stack | None:
        if GROUP_SIZES in inputs or RANGES in inputs:
            return None
        rank, shapes, readers = len(self.results(inputs)["out"].shape), dict[str, Shape](), {}

        def padded(spec: Spec, rank: int) -> Spec:
            return spec._replace(shape=(1,) * (rank - len(spec.shape)) + spec.shape)

        for side, reader in self.readers.items():
            if reader:
                own = inputs_of(side, inputs)
                readers[side], more, _ = reader.stack(own | {"codes": padded(own["codes"], rank)})
                shapes |= {f"{side}.{name}": shape for name, shape in more.items()}
            else:
                shapes[side] = padded(inputs[side], rank).shape
        if "bias" in inputs:
            shapes["bias"] = padded(inputs["bias"], rank - 1).shape
        if MASK.name in inputs:
            shapes[MASK.name] = padded(inputs[MASK.name], rank - 2).shape
        owners = {name: "a" if name == MASK.name else name.partition(".")[0] for name in inputs}
        groups = [[name for name in inputs if owners[name] == side] for side in ("a", "b", "bias")]
        return Stack(self._replace(**readers), shapes, groups)  # type: ignore[arg-type]


def inputs_of(side: str, inputs: Mapping[str, T]) -> dict[str, T]:
    """A quantized operand's, by the names that its reader knows."""
    return {name[2:]: value for name, value in inputs.items() if name.startswith(f"{side}.")}


def _per_byte(reader: Dequantize | None) -> int:
    return element_of(reader.scheme).per_byte if reader else 1
