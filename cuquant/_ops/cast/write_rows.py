"""Quantizing into the slots of a cache, in place. See kernels/cast/write_rows.cu."""

from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from ..._formats.layouts import ROW
from ..._formats.schemes import element_of
from ..._launch import Buffer, Part, Plan, fast_divmod, updates
from ..._launch.tiling import FEW_THREADS
from ..._launch.views import View, folded, per_batch, view_in_place
from ..._reference import slots
from ..._spec import VECTOR_BYTES, Array, Arrays, Spec, Specs
from ..base import Buffers, Orders, Partitioning
from . import blocks, inputs, passes
from .options import TENSOR_SCALE
from .quantize import TENSOR_ZERO_POINT, Quantize

CODES, SCALES, ZERO_POINTS = _CACHE = "cache.codes", "cache.scales", "cache.zero_points"


class WriteRows(NamedTuple):
    """From "x", "rows" and any "tensor_scale", into CODES and, unless that is the only scale, SCALES.

    Zero points go as their scales do: into ZERO_POINTS, or from TENSOR_ZERO_POINT.
    """

    cast: Quantize  # if it is `stacked`, the tensor scale has the cache's leading axes

    @property
    def orders(self) -> Orders:
        return self.cast.orders

    @property
    def transpose(self) -> None:
        return None

    def results(self, inputs: Specs) -> dict[str, Spec]:
        rows, entries = inputs["rows"], self.cast.shape_for(inputs["x"])[:1]
        if rows.dtype not in (np.int32, np.int64):
            raise TypeError(f"rows must be int32 or int64, got {rows.dtype}")
        if rows.shape != entries:
            raise ValueError(f"rows must have shape {entries}, a slot for each entry of x, got {rows.shape}")
        return {name: inputs[name] for name in _CACHE if name in inputs}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        x, rows, codes = inputs["x"], inputs["rows"], inputs[CODES]
        if not (codes.size and x.size):
            return tuple(inputs[name] for name in _CACHE if name in inputs)
        live = (rows >= 0) & (rows < len(codes))
        rows, given = xp.where(live, rows, 0), {"x": x}
        for name in inputs.keys() & {TENSOR_SCALE.name, TENSOR_ZERO_POINT}:
            given[name] = inputs[name][rows] if self.cast.stacked else inputs[name]
        shares_tiles = self.cast.layout.is_tiled and x.ndim == 2
        new, scales, *more = (self.cast._replace(layout=ROW) if shares_tiles else self.cast).reference(
            xp, given
        )
        codes = slots.put(xp, codes, rows, live, new)
        if SCALES not in inputs:
            return (codes,)
        put = slots.put_swizzled if shares_tiles else slots.put
        scales = put(xp, inputs[SCALES], rows, live, scales)
        if ZERO_POINTS not in inputs:
            return codes, scales
        return codes, scales, slots.put(xp, inputs[ZERO_POINTS], rows, live, more[-1])

    def plan(self, plan: Plan, operands: Buffers) -> None:
        cast, cache, x = self.cast, operands[CODES].spec, operands["x"]
        if not (cache.size and x.spec.size):
            return
        block, slot_is_row = cast.scheme.block, len(cache.shape) == 2
        with (
            folded(plan, {"x": _as_batches(x)}, {}, keep_rows=True) as views,
            folded(plan, {"rows": per_batch(operands["rows"])}, {}, keep_rows=True) as index,
        ):
            x_view, rows = views["x"], index["rows"]
        codes, codes_stride = _one_slot(_as_batches(operands[CODES]), CODES)
        codes = codes.as_codes(element_of(cast.scheme), x_view.shape[2])
        # With no scales to find, any tiles will do that suit a few rows.
        read = inputs.of_cast(plan, x_view, codes, None, block or (1, 128), None, cast.transform)
        by_rows = read.tiles.threads_down == 1 and not (read.tiles.span or blocks.spans_rows(block))
        if by_rows or (slot_is_row and read.tiles.rows > 1):
            # The kernel is short, and small CTAs end closer together.
            read = read._replace(tiles=read.tiles._replace(thread_rows=1, least_threads=FEW_THREADS))

        strides, given = {"codes": codes_stride}, None
        if cast.stacked:  # its scales lie in the slots
            given, strides["given_scales"] = _one_slot(per_batch(operands[TENSOR_SCALE.name]), SCALES)
        config, arguments = passes.cast_part(plan, read, cast, operands, None, given)
        if TENSOR_ZERO_POINT in operands:
            zero_point = per_batch(operands[TENSOR_ZERO_POINT])
            given, strides["given_zero_points"] = _in_slot(zero_point, ZERO_POINTS)
            arguments["given_zero_points"] = given.per_batch
        scales, scale_strides, run = self._scales(operands, codes, read.tiles.pack)

        per_entry = prod(cache.shape[1:-2])
        config |= {
            "SCALE_RUN": run,
            "Row": rows.dtype,
            "ONE_BATCH_EACH": per_entry == 1,
            "SLOT_IS_ROW": slot_is_row,
        }
        arguments |= {
            "codes": read.tiles.array(codes, updates),
            "scales": scales,
            "rows": rows.per_batch,
            "per_entry": fast_divmod(per_entry),
            "slots": cache.shape[0],
            "slot_strides": strides | scale_strides,
        }
        read.launch(plan, "cast/write_rows", config, arguments)

    def _scales(self, operands: Buffers, codes: View, pack: int) -> tuple[Part, dict[str, int], int]:
        """Their writer, the strides between slots, and how many a thread writes at once."""
        block, layout = self.cast.scheme.block, self.cast.layout
        if SCALES not in operands:
            return blocks.NO_SCALES, {}, 0
        view, stride = _in_slot(blocks.foldable(operands[SCALES], layout), SCALES)
        strides = {"scales": stride * view.dtype.itemsize // (layout.scale_type or view.dtype).itemsize}
        zero_points = None
        if ZERO_POINTS in operands:
            zero_points, strides["zero_points"] = _in_slot(operands[ZERO_POINTS], ZERO_POINTS)
        writer = blocks.Scales(view, codes.shape, block, layout, zero_points).updater()
        return writer, strides, passes.scale_run(pack, block, codes, view)

    def partitioning(self, inputs: Specs) -> Partitioning:
        """Every shard has every slot, and its part of the axes between."""
        rank, cast = len(inputs["x"].shape), self.cast
        multiples, scales, spanned = blocks.cuts(rank, cast.scheme, cast.layout, cast.transform, {})
        for axis in (0, *(spanned if cast.scheme.block else ())):
            multiples[axis] = None
        axes = (None, *range(1, rank))
        operands = {"x": (0, *axes[1:]), "rows": (None,), CODES: axes, SCALES: (None, *scales[1:])}
        operands[ZERO_POINTS] = operands[SCALES]
        for name in inputs.keys() & {TENSOR_SCALE.name, TENSOR_ZERO_POINT}:
            operands[name] = axes[:-2] if cast.stacked else (None,) * len(inputs[name].shape)
        return Partitioning(tuple(multiples), operands)

    def stack(self, inputs: Specs) -> None:
        return None


def _as_batches(buffer: Buffer) -> Buffer:
    """With a matrix or more to a slot."""
    shape, strides, *_ = spec = buffer.spec
    if len(shape) > 2:
        return buffer
    spec = spec._replace(shape=(shape[0], 1, shape[1]), strides=(strides[0], 0, strides[1]))
    return buffer._replace(spec=spec)


def _in_slot(buffer: Buffer, name: str) -> tuple[View, int]:
    """As `_one_slot`, but one matrix is all there is."""
    return (view_in_place(buffer, name), 0) if len(buffer.spec.shape) == 2 else _one_slot(buffer, name)


def _one_slot(buffer: Buffer, name: str) -> tuple[View, int]:
    """A view that is aligned as every slot is, and the stride between them."""
    (_, *shape), (stride, *strides), dtype, misalignment, _ = buffer.spec
    spec = Spec(tuple(shape), tuple(strides), dtype, gcd(misalignment, stride, VECTOR_BYTES) % VECTOR_BYTES)
    return view_in_place(buffer._replace(spec=spec), name), stride // dtype.itemsize
