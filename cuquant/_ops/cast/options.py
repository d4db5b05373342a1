"""A cast's optional inputs. Each owns its checks, how it is sharded and stacked, and its part of a kernel."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.schemes import Scheme, element_of, rule_of
from ..._launch import Buffer, Part, Plan, reads
from ..._launch.views import View, folded, per_batch
from ..._spec import Shape, Spec, Specs
from ..base import Axes, Buffers

T = TypeVar("T")


class Option:
    """By default it has a value for each batch of the array."""

    name: str
    whole_axis: int | None = None  # of the array, which no shard may cut

    def check(self, spec: Spec, shape: Shape, stacked: bool) -> None:
        """`shape` is the array's. In a stack of calls, each has its own value."""

    def axes(self, spec: Spec) -> Axes:
        return tuple(range(len(spec.shape)))

    def shape_in_stack(self, spec: Spec, shape: Shape) -> Shape:
        return shape[:-2]

    def beside_array(self, buffer: Buffer, shape: Shape) -> Buffer | None:
        """With the array's rank, if the two must fold alike."""
        return None


class Mask(Option):
    """How many rows of each batch are live."""

    name, whole_axis = "masked_m", -2  # counts begin at the first row

    def check(self, spec: Spec, shape: Shape, stacked: bool) -> None:
        if spec.dtype not in (np.int32, np.int64):
            raise TypeError(f"masked_m must be int32 or int64, got {spec.dtype}")
        if len(shape) < 2 + bool(spec.shape) or shape[-2] >= 2**31:
            raise ValueError(f"masked_m needs an array of (experts, capacity < 2^31, width), got {shape}")
        if spec.shape != shape[:-2]:
            raise ValueError(f"masked_m must have shape {shape[:-2]}, a count an expert, got {spec.shape}")

    def beside_array(self, buffer: Buffer, shape: Shape) -> Buffer:
        return per_batch(buffer)

    def part(self, views: Mapping[str, View], packed: bool = False) -> Part | None:
        """kernels/common/mask.cuh."""
        counts = views.get(self.name)
        return counts and Part({"Count": counts.dtype, "PACKED": packed}, {"counts": counts.per_batch})


class TensorScale(Option):
    """The scale of a whole array, or the one above its blocks' scales. A number is no operand."""

    name = "tensor_scale"

    def check_scheme(self, scheme: Scheme) -> None:
        rule = rule_of(scheme)
        if not rule.two_levels and (scheme.block is not None or rule.dtype != FLOAT32):
            raise ValueError(
                "tensor_scale needs NVFP4, or float32 scales and block=None, such as 'fp8_tensor', "
                f"got {scheme}"
            )
        if element_of(scheme).has_zero_point:
            raise ValueError(f"tensor_scale cannot serve {scheme}, whose zero point comes with its scale")

    def check_number(self, scale: float, scheme: Scheme) -> None:
        if not 2.0**-126 <= scale <= float(np.finfo(np.float32).max):
            raise ValueError(f"tensor_scale must be positive and within float32's normal range, got {scale}")
        if scale < 2.0 ** (least := rule_of(scheme).least_exponent):
            raise ValueError(
                f"tensor_scale must be at least 2^{least} for {scheme.scale.upper()}, got {scale}"
            )
        if rule_of(scheme).powers_of_two and math.frexp(scale)[0] != 0.5:
            raise ValueError(f"tensor_scale must be a power of two for {scheme}, got {scale}")

    def check(self, spec: Spec, shape: Shape, stacked: bool) -> None:
        if spec.dtype != FLOAT32:
            raise TypeError(f"tensor_scale must be a number or a float32 array, got dtype {spec.dtype}")
        if spec.size != 1 and not stacked:
            raise ValueError(f"tensor_scale must have one element, got shape {spec.shape}")

    def axes(self, spec: Spec) -> Axes:
        return (None,) * len(spec.shape) if spec.size == 1 else super().axes(spec)

    def varies(self, operands: Buffers) -> bool:
        """From batch to batch."""
        return self.name in operands and operands[self.name].spec.size > 1

    def argument(self, plan: Plan, operands: Buffers) -> dict[str, Any]:
        with folded(plan, {self.name: per_batch(operands[self.name])}, {}, keep_rows=True) as views:
            return views[self.name].per_batch


class Seed(Option):
    """Of stochastic rounding, on the device. A number is no operand."""

    name = "stochastic_seed"

    def check(self, spec: Spec, shape: Shape = (), stacked: bool = False) -> None:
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
        """kernels/formats/noise.cuh."""
        aligned = codes.divisibility % 8 == 0 or codes.joined
        if isinstance(seed, int):
            return Part({"SEEDING": "Seeding::Argument", "ALIGNED": aligned}, {"seed": seed})
        with folded(plan, {self.name: seed}, {}) as views:
            view = views[self.name]
        low, high = (view.strides[2], 0) if seed.spec.size == 2 else (0, 1)
        wide = seed.spec.size * view.dtype.itemsize == 8
        arguments = {"words": reads(view.slot), "low": low, "high": high, "wide": wide}
        return Part({"SEEDING": "Seeding::Buffer", "ALIGNED": aligned}, arguments)


class Counters(Option):
    """In place of a seed, where arrays may be stacked or sharded: that and a first index, for each row."""

    name = "counters"

    def axes(self, spec: Spec) -> Axes:
        return *range(len(spec.shape) - 1), None

    def shape_in_stack(self, spec: Spec, shape: Shape) -> Shape:
        return *shape[:-1], 4

    def beside_array(self, buffer: Buffer, shape: Shape) -> Buffer:
        return buffer

    def part(self, view: View, codes: View) -> Part:
        config = {"SEEDING": "Seeding::Rows", "ALIGNED": codes.divisibility % 8 == 0}
        return Part(config, {"words": reads(view.slot), "strides": view.strides})


class Weight(Option):
    """Of a norm: one row or, in a stack of calls, an array that broadcasts to x."""

    name = "weight"

    def check(self, spec: Spec, shape: Shape, stacked: bool) -> None:
        float_dtype(spec.dtype, self.name)

    def axes(self, spec: Spec) -> Axes:
        return *(axis if n > 1 else None for axis, n in enumerate(spec.shape[:-1])), None

    def shape_in_stack(self, spec: Spec, shape: Shape) -> Shape:
        return (1,) * (len(shape) - len(spec.shape)) + spec.shape

    def beside_array(self, buffer: Buffer, shape: Shape) -> Buffer:
        own = zip(buffer.spec.shape[:-1], buffer.spec.strides, strict=False)
        strides = [*(stride * (n > 1) for n, stride in own)] or [0] * (len(shape) - 1)
        return buffer._replace(
            spec=buffer.spec._replace(shape=shape, strides=(*strides, buffer.spec.strides[-1]))
        )


class Residual(Option):
    """What is added to x before a norm."""

    name = "residual"

    def check(self, spec: Spec, shape: Shape, stacked: bool) -> None:
        if spec.shape != shape:
            raise ValueError(f"residual must have the shape of x, {shape}, got {spec.shape}")

    def shape_in_stack(self, spec: Spec, shape: Shape) -> Shape:
        return shape

    def beside_array(self, buffer: Buffer, shape: Shape) -> Buffer:
        return buffer


_OPTIONS = TensorScale(), Mask(), Seed(), Counters(), Weight(), Residual()
TENSOR_SCALE, MASK, SEED, COUNTERS, WEIGHT, RESIDUAL = _OPTIONS


def among(operands: Mapping[str, T]) -> Iterator[tuple[Option, T]]:
    return ((option, operands[option.name]) for option in _OPTIONS if option.name in operands)


def beside_array(operands: Buffers, shape: Shape) -> dict[str, Buffer]:
    return {option.name: b for option, buffer in among(operands) if (b := option.beside_array(buffer, shape))}


def axes(inputs: Specs) -> dict[str, Axes]:
    return {option.name: option.axes(spec) for option, spec in among(inputs)}


def shapes_in_stack(inputs: Specs, shape: Shape) -> dict[str, Shape]:
    return {option.name: option.shape_in_stack(spec, shape) for option, spec in among(inputs)}
