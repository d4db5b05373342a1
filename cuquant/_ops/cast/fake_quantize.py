"""Quantizing and dequantizing as one. Its plan is in passes.py."""

from typing import Any, NamedTuple

from ..._formats.dtypes import float_dtype
from ..._formats.schemes import element_of
from ..._launch import Plan
from ..._spec import Array, Arrays, Spec, Specs
from ..base import Buffers, Orders, Partitioning, Stack
from . import passes
from .dequantize import Dequantize
from .quantize import FirstPass, Quantize


class FakeQuantize(NamedTuple):
    """From the inputs of a cast with no gate, norm or mask."""

    cast: Quantize
    unrotate: bool  # only a rotation that `lanes.takes`

    @property
    def orders(self) -> Orders:
        return {"x": self.cast.order, "out": self.cast.order}

    @property
    def order(self) -> tuple[int, ...] | None:
        return self.cast.order

    @property
    def transpose(self) -> None:
        return None

    def results(self, inputs: Specs) -> dict[str, Spec]:
        self.cast.results(inputs)
        return {"out": Spec.dense(inputs["x"].shape, float_dtype(inputs["x"].dtype, "x"), self.order)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        cast, x = self.cast, inputs["x"]
        names = cast.results({"x": Spec.dense(x.shape, x.dtype)})
        made = zip((name.removeprefix("out.") for name in names), cast.reference(xp, inputs), strict=True)
        back = Dequantize(
            cast.scheme,
            float_dtype(x.dtype, "x"),
            transform=cast.transform._replace(transposed=True) if cast.transform and self.unrotate else None,
            odd=bool(x.shape[-1] % element_of(cast.scheme).per_byte),
            stacked=cast.stacked,
        )
        return back.reference(xp, dict(made))

    def plan(self, plan: Plan, operands: Buffers) -> None:
        passes.round_trip(plan, self.cast, operands, self.unrotate)

    def partitioning(self, inputs: Specs) -> Partitioning:
        own = self.cast.partitioning(inputs)
        return own._replace(axes={**own.axes, "out": own.axes["x"]}, passes=(FirstPass(self.cast), self))

    def stack(self, inputs: Specs) -> Stack | None:
        stack = self.cast.stack(inputs)
        if stack is None:
            return None
        assert isinstance(stack.operation, Quantize)
        return stack._replace(operation=self._replace(cast=stack.operation))
