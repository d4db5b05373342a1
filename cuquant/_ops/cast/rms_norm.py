"""RMSNorm with no cast after it."""

from dataclasses import dataclass
from typing import Any

from ..._formats.dtypes import float_dtype
from ..._launch import Part, Plan, writes
from ..._launch.views import View, folded
from ..._spec import Array, Arrays, Spec, Specs
from ..base import Buffers, Operation, Partitioning, Stack, by_rows, check_rank
from ..common import elementwise
from . import tilings
from .inputs import Input
from .norm import SUM, Norm, Normed
from .options import OPTIONS, RESIDUAL, WEIGHT


@dataclass(frozen=True)
class RmsNorm(Operation):
    """From "x" and any WEIGHT and RESIDUAL, to "out" and any SUM."""

    norm: Norm

    @property
    def in_place(self) -> dict[str, str]:
        return {"out": "x", SUM: RESIDUAL.name}

    def results(self, inputs: Specs) -> dict[str, Spec]:
        x = inputs["x"]
        dtype = float_dtype(x.dtype, "x")
        check_rank(x, "x")
        OPTIONS.check(inputs, x.shape)
        return {"out": Spec.dense(x.shape, dtype), **self.norm.results(inputs)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        return self.norm.reference(xp, inputs)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        x = operands["x"]
        if x.spec.size:
            outputs = {name: operands[name] for name in ("out", SUM) if name in operands}
            with folded(plan, {"x": x, **OPTIONS.beside_array(operands, x.spec.shape)}, outputs) as views:
                _normalize(plan, views["x"], Normed(self.norm, views), views["out"])

    def partitioning(self, inputs: Specs) -> Partitioning:
        rows = by_rows(inputs["x"], None)
        return Partitioning(rows.multiples, {**rows.axes, **OPTIONS.axes(inputs), SUM: rows.axes["x"]})

    def stack(self, inputs: Specs) -> Stack:
        shape = inputs["x"].shape
        return Stack(self, {"x": shape, **OPTIONS.shapes_in_stack(inputs, shape)}, broadcast=[[WEIGHT.name]])


def _normalize(plan: Plan, x: View, normed: Normed, y: View) -> None:
    x = elementwise.read_by_rows(plan, x)
    tiles, norm, _ = normed.in_tiles(x, tilings.for_norm(y))
    read = Input(x, tiles, prologue=Part({}, {"norm": norm}))
    read.launch(plan, "cast/rms_norm", {}, {"y": tiles.array(y, writes)})


def normalized_apart(plan: Plan, x: View, normed: Normed) -> View:
    """Launch a norm that cannot be fused with its cast, into scratch."""
    y = View.dense(plan.scratch(x.shape, float_dtype(x.dtype, "x")))
    _normalize(plan, x, normed, y)
    return y
