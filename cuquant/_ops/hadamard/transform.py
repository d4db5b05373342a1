"""The known transforms, which pad and crop, and rotations. Their plans are in passes.py."""

from typing import Any, NamedTuple

from ..._formats.dtypes import float_dtype
from ..._formats.matrices import WIDEST, Transform
from ..._integers import ceil_div, ceil_pow2
from ..._launch import Plan
from ..._launch.views import folded
from ..._reference import transforms
from ..._spec import Array, Arrays, Shape, Spec, Specs
from ..base import Buffers, Orders, Partitioning, Stack, by_rows, check_rank
from . import passes


class Hadamard(NamedTuple):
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
    def transpose(self) -> "Hadamard":
        """Cropping is the transpose of padding."""
        return self._replace(transform=self.transform._replace(transposed=not self.transform.transposed))

    def _for_width(self, cols: int) -> Transform:
        order, width, *_ = self.transform
        padded = order * max(ceil_pow2(ceil_div(cols, order)), 8 if order == 1 else 4)
        return self.transform._replace(width=width or padded)

    def results(self, inputs: Specs) -> dict[str, Spec]:
        x = inputs["x"]
        dtype = float_dtype(x.dtype, "x")
        check_rank(x, "x")
        if x.shape[-1] > WIDEST and not self.transform.width:
            raise ValueError(f"x must be at most 2^20 wide for this transform, got shape {x.shape}")
        return {"out": Spec.dense(x.shape, dtype, self.order)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        x = inputs["x"]
        return (
            transforms.hadamard(xp, x, self._for_width(x.shape[-1]), self.scale, float_dtype(x.dtype, "x")),
        )

    def plan(self, plan: Plan, operands: Buffers) -> None:
        x, y = operands["x"], operands["out"]
        if y.spec.size:
            with folded(plan, {"x": x}, {"y": y}) as views:
                passes.along_last_axis(
                    plan, views["x"], views["y"], self._for_width(x.spec.shape[-1]), self.scale
                )

    def partitioning(self, inputs: Specs) -> Partitioning:
        return by_rows(inputs["x"], self.transform.width or None)

    def stack(self, inputs: Specs) -> Stack:
        return Stack(self._replace(order=None), {"x": inputs["x"].shape})
