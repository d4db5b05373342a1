"""Taking rows of a table, plain or quantized. See kernels/layers/lookup.cu."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._formats.layouts import ROW
from ..._formats.schemes import element_of, scales_shape
from ..._launch import Plan, reads
from ..._reference import layouts
from ..._spec import Array, Arrays, DType, Spec, Specs
from ..base import Buffers
from ..cast.dequantize import Dequantize
from ..cast.options import TENSOR_SCALE, ZERO_POINTS
from ..common import blocks
from ..matmul.inputs import OperandInputs
from . import matrices
from .matrices import INT32, LocalOperation, check_operand, shape_of_rank, view_of


@dataclass(frozen=True)
class Lookup(LocalOperation):
    """The values of the "rows" of a "table", whose inputs are named as a product's operand's are.

    A row that is out of range gives zeros.
    """

    reader: Dequantize | None
    dtype: DType

    @property
    def _table(self) -> OperandInputs:
        return OperandInputs("table", self.reader)

    def results(self, inputs: Specs) -> dict[str, Spec]:
        table = self._table.shape(inputs)
        if len(table) != 2 or not table[0]:
            raise ValueError(f"table must be a matrix with at least one row, got shape {table}")
        rows = shape_of_rank(inputs, "rows", "count")
        check_operand(inputs, "rows", rows, INT32)
        return {"out": Spec.dense((*rows, table[1]), self.dtype)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        arrays = self._table.among(inputs)
        is_present = (inputs["rows"] >= 0) & (inputs["rows"] < len(arrays["codes"]))
        rows = xp.where(is_present, inputs["rows"], 0)
        values = self._dequantized(xp, arrays, rows) if self.reader else arrays["codes"][rows]
        return (xp.where(is_present[:, None], values.astype(self.dtype), np.zeros((), self.dtype)),)

    def _dequantized(self, xp: Any, arrays: Arrays, rows: Array) -> Array:
        """Give each of these rows its own copy of its blocks' scales, and dequantize only them."""
        assert self.reader
        reader, scheme = replace(self.reader, dtype=self.dtype, layout=ROW), self.reader.scheme
        taken = {**arrays, "codes": arrays["codes"][rows]}
        if scheme.block:
            height, row_bytes = arrays["codes"].shape
            shape = scales_shape((height, row_bytes * self._table.per_byte - reader.odd), scheme.block)
            block_rows = rows // (scheme.block[0] or height)
            taken["scales"] = layouts.by_rows(xp, arrays["scales"], self.reader.layout.name, shape)[
                block_rows
            ]
            if ZERO_POINTS in arrays:
                taken[ZERO_POINTS] = arrays[ZERO_POINTS][block_rows]
            reader = replace(reader, scheme=replace(scheme, block=(1, scheme.block[1])))
        return reader.reference(xp, taken)[0]

    def plan(self, plan: Plan, operands: Buffers) -> None:
        arrays, shape = self._table.among(operands), operands["out"].spec.shape
        table, scales = view_of(arrays["codes"], "table"), None
        if reader := self.reader:
            table = table.as_codes(element_of(reader.scheme), shape[1])
            stored = view_of(blocks.foldable(arrays["scales"], reader.layout), "scales")
            zero_points = view_of(arrays[ZERO_POINTS], ZERO_POINTS) if ZERO_POINTS in arrays else None
            tensor_scale = TENSOR_SCALE.argument(plan, arrays) if TENSOR_SCALE.name in arrays else None
            layout = blocks.Scales(stored, table.shape, reader.scheme.block, reader.layout, zero_points)
            scales = layout.reader(tensor_scale)
        arguments = {
            "table": matrices.matrix(table, reads),
            "scales": scales,
            "rows": matrices.reader(operands, "rows", 1),
            "out": matrices.writer(operands, "out"),
            "table_rows": table.shape[1],
        }
        matrices.launch_packs(plan, "lookup", shape, {}, arguments)
