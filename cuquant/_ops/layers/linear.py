"""A product with the steps around it: a norm in front, and a gate and a residual behind."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..._formats.dtypes import float_dtype
from ..._formats.gates import Gate, gate_config, gated_shape
from ..._launch import Plan, reads
from ..._reference import gates, norms
from ..._spec import Array, Arrays, Spec, Specs
from ..base import Buffers, Partitioning, Shard
from ..cast.norm import Norm
from ..cast.options import RESIDUAL, WEIGHT
from ..cast.rms_norm import RmsNorm
from ..matmul import few_rows
from ..matmul.fusion import Fusion, RowNorm
from ..matmul.groupings import PICKED
from ..matmul.product import Matmul, fastest_kernel
from . import matrices
from .matrices import LocalOperation, as_rows, check_operand, view_of

T = TypeVar("T")


@dataclass(frozen=True)
class GateAndAdd(LocalOperation):
    """``gate(x) + residual`` of a matrix, with either step or both. See kernels/layers/gate_and_add.cu."""

    gate: Gate | None

    def results(self, inputs: Specs) -> dict[str, Spec]:
        x = inputs["x"]
        shape, dtype = gated_shape(x.shape) if self.gate else x.shape, float_dtype(x.dtype, "x")
        if RESIDUAL.name in inputs:
            check_operand(inputs, RESIDUAL.name, shape, dtype)
        return {"out": Spec.dense(shape, dtype)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        x = norms.summed(xp, inputs["x"], None)
        gated = gates.gated(xp, x, self.gate) if self.gate else x
        return (norms.summed(xp, gated, inputs.get(RESIDUAL.name)),)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        shape = operands["out"].spec.shape
        arguments = {
            "x": matrices.matrix(view_of(operands["x"], "x").narrowed(shape[1]), reads),
            "residual": matrices.reader(operands, RESIDUAL.name),
            "out": matrices.writer(operands, "out"),
        }
        matrices.launch_packs(plan, "gate_and_add", shape, {"Gate": gate_config(self.gate)}, arguments)


@dataclass(frozen=True)
class FusedProduct(LocalOperation):
    """``gate(norm(a) @ b.mT + bias) + residual``, from a product's inputs and any WEIGHT and RESIDUAL.

    Each step is rounded as an operation of its own would be. With few rows, all are one launch.
    """

    product: Matmul
    eps: float | None = None  # of the norm, if there is one
    gate: Gate | None = None

    @property
    def constants(self) -> Collection[str]:
        return self.product.constants

    @property
    def _norm(self) -> RmsNorm | None:
        return None if self.eps is None else RmsNorm(Norm(self.eps, offset=0.0))

    def results(self, inputs: Specs) -> dict[str, Spec]:
        if self._norm:
            check_operand(inputs, WEIGHT.name, inputs["a"].shape[-1:])
            self._norm.results(_of_norm(inputs))
        return GateAndAdd(self.gate).results({**inputs, "x": self.product.results(inputs)["out"]})

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        if self._norm:
            inputs = {**inputs, "a": self._norm.reference(xp, _of_norm(inputs))[0]}
        return GateAndAdd(self.gate).reference(xp, {**inputs, "x": self.product.reference(xp, inputs)[0]})

    def plan(self, plan: Plan, operands: Buffers) -> None:
        out = operands["out"]
        if out.spec.size == 0:
            return
        operands, norm = self._with_norm(plan, operands)
        residual = view_of(operands[RESIDUAL.name], RESIDUAL.name) if RESIDUAL.name in operands else None
        with self.product.arranged(plan, operands) as product:
            kernel, fusion = fastest_kernel(plan.gpu, product), Fusion(norm, self.gate, residual)
            if kernel.fuses(fusion):
                kernel.launch(plan, product._replace(fusion=fusion))
                return
            sums = plan.scratch((*product.out.shape[:2], product.b.rows), out.spec.dtype)
            kernel.launch(plan, product._replace(out=view_of(sums, "sums")))
            GateAndAdd(self.gate).plan(plan, {**operands, "x": as_rows(sums), "out": as_rows(out)})

    def partitioning(self, inputs: Specs) -> Partitioning:
        """Only experts that are picked may be sharded."""
        whole = super().partitioning(inputs)
        if self.product.grouping is not PICKED:
            return whole
        names = [*self.product.sides[1].inputs.values(), "bias"]
        experts = inputs[names[0]].shape[:1]
        stacks = [name for name in names if name in inputs and inputs[name].shape[:1] == experts]
        axes = {**whole.axes, **{name: (0, *whole.axes[name][1:]) for name in stacks}}
        return Partitioning((1,), axes, summed=(0,), on_shard=self._on_shard)

    def _on_shard(self, shard: Shard, inputs: Arrays) -> Sequence[Array]:
        if (place := shard.places[0]) is None:
            return shard.run(self, inputs)
        count = len(self.product.sides[1].among(inputs)["codes"])
        picks = inputs[PICKED.counts] - place * count
        (y,) = shard.run(self, {**inputs, PICKED.counts: picks})
        is_own = (picks >= 0) & (picks < count)
        return (shard.add(shard.xp.where(is_own[..., None, None], y, 0), 0),)

    def _with_norm(self, plan: Plan, operands: Buffers) -> tuple[Buffers, RowNorm | None]:
        """Describe the norm for the product's kernel, or else launch it and put its result in place of a."""
        if self.eps is None or not self._norm:
            return operands, None
        a, weight = operands["a"].spec, view_of(operands[WEIGHT.name], WEIGHT.name)
        scheme = self.product.b.scheme if self.product.b else None
        if self.product.working == a.dtype and few_rows.normalizes(plan.gpu, a, weight, scheme):
            return operands, RowNorm(weight, self.eps)
        normalized = plan.scratch(a.shape, float_dtype(a.dtype, "x"))
        self._norm.plan(plan, {**_of_norm(operands), "out": normalized})
        return {**operands, "a": normalized}, None


def _of_norm(operands: Mapping[str, T]) -> dict[str, T]:
    """The operands of a product's norm, by the names that a norm gives them."""
    return {"x": operands["a"], WEIGHT.name: operands[WEIGHT.name]}
