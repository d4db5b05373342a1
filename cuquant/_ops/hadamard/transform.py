"""The known transforms, which pad and crop, and rotations. Their plans are in passes.py."""

from dataclasses import dataclass, replace
from typing import Any

from ..._formats.dtypes import float_dtype
from ..._formats.matrices import WIDEST, Transform
from ..._integers import ceil_div, ceil_pow2
from ..._launch import Plan
from ..._launch.views import folded
from ..._reference import transforms
from ..._spec import Array, Arrays, Shape, Spec, Specs
from ..base import Buffers, Operation, Orders, Partitioning, Stack, Tracing, by_rows, check_rank
from . import passes


@dataclass(frozen=True)
class Hadamard(Operation):
    """Multiplies each block of the last axis of "x" by `scale` and a transform."""

    transform: Transform  # a width of 0 pads each row to one block
    scale: float
    order: Shape | None = None  # of the axes in memory

    @property
    def orders(self) -> Orders:
        return {"x": self.order, "out": self.order}

    @property
    def in_place(self) -> dict[str, str]:
        return {"out": "x"}

    @property
    def transposed(self) -> "Hadamard":
        """The transposed map. Cropping is the transpose of padding."""
        return replace(self, transform=self.transform._replace(transposed=not self.transform.transposed))

    def _for_width(self, cols: int) -> Transform:
        if self.transform.width:
            return self.transform
        order = self.transform.order
        least_factor = 8 if order == 1 else 4  # as SGLang pads
        return self.transform._replace(width=order * max(ceil_pow2(ceil_div(cols, order)), least_factor))

    def results(self, inputs: Specs) -> dict[str, Spec]:
        x = inputs["x"]
        dtype = float_dtype(x.dtype, "x")
        check_rank(x, "x")
        if x.shape[-1] > WIDEST and not self.transform.width:
            raise ValueError(f"x must be at most 2^20 wide for this transform, got shape {x.shape}")
        return {"out": Spec.dense(x.shape, dtype, self.order)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        x = inputs["x"]
        transform = self._for_width(x.shape[-1])
        return (transforms.hadamard(xp, x, transform, self.scale, float_dtype(x.dtype, "x")),)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        x, y = operands["x"], operands["out"]
        if y.spec.size:
            transform = self._for_width(x.spec.shape[-1])
            with folded(plan, {"x": x}, {"y": y}) as views:
                passes.along_last_axis(plan, views["x"], views["y"], transform, self.scale)

    def partitioning(self, inputs: Specs) -> Partitioning:
        return by_rows(inputs["x"], self.transform.width or None)

    def stack(self, inputs: Specs) -> Stack:
        return Stack(replace(self, order=None), {"x": inputs["x"].shape})

    def tangent_terms(self, tracing: Tracing, inputs: Arrays, tangents: Arrays) -> list[Array]:
        return [*tracing.run(self, tangents)]

    def cotangent(self, tracing: Tracing, inputs: Arrays, name: str, like: Any, dy: Array) -> Array:
        return tracing.run(self.transposed, {"x": dy})[0]
