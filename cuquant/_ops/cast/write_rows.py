"""Quantizing into the slots of a cache, in place. See kernels/cast/write_rows.cu."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ..._formats.layouts import ROW, Layout
from ..._formats.schemes import element_of
from ..._launch import Buffer, Part, Plan, fast_divmod, updates
from ..._launch.views import View, first_entry, folded, per_batch, view_in_place
from ..._reference import slots
from ..._spec import Array, Arrays, Shape, Spec, Specs
from ..base import Buffers, Operation, Orders, Partitioning
from ..common import blocks
from . import inputs, passes, sources
from .cast import Cast
from .options import TENSOR_SCALE, TENSOR_ZERO_POINT
from .quantize import Quantize
from .sources import ScaleSource
from .tilings import Job, Work

CODES, SCALES, ZERO_POINTS = _CACHE = "cache.codes", "cache.scales", "cache.zero_points"
_FIXED = TENSOR_SCALE.name, TENSOR_ZERO_POINT


@dataclass(frozen=True)
class WriteRows(Operation):
    """From "x", "rows" and any "tensor_scale", into CODES and, unless that is the only scale, SCALES.

    Zero points go as their scales do: into ZERO_POINTS, or from TENSOR_ZERO_POINT. A tensor scale for each
    matrix has the cache's leading axes.
    """

    cast: Cast
    layout: Layout = ROW
    order: Shape | None = None  # of the axes of "x" in memory

    @property
    def orders(self) -> Orders:
        return {"x": self.order}

    @property
    def _has_scale_per_matrix(self) -> bool:
        return bool(self.cast.choice.tensor_axes)

    def results(self, inputs: Specs) -> dict[str, Spec]:
        check_rows(inputs["rows"], self.cast.prologue.shape_after(inputs["x"])[0])
        return {name: inputs[name] for name in _CACHE if name in inputs}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        x, names = inputs["x"], [name for name in _CACHE if name in inputs]
        if not (inputs[CODES].size and x.size):
            return tuple(inputs[name] for name in names)
        live = (inputs["rows"] >= 0) & (inputs["rows"] < len(inputs[CODES]))
        rows = xp.where(live, inputs["rows"], 0)
        fixed = {name: inputs[name] for name in _FIXED if name in inputs}
        if self._has_scale_per_matrix:
            fixed = {name: array[rows] for name, array in fixed.items()}

        slots_share_tiles = self.layout.is_tiled and x.ndim == 2
        quantize = Quantize(self.cast, ROW if slots_share_tiles else self.layout)
        arrays = zip(quantize.array_names, quantize.reference(xp, {"x": x, **fixed}), strict=True)
        new = {f"cache.{name}": array for name, array in arrays}

        def written(name: str) -> Array:
            put = slots.put_swizzled if name == SCALES and slots_share_tiles else slots.put
            return put(xp, inputs[name], rows, live, new[name])

        return tuple(map(written, names))

    def plan(self, plan: Plan, operands: Buffers) -> None:
        cast, cache = self.cast, operands[CODES].spec
        if not (cache.size and operands["x"].spec.size):
            return
        block, slot_is_row = cast.scheme.block, len(cache.shape) == 2
        with (
            folded(plan, {"x": _as_batches(operands["x"])}, {}, keep_rows=True) as views,
            folded(plan, {"rows": per_batch(operands["rows"])}, {}, keep_rows=True) as row_views,
        ):
            x, rows = views["x"], row_views["rows"]
        codes, codes_stride = first_entry(_as_batches(operands[CODES]), CODES)
        codes = codes.as_codes(element_of(cast.scheme), x.shape[2])
        work = Work.ROW_SLOTS if slot_is_row else Work.MATRIX_SLOTS
        job = Job(x, codes, block, work, finds_scales=block is not None)
        read = inputs.of_cast(plan, job, None, None, cast.prologue.transform)

        strides = {"codes": codes_stride}  # between slots
        if self._has_scale_per_matrix:
            given, strides["given_scales"] = first_entry(per_batch(operands[TENSOR_SCALE.name]), SCALES)
            source = ScaleSource.given(given)
        else:
            source = sources.choose(plan, cast, read, operands)
        config, arguments = passes.encoder(cast, block, source)
        if TENSOR_ZERO_POINT in operands:
            given, strides["given_zero_points"] = _in_slot(
                per_batch(operands[TENSOR_ZERO_POINT]), ZERO_POINTS
            )
            arguments = {**arguments, "given_zero_points": given.per_batch}
        scales, scale_strides, scale_run = self._scales(operands, codes, read.tiles.pack)

        batches_per_entry = prod(cache.shape[1:-2])
        config = {
            **config,
            "SCALE_RUN": scale_run,
            "Row": rows.dtype,
            "ONE_BATCH_EACH": batches_per_entry == 1,
            "SLOT_IS_ROW": slot_is_row,
        }
        arguments = {
            **arguments,
            "codes": read.tiles.array(codes, updates),
            "scales": scales,
            "rows": rows.per_batch,
            "per_entry": fast_divmod(batches_per_entry),
            "slots": cache.shape[0],
            "slot_strides": strides | scale_strides,
        }
        read.launch(plan, "cast/write_rows", config, arguments)

    def _scales(self, operands: Buffers, codes: View, pack: int) -> tuple[Part, dict[str, int], int]:
        """The scales' writer, their strides between slots, and how many a thread writes at once."""
        block, layout = self.cast.scheme.block, self.layout
        if SCALES not in operands:
            return blocks.NO_SCALES, {}, 0
        view, stride = _in_slot(blocks.foldable(operands[SCALES], layout), SCALES)
        scales_per_element = view.dtype.itemsize // (layout.scale_type or view.dtype).itemsize
        strides, zero_points = {"scales": stride * scales_per_element}, None
        if ZERO_POINTS in operands:
            zero_points, strides["zero_points"] = _in_slot(operands[ZERO_POINTS], ZERO_POINTS)
        writer = blocks.Scales(view, codes.shape, block, layout, zero_points).updater()
        return writer, strides, passes.scale_run(pack, block, codes, view)

    def partitioning(self, inputs: Specs) -> Partitioning:
        """Every shard has every slot, and its part of the axes between."""
        rank, scheme = len(inputs["x"].shape), self.cast.scheme
        multiples, scale_axes, spanned = blocks.sharding(
            rank, scheme, self.layout, self.cast.prologue.transform
        )
        for axis in (0, *(spanned if scheme.block else ())):
            multiples[axis] = None
        cache_axes, scale_axes = (None, *range(1, rank)), (None, *scale_axes[1:])
        operands = {
            "x": tuple(range(rank)),
            "rows": (None,),
            CODES: cache_axes,
            SCALES: scale_axes,
            ZERO_POINTS: scale_axes,
        }
        for name in inputs.keys() & _FIXED:
            operands[name] = (
                cache_axes[:-2] if self._has_scale_per_matrix else (None,) * len(inputs[name].shape)
            )
        return Partitioning(tuple(multiples), operands)


def check_rows(rows: Spec, entries: int) -> None:
    if rows.dtype not in (np.int32, np.int64):
        raise TypeError(f"rows must be int32 or int64, got {rows.dtype}")
    if rows.shape != (entries,):
        raise ValueError(f"rows must have shape {(entries,)}, a slot for each entry of x, got {rows.shape}")


def _as_batches(buffer: Buffer) -> Buffer:
    """The buffer with at least a matrix in each slot."""
    return buffer if len(buffer.spec.shape) > 2 else buffer._replace(spec=buffer.spec.with_row_axis())


def _in_slot(buffer: Buffer, name: str) -> tuple[View, int]:
    """As `first_entry`, but a buffer that is one matrix is viewed whole."""
    return (view_in_place(buffer, name), 0) if len(buffer.spec.shape) == 2 else first_entry(buffer, name)
