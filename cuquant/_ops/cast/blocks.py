"""A cast's blocks: how kernels find their scales, and where they let it be cut into shards or stacked."""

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
from ..._spec import Shape, Specs
from ..base import Axes
from . import options


def block_of(array: Buffer, scheme: Scheme) -> Block:
    """The block as kernels see it. A vector is one row, unless it has a whole matrix's scale."""
    if len(array.spec.shape) > 1 or scheme.block is None or spans_matrix(scheme.block):
        return scheme.block
    return 1, scheme.block[1]


def spans_rows(block: Block) -> bool:
    return block is not None and block[0] != 1


def config(block: Block) -> dict[str, Any]:
    """`Block`, in kernels/formats/layouts.cuh."""
    rows, cols = block or (None, None)
    return {"ROWS": rows or "WHOLE", "COLS": cols or "WHOLE", "ONE_SCALE": block is None}


NO_SCALES = Part({"Element": "float32", "ADDRESSING": "Addressing::Strided"}, {"zero_points": None})


def foldable(scales: Buffer, layout: Layout) -> Buffer:
    """With as many axes as the codes: each batch of tiled scales is one row."""
    if not layout.is_tiled:
        return scales
    shape, strides, *_ = spec = scales.spec
    return scales._replace(
        spec=spec._replace(shape=(*shape[:-1], 1, shape[-1]), strides=(*strides[:-1], 0, strides[-1]))
    )


class Scales(NamedTuple):
    """Of an array of `values`. See kernels/formats/layouts.cuh."""

    view: View
    values: Shape
    block: Block
    layout: Layout
    zero_points: View | None = None

    def reader(self, tensor_scales: dict[str, Any] | None) -> Part:
        tensor = {"tensor_scales": tensor_scales} if tensor_scales else {}
        return self._part({"TWO_LEVELS": bool(tensor)}, reads, tensor)

    def writer(self, spare_rows: int) -> Part:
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

    def _part(
        self, constants: dict[str, Any], pointer: Callable[[int], Any], arguments: dict[str, Any]
    ) -> Part:
        view, layout, zeros = self.view, self.layout, self.zero_points
        arguments = {
            "data": pointer(view.slot),
            **arguments,
            "zero_points": zeros and Part({}, {"data": pointer(zeros.slot), "strides": zeros.strides}),
        }
        types = {"Block": config(self.block), "Element": layout.scale_type or view.dtype}
        return Part(
            {**types, "ADDRESSING": f"Addressing::{layout.addressing}", **constants},
            {"strides": view.strides, "padded_cols": align(self._shape[2], layout.multiples[1]), **arguments},
        )


def cuts(
    rank: int, scheme: Scheme, layout: Layout, transform: Transform | None, inputs: Specs
) -> tuple[list[int | None], Axes, Shape]:
    """Each axis's multiple, the axes that the scales run along, and those that a block spans whole."""
    sides = [None] * rank if scheme.block is None else [*[1] * rank, *scheme.block][-rank:]
    scales = tuple(axis if side else None for axis, side in enumerate(sides)) if scheme.block else ()
    cols = (sides[-1] or 1) * layout.multiples[1]
    cols = lcm(cols, element_of(scheme).per_byte, transform.width if transform else 1)
    multiples: list[int | None] = [*(side or 1 for side in sides[:-1]), cols]
    if layout.is_tiled:
        multiples[-2:] = [layout.multiples[0] * (sides[-2] or 1), None] if rank > 1 else [None]
        scales = scales[:-1] or (None,)
    for option, _ in options.among(inputs):
        if option.whole_axis:
            multiples[option.whole_axis] = None
    return multiples, scales, tuple(axis for axis, side in enumerate(sides) if not side)


def stacked(scheme: Scheme, shape: Shape, *, keep_batches: bool = False) -> tuple[Scheme, Shape]:
    """A scheme and a shape under which arrays in a stack share no block."""
    shape = (1, *shape) if len(shape) == 1 else shape
    if scheme.block is not None:
        return scheme, shape
    return replace(scheme, block=(None, None)), shape if keep_batches else (prod(shape[:-1]), shape[-1])
