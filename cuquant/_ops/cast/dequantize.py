"""Dequantizing, and undoing a rotation with it."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._formats.dtypes import FLOAT32, ZERO_POINT
from ..._formats.layouts import ROW, Layout
from ..._formats.matrices import Transform
from ..._formats.schemes import Scheme, element_of, scales_shape, values_shape
from ..._launch import Plan, reads, tiling, writes
from ..._launch.views import as_one_row, folded
from ..._reference import casts, elements, floats, layouts, transforms
from ..._spec import Array, Arrays, DType, Shape, Spec, Specs
from ..base import Buffers, Orders, Partitioning, Stack, check_rank
from ..hadamard import passes as hadamard
from . import blocks, options
from .options import MASK, TENSOR_SCALE

ZERO_POINTS = "zero_points"


class Dequantize(NamedTuple):
    """From "codes", "scales", the ZERO_POINTS of an element that has them, and any options."""

    scheme: Scheme
    dtype: DType
    layout: Layout = ROW
    order: Shape | None = None  # of the result's axes in memory
    transform: Transform | None = None
    odd: bool = False  # the last half of each row's last byte is padding
    stacked: bool = False  # each batch has its own tensor_scale

    @property
    def orders(self) -> Orders:
        return {"out": self.order}

    @property
    def transpose(self) -> None:
        return None

    def results(self, inputs: Specs) -> dict[str, Spec]:
        codes, scales, layout = inputs["codes"], inputs["scales"], self.layout.name
        check_rank(codes, "codes")
        shape = values_shape(codes.shape, self.scheme, self.odd)
        dtype, expected = element_of(self.scheme).dtype, self.layout.spec(shape, self.scheme)
        if codes.dtype != dtype:
            raise TypeError(f"codes must be {dtype} for {self.scheme}, got {codes.dtype}")
        if scales.dtype != expected.dtype:
            raise TypeError(f"scales must be {expected.dtype} in layout {layout!r}, got {scales.dtype}")
        if scales.shape != expected.shape:
            raise ValueError(
                f"scales must have shape {expected.shape} for codes of shape {codes.shape}, "
                f"block {self.scheme.block} and layout {layout!r}, got {scales.shape}"
            )
        if zero_points := inputs.get(ZERO_POINTS):
            if zero_points.dtype != ZERO_POINT:
                raise TypeError(f"zero_points must be {ZERO_POINT}, got {zero_points.dtype}")
            if zero_points.shape != scales.shape:
                raise ValueError(
                    f"zero_points must have the scales' shape {scales.shape}, got {zero_points.shape}"
                )
        if self.transform and shape[-1] % self.transform.width:
            raise ValueError(f"rotation.block must divide the width, got {self.transform.width} for {shape}")
        for option, spec in options.among(inputs):
            option.check(spec, shape, self.stacked)
        return {"out": Spec.dense(shape, self.dtype, self.order)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        block, shape = self.scheme.block, values_shape(inputs["codes"].shape, self.scheme, self.odd)
        scales = layouts.by_rows(xp, inputs["scales"], self.layout.name, scales_shape(shape, block))
        scales = scales.astype(np.float32)
        if (tensor := inputs.get(TENSOR_SCALE.name)) is not None:
            scales = floats.as_is(xp, scales * tensor.reshape((*shape[:-2], 1, 1) if self.stacked else ()))
        codes, element = inputs["codes"], element_of(self.scheme)
        spread = partial(casts.spread, xp, block=block, shape=shape)
        y = elements.decode(xp, codes, element, shape[-1], spread(inputs.get(ZERO_POINTS))) * spread(scales)
        if self.transform:
            y = transforms.hadamard(xp, y, self.transform, self.transform.width**-0.5, FLOAT32)
        y = casts.saturated(xp, y, self.dtype)
        return (casts.masked(xp, y, inputs[MASK.name]) if MASK.name in inputs else y,)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        if operands["out"].spec.size == 0:
            return
        block, layout = blocks.block_of(operands["codes"], self.scheme), self.layout
        masked = MASK.name in operands
        tensor = TENSOR_SCALE.argument(plan, operands) if TENSOR_SCALE.name in operands else None
        inputs = {"codes": operands["codes"], "scales": blocks.foldable(operands["scales"], layout)}
        if ZERO_POINTS in operands:
            inputs[ZERO_POINTS] = operands[ZERO_POINTS]
        tall = blocks.spans_rows(block)
        keep_rows = tall or masked or layout.is_tiled or TENSOR_SCALE.varies(operands)
        with folded(
            plan,
            inputs | options.beside_array(operands, operands["out"].spec.shape),
            {"y": operands["out"]},
            keep_rows=keep_rows,
        ) as views:
            y, mask = views["y"], MASK.part(views)
            codes = views["codes"]._replace(masked=masked).as_codes(element_of(self.scheme), y.shape[2])
            if block is None and not masked and not self.transform:
                codes, y = as_one_row(codes, y)
            scales = blocks.Scales(views["scales"], y.shape, block, layout, views.get(ZERO_POINTS)).reader(
                tensor
            )
            if self.transform:
                source = hadamard.Source(codes, mask, scales=scales)
                hadamard.along_rows(plan, source, y, self.transform, self.transform.width**-0.5)
                return
            # Four rows a thread share their scales, but shifting them all costs more than a few scales do.
            narrow, aligned = block is not None and block[1] == 1, y.is_aligned(16 // y.dtype.itemsize)
            staged = None if narrow else tiling.staged(plan.gpu, codes, y)
            # The tiled scales of two rows share their sectors.
            tiles = staged or tiling.for_elementwise(
                codes, y, down_columns=tall and (narrow or aligned), paired_rows=layout.is_tiled
            )
            arrays = {"codes": tiles.array(codes, reads), "y": tiles.array(y, writes)}
            # Left alone, the compiler gives four shifted rows too many registers for a fifth CTA.
            crowded = tiles.thread_rows == 4 and y.access(tiles.pack) == "Shifted" and plan.gpu.arch >= 80
            arguments = {**arrays, "scales": scales, "mask": mask}
            tiles.launch(plan, "cast/dequantize", y.shape, {}, arguments, min_ctas=5 * crowded)

    def partitioning(self, inputs: Specs) -> Partitioning:
        axes = tuple(range(len(inputs["codes"].shape)))
        multiples, scales, _ = blocks.cuts(len(axes), self.scheme, self.layout, self.transform, inputs)
        if multiples[-1]:
            multiples[-1] = None if self.odd else multiples[-1] // element_of(self.scheme).per_byte
        optional = options.axes(inputs)
        optional |= {ZERO_POINTS: scales} if ZERO_POINTS in inputs else {}
        return Partitioning(tuple(multiples), {"codes": axes, "scales": scales, **optional, "out": axes})

    def stack(self, inputs: Specs) -> Stack:
        scheme, shape = blocks.stacked(self.scheme, inputs["codes"].shape, keep_batches=True)
        scales = self.layout.spec(values_shape(shape, scheme, self.odd), scheme).shape
        optional = options.shapes_in_stack(inputs, shape)
        optional |= {ZERO_POINTS: scales} if ZERO_POINTS in inputs else {}
        cast = self._replace(scheme=scheme, order=None, stacked=True)
        return Stack(cast, {"codes": shape, "scales": scales, **optional})
