"""Each operation as a hashable value that joins its checks, its reference and its plan.

A back end needs nothing else, so it runs a new operation with no change.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from . import _reference
from ._formats import ELEMENTS, FLOAT32, DType, Scheme, Shape, float_dtype, scales_shape
from ._integers import ceil_div, ceil_pow2
from ._plans import Buffer, Plan, casts, hadamard, operands
from ._spec import Array, Spec


class Operation(Hashable, Protocol):
    @property
    def names(self) -> tuple[str, ...]:
        """What messages call the inputs, and then the outputs."""

    def results(self, *inputs: Spec) -> tuple[Spec, ...]:
        """Check the inputs and describe the outputs."""

    def reference(self, xp: Any, *inputs: Array) -> tuple[Array, ...]:
        """Compute the outputs with array code."""

    def plan(self, plan: Plan, *buffers: Buffer) -> None:
        """Add the launches that compute the outputs, given the inputs and then the outputs."""


def _check_rank(spec: Spec, name: str) -> None:
    if not spec.shape:
        raise ValueError(f"{name} must have at least one axis, got shape ()")


class Quantize(NamedTuple):
    scheme: Scheme
    floor: float = 0.0
    scale: float | None = None  # a given whole-array scale; as an array, it is a second input

    @property
    def names(self) -> tuple[str, ...]:
        return "x", "tensor_scale", "out.codes", "out.scales"

    def results(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, *given = inputs
        float_dtype(x.dtype, "x")
        _check_rank(x, "x")
        for scale in given:
            if scale.dtype != FLOAT32:
                raise TypeError(f"tensor_scale must be a number or a float32 array, got dtype {scale.dtype}")
            if scale.size != 1:
                raise ValueError(f"tensor_scale must have one element, got shape {scale.shape}")
        codes = Spec.dense(x.shape, ELEMENTS[self.scheme.element].dtype)
        return codes, Spec.dense(scales_shape(x.shape, self.scheme.block), FLOAT32)

    def reference(self, xp: Any, *inputs: Array) -> tuple[Array, ...]:
        x, *given = inputs
        scale = (
            given[0].reshape(()).copy() if given else None if self.scale is None else np.float32(self.scale)
        )
        return _reference.quantize(xp, x, self.scheme, self.floor, scale)

    def plan(self, plan: Plan, *buffers: Buffer) -> None:
        x, *given, codes, scales = buffers
        casts.quantize(plan, x, codes, scales, self.scheme, self.floor, given[0] if given else self.scale)


class Dequantize(NamedTuple):
    scheme: Scheme
    dtype: DType
    order: Shape | None = None  # of the result's axes in memory

    @property
    def names(self) -> tuple[str, ...]:
        return "codes", "scales", "out"

    def results(self, *inputs: Spec) -> tuple[Spec, ...]:
        codes, scales = inputs
        _check_rank(codes, "codes")
        dtype, shape = ELEMENTS[self.scheme.element].dtype, scales_shape(codes.shape, self.scheme.block)
        if codes.dtype != dtype:
            raise TypeError(f"codes must be {dtype} for {self.scheme}, got {codes.dtype}")
        if scales.dtype != FLOAT32:
            raise TypeError(f"scales must be float32, got {scales.dtype}")
        if scales.shape != shape:
            raise ValueError(
                f"scales must have shape {shape} for codes of shape {codes.shape} "
                f"and block {self.scheme.block}, got {scales.shape}"
            )
        return (Spec.dense(codes.shape, self.dtype, self.order),)

    def reference(self, xp: Any, *inputs: Array) -> tuple[Array, ...]:
        codes, scales = inputs
        return (_reference.dequantize(xp, codes, scales, self.scheme.block, self.dtype),)

    def plan(self, plan: Plan, *buffers: Buffer) -> None:
        codes, scales, y = buffers
        casts.dequantize(plan, codes, scales, y, self.scheme.block)


class Hadamard(NamedTuple):
    order: int
    scale: float

    @property
    def names(self) -> tuple[str, ...]:
        return "x", "out"

    def padded(self, cols: int) -> int:
        return self.order * max(ceil_pow2(ceil_div(cols, self.order)), 8 if self.order == 1 else 4)

    def results(self, *inputs: Spec) -> tuple[Spec, ...]:
        (x,) = inputs
        dtype = float_dtype(x.dtype, "x")
        _check_rank(x, "x")
        widest = 32768 if self.order == 1 else 1024 * self.order
        if x.shape[-1] > widest:
            raise ValueError(f"x must be at most {widest} wide for this transform, got shape {x.shape}")
        return (Spec.dense(x.shape, dtype),)

    def reference(self, xp: Any, *inputs: Array) -> tuple[Array, ...]:
        (x,) = inputs
        dtype = float_dtype(x.dtype, "x")
        return (_reference.hadamard(xp, x, self.order, self.padded(x.shape[-1]), self.scale, dtype),)

    def plan(self, plan: Plan, *buffers: Buffer) -> None:
        x, y = buffers
        hadamard.transform(plan, x, y, self.order, self.padded(x.spec.shape[-1]), self.scale)


class CeilToPow2:
    names = ("x", "out")

    def results(self, *inputs: Spec) -> tuple[Spec, ...]:
        float_dtype(inputs[0].dtype, "x")
        return (Spec.dense(inputs[0].shape, FLOAT32),)

    def reference(self, xp: Any, *inputs: Array) -> tuple[Array, ...]:
        return (_reference.ceil_to_pow2(xp, inputs[0]),)

    def plan(self, plan: Plan, *buffers: Buffer) -> None:
        casts.ceil_to_pow2(plan, *buffers)


class Copy:
    """Into C order. CuPy's own copy cannot take float8."""

    names = ("x", "out")

    def results(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec.dense(inputs[0].shape, inputs[0].dtype),)

    def reference(self, xp: Any, *inputs: Array) -> tuple[Array, ...]:
        return (inputs[0].copy(),)

    def plan(self, plan: Plan, *buffers: Buffer) -> None:
        operands.copy(plan, *buffers)


CEIL_TO_POW2, COPY = CeilToPow2(), Copy()


def operand_names(operation: Operation, inputs: int, outputs: int) -> tuple[str, ...]:
    """The names of one call's operands: optional inputs come last, and may be absent."""
    return operation.names[:inputs] + operation.names[len(operation.names) - outputs :]
