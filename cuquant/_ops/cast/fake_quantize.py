"""Quantizing and dequantizing as one. Its plan is in passes.py."""

from dataclasses import dataclass, replace
from typing import Any

from ..._formats.dtypes import float_dtype
from ..._formats.schemes import element_of
from ..._launch import Buffer, Plan
from ..._spec import Array, Arrays, Shape, Spec, Specs
from ..base import Buffers, Operation, Orders, Partitioning, Stack
from ..hadamard import lanes
from . import passes
from .cast import Cast
from .dequantize import Dequantize
from .quantize import FirstPass, Quantize, stacked_cast


@dataclass(frozen=True)
class FakeQuantize(Operation):
    """From the inputs of a cast with no gate, norm or mask, to the values of its codes."""

    cast: Cast
    order: Shape | None = None  # of the axes in memory
    unrotate: bool = False

    @property
    def orders(self) -> Orders:
        return {"x": self.order, "out": self.order}

    @property
    def is_one_kernel(self) -> bool:
        """Whether there is a plan: only a rotation that stays in a tile's registers can be undone there."""
        transform = self.cast.prologue.transform
        return not (self.unrotate and transform) or lanes.takes(transform)

    def results(self, inputs: Specs) -> dict[str, Spec]:
        Quantize(self.cast).results(inputs)
        return {"out": Spec.dense(inputs["x"].shape, float_dtype(inputs["x"].dtype, "x"), self.order)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        there, x, transform = Quantize(self.cast), inputs["x"], self.cast.prologue.transform
        back = Dequantize(
            self.cast.scheme,
            float_dtype(x.dtype, "x"),
            transform=transform._replace(transposed=True) if transform and self.unrotate else None,
            odd=bool(x.shape[-1] % element_of(self.cast.scheme).per_byte),
            scale_per_matrix=bool(self.cast.choice.tensor_axes),
        )
        return back.reference(xp, dict(zip(there.array_names, there.reference(xp, inputs), strict=True)))

    def plan(self, plan: Plan, operands: Buffers) -> None:
        passes.round_trip(plan, *_as_in_memory(self.cast, operands), self.unrotate)

    def partitioning(self, inputs: Specs) -> Partitioning:
        own = Quantize(self.cast).partitioning(inputs)
        return own._replace(axes={**own.axes, "out": own.axes["x"]}, passes=(FirstPass(self.cast), self))

    def stack(self, inputs: Specs) -> Stack | None:
        stack = stacked_cast(self.cast, inputs)
        if stack is None:
            return None
        cast, shapes = stack
        return Stack(replace(self, cast=cast, order=None), shapes)


def _as_in_memory(cast: Cast, operands: Buffers) -> tuple[Cast, Buffers]:
    """No codes are stored, so transposed arrays can be read by rows, in transposed blocks."""
    block = cast.scheme.block
    has_no_options = cast == Cast(cast.scheme) and operands.keys() == {"x", "out"}
    transposed = all(spec.strides[-2:-1] == (spec.dtype.itemsize,) for _, spec in operands.values())
    if not (has_no_options and transposed and block and all(block)) or cast.has_two_levels:
        return cast, operands
    swapped = {name: Buffer(slot, spec.transposed) for name, (slot, spec) in operands.items()}
    return Cast(replace(cast.scheme, block=block[::-1])), swapped
