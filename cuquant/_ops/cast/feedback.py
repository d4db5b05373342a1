"""Rounding a few columns of a weight with error feedback. See kernels/cast/feedback.cu."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._formats.dtypes import FLOAT32, ZERO_POINT
from ..._formats.schemes import Scheme, element_of, rule_of
from ..._formats.search import Factors
from ..._integers import ceil_div
from ..._launch import Buffer, Plan, reads, writes
from ..._launch.entry import Pointer
from ..._reference import feedback
from ..._reference.floats import divide
from ..._spec import Array, Arrays, Spec, Specs
from ..base import Buffers, Operation, Partitioning
from . import search

MOST_COLUMNS = 128  # with which a CTA's slots fit in every GPU's shared memory
_THREADS = 64
_SLOT_BYTES = 5  # an error and a code
_CODES = np.dtype(np.uint8)


@dataclass(frozen=True)
class Feedback(Operation):
    """From float32 "values" of (columns, rows) and a square "factor", to "errors" and "codes".

    Column `c` is rounded from ``values[c] - factor[c, :c] @ errors[:c]``, and its error is what that loses,
    over ``factor[c, c]``. The codes are one to a byte.

    With `factors`, each row is one block. It gets the candidate scale whose squared errors are least, under
    any "tensor_scale", and there are "scales" and any "zero_points" of (1, rows) too. Without, each value has
    its own of "given_steps" and of any "given_zeros", as float32. It may then have a "previous" rounded
    value too, and its error is then how far it moves from that.
    """

    scheme: Scheme
    factors: Factors | None

    def results(self, inputs: Specs) -> dict[str, Spec]:
        columns, rows = shape = inputs["values"].shape
        assert 0 < columns <= MOST_COLUMNS
        assert all(spec.dtype == FLOAT32 for spec in inputs.values())
        results = {"errors": Spec.dense(shape, FLOAT32), "codes": Spec.dense(shape, _CODES)}
        if self.factors:
            results["scales"] = Spec.dense((1, rows), rule_of(self.scheme).dtype)
            if element_of(self.scheme).has_zero_point:
                results["zero_points"] = Spec.dense((1, rows), ZERO_POINT)
        return results

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        values, factor = inputs["values"], inputs["factor"]
        if self.factors:
            tensor_scale = inputs.get("tensor_scale")
            return feedback.best_of_trials(xp, values, factor, self.scheme, self.factors, tensor_scale)
        steps = inputs["given_steps"]
        zero_points = inputs["given_zeros"].astype(ZERO_POINT) if "given_zeros" in inputs else None
        grid = feedback.Grid(steps, divide(xp, np.float32(1), steps), zero_points)
        return feedback.rounded_in_turn(
            xp, values, factor, element_of(self.scheme), grid, inputs.get("previous")
        )

    def plan(self, plan: Plan, operands: Buffers) -> None:
        columns, rows = operands["values"].spec.shape
        candidates = len(self.factors.values) if self.factors else 1
        trials = 1 << (candidates - 1).bit_length()
        config = {
            "Code": element_of(self.scheme).type,
            "Rule": f"rules::{self.scheme.scale}",
            "StoredScale": rule_of(self.scheme).dtype,
            "Factors": search.config(self.factors) if self.factors else None,
            "TRIALS": trials,
            "REVISES": "previous" in operands,
        }
        arguments: dict[str, Any] = {"columns": columns, "rows": rows}
        for name, buffer in operands.items():
            access = writes if name in ("errors", "codes", "scales", "zero_points") else reads
            arguments[name] = access(buffer.slot) if name == "tensor_scale" else _matrix(buffer, access)
        plan.launch(
            "cast/feedback",
            config,
            arguments,
            ctas=ceil_div(rows * trials, _THREADS),
            threads=_THREADS,
            shared_bytes=columns * _THREADS * _SLOT_BYTES,
        )

    def partitioning(self, inputs: Specs) -> Partitioning:
        """The rows do not depend on one another."""
        whole = {"factor": (None, None), "tensor_scale": ()}
        return Partitioning(
            (1,), {name: whole.get(name, (None, 0)) for name in (*inputs, *self.results(inputs))}
        )


def _matrix(buffer: Buffer, access: Callable[[int], Pointer]) -> dict[str, Any]:
    column_stride, row_stride = (stride // buffer.spec.dtype.itemsize for stride in buffer.spec.strides)
    return {"data": access(buffer.slot), "column_stride": column_stride, "row_stride": row_stride}
