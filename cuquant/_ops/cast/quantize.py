"""Quantizing, and its first pass on its own. Their plans are in passes.py."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..._formats.dtypes import FLOAT32, ZERO_POINT
from ..._formats.layouts import ROW, Layout
from ..._formats.schemes import codes_shape, element_of, scale_names
from ..._launch import Plan
from ..._reference import layouts, noise
from ..._spec import Array, Arrays, Shape, Spec, Specs
from ..base import Buffers, Computation, Operation, Orders, Partitioning, Shard, Stack
from ..common import blocks
from ..common.masks import MASK
from . import passes
from .cast import MATRIX_AXES, Cast
from .norm import SUM
from .options import COUNTERS, MAXIMA, OPTIONS, RESIDUAL, TENSOR_SCALE, WEIGHT


@dataclass(frozen=True)
class Quantize(Operation):
    """From "x" and any OPTIONS to "out.codes", "out.scales" and the other arrays of a `Quantized`."""

    cast: Cast
    layout: Layout = ROW
    order: Shape | None = None  # of the axes of "x" in memory

    @property
    def orders(self) -> Orders:
        return {"x": self.order}

    @property
    def in_place(self) -> dict[str, str]:
        return {SUM: RESIDUAL.name}

    @cached_property
    def array_names(self) -> tuple[str, ...]:
        """The first results, by their names in a `Quantized`. Any of the norm's follow them."""
        return "codes", *scale_names(self.cast.scheme)

    def results(self, inputs: Specs) -> dict[str, Spec]:
        scheme, prologue = self.cast.scheme, self.cast.prologue
        shape, scale_per_matrix = prologue.shape_after(inputs["x"]), bool(self.cast.choice.tensor_axes)
        OPTIONS.check(inputs, inputs["x"].shape, scale_per_matrix)
        scales = self.layout.spec(shape, scheme)
        specs = {
            "codes": Spec.dense(codes_shape(shape, scheme), element_of(scheme).dtype),
            "scales": scales,
            "tensor_scale": Spec.dense(shape[:-2] if scale_per_matrix else (), FLOAT32),
            "zero_points": Spec.dense(scales.shape, ZERO_POINT),
        }
        results = {f"out.{name}": specs[name] for name in self.array_names}
        return results | prologue.norm.results(inputs) if prologue.norm else results

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        values, *of_norm = self.cast.prologue.reference(xp, inputs)
        scaling = self.cast.choose_scales(xp, values, inputs)
        tensor_scale = scaling.tensor_scale
        arrays = {
            "codes": self.cast.encode(xp, values, scaling, inputs),
            "scales": layouts.laid_out(xp, scaling.scales, self.layout.name),
            "tensor_scale": None if tensor_scale is None else tensor_scale.reshape(tensor_scale.shape[:-2]),
            "zero_points": scaling.zero_points,
        }
        return *(arrays[name] for name in self.array_names), *of_norm

    def plan(self, plan: Plan, operands: Buffers) -> None:
        passes.quantize(plan, self.cast, self.layout, operands)

    def partitioning(self, inputs: Specs) -> Partitioning:
        cast, axes = self.cast, tuple(range(len(inputs["x"].shape)))
        norm, gate, transform = cast.prologue
        multiples, scale_axes, spanned = blocks.sharding(len(axes), cast.scheme, self.layout, transform)
        for axis in OPTIONS.whole_axes(inputs):
            multiples[axis] = None
        if norm or (gate and not gate.interleaved):
            multiples[-1] = None
        elif gate and multiples[-1]:
            multiples[-1] *= 2

        if cast.has_two_levels:
            spanned = axes[-cast.choice.tensor_axes :]
        elif cast.choice.search:  # a block's errors are summed on one device
            multiples, spanned = [None if axis in spanned else m for axis, m in enumerate(multiples)], ()
        operands = {
            "x": axes,
            **OPTIONS.axes(inputs),
            "out.codes": axes,
            "out.scales": scale_axes,
            "out.zero_points": scale_axes,
            "out.tensor_scale": axes[:-2] if cast.choice.tensor_axes else (),
            SUM: axes,
        }
        return Partitioning(
            tuple(multiples),
            operands,
            spanned=() if cast.is_given_scale(inputs) else spanned,
            passes=(FirstPass(cast), self),
            localized=self._localized,
        )

    def _localized(self, shard: Shard, inputs: Arrays) -> Arrays:
        """Have the counters begin at the shard's first column."""
        if COUNTERS.name not in inputs or shard.places[-1] is None:
            return {}
        width = self.cast.prologue.shape_after(inputs["x"])[-1]
        return {COUNTERS.name: noise.advanced(shard.xp, inputs[COUNTERS.name], shard.places[-1], width)}

    def stack(self, inputs: Specs) -> Stack | None:
        stack = stacked_cast(self.cast, inputs)
        if stack is None:
            return None
        cast, shapes = stack
        return Stack(replace(self, cast=cast, order=None), shapes, broadcast=[[WEIGHT.name]])


def stacked_cast(cast: Cast, inputs: Specs) -> tuple[Cast, dict[str, Shape]] | None:
    """A cast under which the calls in a stack share no scale, and each call's shapes, if there is one."""
    scheme, choice, shape = cast.scheme, cast.choice, inputs["x"].shape
    is_number = choice.tensor_scale is not None  # which is the same for every call
    if scheme.block is None and MASK.name in inputs and not is_number:
        return None
    if scheme.block is not None or not is_number:
        scheme, shape = blocks.stacked(scheme, shape)
    if cast.has_two_levels and not is_number:
        if not inputs["x"].size:
            return None
        choice = choice._replace(tensor_axes=choice.tensor_axes or len(shape))
    if TENSOR_SCALE.name in inputs:
        choice = choice._replace(tensor_axes=MATRIX_AXES)
    return cast._replace(scheme=scheme, choice=choice), {"x": shape, **OPTIONS.shapes_in_stack(inputs, shape)}


@dataclass(frozen=True)
class FirstPass(Computation):
    """Finds the MAXIMA of a cast whose scales span devices, as bits, which order as the magnitudes do."""

    cast: Cast

    def results(self, inputs: Specs) -> dict[str, Spec]:
        shape = self.cast.maxima_shape(self.cast.prologue.shape_after(inputs["x"]))
        return {MAXIMA: Spec.dense(shape, np.dtype(np.uint32))}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        values, *_ = self.cast.prologue.reference(xp, inputs)
        return (self.cast.find_maxima(xp, values).view(np.uint32),)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        passes.first_pass(plan, self.cast, operands)
