"""The optional inputs of casts, each with its part of a kernel."""

import math
from typing import Any

import numpy as np

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.schemes import Scheme, element_of, rule_of, tensor_scale_name
from ..._launch import Buffer, Part, Plan, reads
from ..._launch.views import View, folded, per_batch
from ..._spec import Shape, Spec
from ..base import Axes, Buffers
from ..common.masks import MASK
from ..common.options import Option, Options

ZERO_POINTS = "zero_points"  # an input beside the scales of codes that have them
TENSOR_ZERO_POINT = "tensor_zero_point"  # an input beside the given scale of a cache
MAXIMA = "maxima"  # the result of a first pass on its own, and an input that takes the place of one

_DRAWS_PER_COUNTER = 8
_COUNTER_WORDS = 4  # for a row: two of the seed, and two of the index of its first element


class TensorScale(Option):
    """The scale of a whole array, or the one above its blocks' scales. A number is no operand."""

    name = "tensor_scale"

    def check_scheme(self, scheme: Scheme) -> None:
        name = tensor_scale_name(scheme)
        if name is None or (name == "scales" and rule_of(scheme).dtype != FLOAT32):
            raise ValueError(
                "tensor_scale needs NVFP4, or float32 scales and block=None, such as 'fp8_tensor', "
                f"got {scheme}"
            )
        if element_of(scheme).has_zero_point:
            raise ValueError(f"tensor_scale cannot serve {scheme}, whose zero point comes with its scale")

    def check_number(self, scale: float, scheme: Scheme) -> None:
        if not 2.0**-126 <= scale <= float(np.finfo(np.float32).max):
            raise ValueError(f"tensor_scale must be positive and within float32's normal range, got {scale}")
        least = rule_of(scheme).least_exponent
        if scale < 2.0**least:
            raise ValueError(
                f"tensor_scale must be at least 2^{least} for {scheme.scale.upper()}, got {scale}"
            )
        if rule_of(scheme).powers_of_two and math.frexp(scale)[0] != 0.5:
            raise ValueError(f"tensor_scale must be a power of two for {scheme}, got {scale}")

    def check(self, spec: Spec, shape: Shape, per_matrix: bool) -> None:
        if spec.dtype != FLOAT32:
            raise TypeError(f"tensor_scale must be a number or a float32 array, got dtype {spec.dtype}")
        if spec.size != 1 and not per_matrix:
            raise ValueError(f"tensor_scale must have one element, got shape {spec.shape}")

    def axes(self, spec: Spec) -> Axes:
        return (None,) * len(spec.shape) if spec.size == 1 else super().axes(spec)

    def varies(self, operands: Buffers) -> bool:
        """Whether the operands have a tensor scale that differs from matrix to matrix."""
        return self.name in operands and operands[self.name].spec.size > 1

    def argument(self, plan: Plan, operands: Buffers) -> dict[str, Any]:
        """The operand as the kernels' `PerBatch`."""
        with folded(plan, {self.name: per_batch(operands[self.name])}, {}, keep_rows=True) as views:
            return views[self.name].per_batch


class Seed(Option):
    """The seed of stochastic rounding, where it lies on the device. A number is no operand."""

    name = "stochastic_seed"

    def check(self, spec: Spec, shape: Shape = (), per_matrix: bool = False) -> None:
        if spec.dtype.kind not in "iu" or spec.dtype.itemsize < 4:
            raise TypeError(
                f"stochastic_seed must be a 32-bit or 64-bit integer, or a JAX key, got dtype {spec.dtype}"
            )
        if spec.size != 1 and (spec.shape != (2,) or spec.dtype != np.uint32):
            raise ValueError(
                "stochastic_seed must have one element, or two uint32 as a threefry key, "
                f"got shape {spec.shape}"
            )

    def part(self, plan: Plan, seed: int | Buffer, codes: View) -> Part:
        """The kernels' `Noise`, in kernels/formats/noise.cuh."""
        aligned = codes.divisibility % _DRAWS_PER_COUNTER == 0 or codes.joined
        if isinstance(seed, int):
            return Part({"SEEDING": "Seeding::Argument", "ALIGNED": aligned}, {"seed": seed})
        with folded(plan, {self.name: seed}, {}) as views:
            view = views[self.name]
        # The places of the seed's two words. A key has the high one first.
        low, high = (view.strides[2], 0) if seed.spec.size == 2 else (0, 1)
        wide = seed.spec.size * view.dtype.itemsize == 8
        arguments = {"words": reads(view.slot), "low": low, "high": high, "wide": wide}
        return Part({"SEEDING": "Seeding::Buffer", "ALIGNED": aligned}, arguments)


class Counters(Option):
    """The seed and the first index of each row, which stay true when arrays are stacked or sharded."""

    name = "counters"

    def axes(self, spec: Spec) -> Axes:
        return *range(len(spec.shape) - 1), None

    def shape_in_stack(self, spec: Spec, shape: Shape) -> Shape:
        return *shape[:-1], _COUNTER_WORDS

    def beside_array(self, buffer: Buffer, shape: Shape) -> Buffer:
        return buffer

    def part(self, view: View, codes: View) -> Part:
        config = {"SEEDING": "Seeding::Rows", "ALIGNED": codes.divisibility % _DRAWS_PER_COUNTER == 0}
        return Part(config, {"words": reads(view.slot), "strides": view.strides})


class Weight(Option):
    """A norm's weight: one row or, in a stack of calls, an array that broadcasts to x."""

    name = "weight"

    def check(self, spec: Spec, shape: Shape, per_matrix: bool) -> None:
        float_dtype(spec.dtype, self.name)

    def axes(self, spec: Spec) -> Axes:
        return *(axis if n > 1 else None for axis, n in enumerate(spec.shape[:-1])), None

    def shape_in_stack(self, spec: Spec, shape: Shape) -> Shape:
        return (1,) * (len(shape) - len(spec.shape)) + spec.shape

    def beside_array(self, buffer: Buffer, shape: Shape) -> Buffer:
        return buffer._replace(spec=buffer.spec.broadcast(shape[:-1], kept=1))


class Residual(Option):
    """What is added to x before a norm."""

    name = "residual"

    def check(self, spec: Spec, shape: Shape, per_matrix: bool) -> None:
        if spec.shape != shape:
            raise ValueError(f"residual must have the shape of x, {shape}, got {spec.shape}")

    def shape_in_stack(self, spec: Spec, shape: Shape) -> Shape:
        return shape

    def beside_array(self, buffer: Buffer, shape: Shape) -> Buffer:
        return buffer


TENSOR_SCALE, SEED, COUNTERS, WEIGHT, RESIDUAL = TensorScale(), Seed(), Counters(), Weight(), Residual()
OPTIONS = Options((TENSOR_SCALE, MASK, SEED, COUNTERS, WEIGHT, RESIDUAL))
