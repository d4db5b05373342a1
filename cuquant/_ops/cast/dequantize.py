"""Dequantizing, and undoing a rotation with it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..._formats.dtypes import FLOAT32, ZERO_POINT
from ..._formats.layouts import ROW, Layout
from ..._formats.matrices import Transform
from ..._formats.schemes import Block, Scheme, element_of, scale_names, scales_shape, values_shape
from ..._launch import Gpu, Plan, reads, tiling, writes
from ..._launch.tiling import Tiling
from ..._launch.views import View, as_one_row, folded
from ..._reference import casts, elements, floats, layouts, transforms
from ..._spec import VECTOR_BYTES, Array, Arrays, DType, Shape, Spec, Specs
from ..base import Buffers, Operation, Orders, Partitioning, Stack, check_rank
from ..common import blocks
from ..common.masks import MASK
from ..hadamard import passes as hadamard
from .options import OPTIONS, TENSOR_SCALE, ZERO_POINTS

# Left alone, the compiler gives four shifted rows too many registers for this many CTAs on a multiprocessor.
_CTAS_OF_SHIFTED_ROWS = 5


@dataclass(frozen=True)
class Dequantize(Operation):
    """From the arrays of a `Quantized`, by their names there, to its values."""

    scheme: Scheme
    dtype: DType
    layout: Layout = ROW
    order: Shape | None = None  # of the result's axes in memory
    transform: Transform | None = None
    odd: bool = False  # the last half of each row's last byte is padding
    scale_per_matrix: bool = False  # the tensor scale has the leading axes of the codes

    @property
    def orders(self) -> Orders:
        return {"out": self.order}

    @cached_property
    def array_names(self) -> tuple[str, ...]:
        """The inputs that it always has."""
        return "codes", *scale_names(self.scheme)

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
        OPTIONS.check(inputs, shape, self.scale_per_matrix)
        return {"out": Spec.dense(shape, self.dtype, self.order)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        block, shape = self.scheme.block, values_shape(inputs["codes"].shape, self.scheme, self.odd)
        scales = layouts.by_rows(xp, inputs["scales"], self.layout.name, scales_shape(shape, block))
        scales = scales.astype(np.float32)
        if TENSOR_SCALE.name in inputs:
            tensor_scale = inputs[TENSOR_SCALE.name].reshape(
                (*shape[:-2], 1, 1) if self.scale_per_matrix else ()
            )
            scales = floats.as_is(xp, scales * tensor_scale)
        codes, element = inputs["codes"], element_of(self.scheme)
        spread = partial(casts.spread, xp, block=block, shape=shape)
        y = elements.decode(xp, codes, element, shape[-1], spread(inputs.get(ZERO_POINTS))) * spread(scales)
        if self.transform:
            y = transforms.hadamard(xp, y, self.transform, self.transform.width**-0.5, FLOAT32)
        y = casts.saturated(xp, y, self.dtype)
        return (casts.masked(xp, y, inputs[MASK.name]) if MASK.name in inputs else y,)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        out = operands["out"]
        if out.spec.size == 0:
            return
        block, layout, masked = (
            blocks.block_of(operands["codes"], self.scheme),
            self.layout,
            MASK.name in operands,
        )
        tensor_scales = TENSOR_SCALE.argument(plan, operands) if TENSOR_SCALE.name in operands else None
        inputs = {"codes": operands["codes"], "scales": blocks.foldable(operands["scales"], layout)}
        if ZERO_POINTS in operands:
            inputs[ZERO_POINTS] = operands[ZERO_POINTS]
        inputs |= OPTIONS.beside_array(operands, out.spec.shape)
        keep_rows = blocks.spans_rows(block) or masked or layout.is_tiled or TENSOR_SCALE.varies(operands)
        with folded(plan, inputs, {"y": out}, keep_rows=keep_rows) as views:
            y, mask = views["y"], MASK.part(views)
            codes = views["codes"]._replace(masked=masked).as_codes(element_of(self.scheme), y.shape[2])
            if block is None and not masked and not self.transform:
                codes, y = as_one_row(codes, y)
            stored = blocks.Scales(views["scales"], y.shape, block, layout, views.get(ZERO_POINTS))
            scales = stored.reader(tensor_scales)
            if self.transform:
                source = hadamard.Source(codes, mask, scales=scales)
                hadamard.along_rows(plan, source, y, self.transform, self.transform.width**-0.5)
                return
            tiles = _tiles(plan.gpu, codes, y, block, layout)
            shifts_four_rows = tiles.thread_rows == 4 and y.access(tiles.pack) == "Shifted"
            min_ctas = _CTAS_OF_SHIFTED_ROWS if shifts_four_rows and plan.gpu.arch >= 80 else 0
            arguments = {
                "codes": tiles.array(codes, reads),
                "y": tiles.array(y, writes),
                "scales": scales,
                "mask": mask,
            }
            tiles.launch(plan, "cast/dequantize", y.shape, {}, arguments, min_ctas=min_ctas)

    def partitioning(self, inputs: Specs) -> Partitioning:
        """The dimensions are the axes of the codes, so the last is counted in bytes."""
        axes = tuple(range(len(inputs["codes"].shape)))
        multiples, scale_axes, _ = blocks.sharding(len(axes), self.scheme, self.layout, self.transform)
        for axis in OPTIONS.whole_axes(inputs):
            multiples[axis] = None
        if multiples[-1]:
            multiples[-1] = None if self.odd else multiples[-1] // element_of(self.scheme).per_byte
        operands = {"codes": axes, "scales": scale_axes, ZERO_POINTS: scale_axes, "out": axes}
        return Partitioning(tuple(multiples), operands | OPTIONS.axes(inputs))

    def stack(self, inputs: Specs) -> Stack:
        return Stack(*self.stacked(inputs))

    def stacked(self, inputs: Specs) -> tuple["Dequantize", dict[str, Shape]]:
        """The operation for a stack of calls, and the shapes of each call's inputs."""
        scheme, shape = blocks.stacked(self.scheme, inputs["codes"].shape, keep_batches=True)
        scales = self.layout.spec(values_shape(shape, scheme, self.odd), scheme).shape
        shapes = {"codes": shape, "scales": scales, **OPTIONS.shapes_in_stack(inputs, shape)}
        if ZERO_POINTS in inputs:
            shapes[ZERO_POINTS] = scales
        return replace(self, scheme=scheme, order=None, scale_per_matrix=True), shapes


def _tiles(gpu: Gpu, codes: View, y: View, block: Block, layout: Layout) -> Tiling:
    has_scale_per_column = block is not None and block[1] == 1
    if not has_scale_per_column and (staged := tiling.staged(gpu, codes, y)):
        return staged
    # Four rows a thread share their scales, but shifting them all costs more than a few scales do.
    pays = has_scale_per_column or y.is_aligned(VECTOR_BYTES // y.dtype.itemsize)
    # The tiled scales of two rows share their sectors.
    return tiling.for_elementwise(
        codes, y, down_columns=blocks.spans_rows(block) and pays, paired_rows=layout.is_tiled
    )
