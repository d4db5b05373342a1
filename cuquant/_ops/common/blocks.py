"""A scheme's blocks: how kernels find their scales, and where they let an array be sharded or stacked."""

from collections.abc import Callable
from dataclasses import replace
from math import lcm, prod
from typing import Any, NamedTuple

from ..._formats.layouts import ROW, Layout
from ..._formats.matrices import Transform
from ..._formats.schemes import Block, Scheme, element_of, scales_shape, spans_matrix
from ..._integers import align
from ..._launch import Buffer, Part, reads, updates, writes
from ..._launch.views import View
from ..._spec import Shape
from ..base import Axes


def block_of(array: Buffer, scheme: Scheme) -> Block:
    """The block as kernels see it. A vector is one row, unless it has a whole matrix's scale."""
    if len(array.spec.shape) > 1 or scheme.block is None or spans_matrix(scheme.block):
        return scheme.block
    return 1, scheme.block[1]


def spans_rows(block: Block) -> bool:
    return block is not None and block[0] != 1


def config(block: Block) -> dict[str, Any]:
    """The config of `Block`, in kernels/formats/layouts.cuh."""
    rows, cols = block or (None, None)
    return {"ROWS": rows or "WHOLE", "COLS": cols or "WHOLE", "ONE_SCALE": block is None}


NO_SCALES = Part({"Element": "float32", "ADDRESSING": "Addressing::Strided"}, {"zero_points": None})


def foldable(scales: Buffer, layout: Layout) -> Buffer:
    """The scales with as many axes as the codes have. Each matrix of tiled scales is one row."""
    return scales._replace(spec=scales.spec.with_row_axis()) if layout.is_tiled else scales


class Scales(NamedTuple):
    """The scales of an array whose shape is `values`, as parts of kernels/formats/layouts.cuh."""

    view: View
    values: Shape
    block: Block
    layout: Layout
    zero_points: View | None = None

    def reader(self, tensor_scales: dict[str, Any] | None) -> Part:
        tensor = {"tensor_scales": tensor_scales} if tensor_scales else {}
        return self._part({"TWO_LEVELS": bool(tensor)}, reads, tensor)

    def writer(self, spare_rows: int) -> Part:
        """A writer that also zeroes the padding."""
        _, rows, cols = self._shape
        padded_rows = align(rows, self.layout.multiples[0]) if self.layout.is_tiled else rows + spare_rows
        arguments = {"rows": rows, "cols": cols, "padded_rows": padded_rows}
        return self._part({"PADDED": self.layout is not ROW}, writes, arguments)

    def updater(self) -> Part:
        """A writer that leaves the other scales, and the padding, as they are."""
        return self._part({"PADDED": False}, updates, {})

    @property
    def _shape(self) -> Shape:
        return scales_shape(self.values, self.block) or (1, 1, 1)

    def _part(self, constants: dict[str, Any], pointer: Callable[[int], Any], more: dict[str, Any]) -> Part:
        view, layout, zeros = self.view, self.layout, self.zero_points
        types = {"Block": config(self.block), "Element": layout.scale_type or view.dtype}
        arguments = {
            "strides": view.strides,
            "padded_cols": align(self._shape[2], layout.multiples[1]),
            "data": pointer(view.slot),
            **more,
            "zero_points": zeros and Part({}, {"data": pointer(zeros.slot), "strides": zeros.strides}),
        }
        return Part({**types, "ADDRESSING": f"Addressing::{layout.addressing}", **constants}, arguments)


class Sharding(NamedTuple):
    """Where a quantized array may be sharded."""

    multiples: list[int | None]  # of a shard's length along each axis, or None if that must stay whole
    scale_axes: Axes  # for each axis of the scales, the array's axis that it runs along
    spanned: Shape  # the axes that one block spans whole


def sharding(rank: int, scheme: Scheme, layout: Layout, transform: Transform | None) -> Sharding:
    """A shard has whole blocks, bytes, rotations and words or tiles of the layout."""
    sides = [None] * rank if scheme.block is None else [*[1] * rank, *scheme.block][-rank:]
    scale_axes = tuple(axis if side else None for axis, side in enumerate(sides)) if scheme.block else ()
    tile_rows, tile_cols = layout.multiples
    cols = lcm((sides[-1] or 1) * tile_cols, element_of(scheme).per_byte, transform.width if transform else 1)
    multiples: list[int | None] = [*(side or 1 for side in sides[:-1]), cols]
    if layout.is_tiled:
        multiples[-2:] = [tile_rows * (sides[-2] or 1), None] if rank > 1 else [None]
        scale_axes = scale_axes[:-1] or (None,)
    return Sharding(multiples, scale_axes, tuple(axis for axis, side in enumerate(sides) if not side))


def stacked(scheme: Scheme, shape: Shape, *, keep_batches: bool = False) -> tuple[Scheme, Shape]:
    """A scheme and a shape under which arrays in a stack share no block."""
    shape = (1, *shape) if len(shape) == 1 else shape
    if scheme.block is not None:
        return scheme, shape
    return replace(scheme, block=(None, None)), shape if keep_batches else (prod(shape[:-1]), shape[-1])
