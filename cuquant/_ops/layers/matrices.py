"""What these operations share: checks, and the matrices of kernels/layers/matrix.cuh."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from ..._integers import ceil_div
from ..._launch import Buffer, Part, Plan, fast_divmod, reads, writes
from ..._launch.entry import Pointer
from ..._launch.views import View, view_in_place
from ..._spec import DType, Shape, Spec, Specs
from ..base import Buffers, Operation, Partitioning

INT32: DType = np.dtype(np.int32)
PACK = 8  # the values of a row that a thread takes
THREADS = 128  # few, so that the next product's CTAs fit beside these
MIN_CTAS = 6  # told no number, the compiler saves registers by waiting for one load after another


class LocalOperation(Operation):
    """One that takes its operands whole. A model is sharded by `shard_map`, which gives it local ones."""

    def partitioning(self, inputs: Specs) -> Partitioning:
        operands = {**inputs, **self.results(inputs)}
        return Partitioning((), {name: (None,) * len(spec.shape) for name, spec in operands.items()})


def check_operand(inputs: Specs, name: str, shape: Shape, dtype: DType | None = None) -> None:
    spec = inputs[name]
    if dtype is not None and spec.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {spec.dtype}")
    if spec.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {spec.shape}")


def shape_of_rank(inputs: Specs, name: str, *axes: str) -> Shape:
    """The shape of an operand that must have these axes."""
    shape = inputs[name].shape
    if len(shape) != len(axes):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), got {shape}")
    return shape


def view_of(buffer: Buffer, name: str) -> View:
    """View a vector as one row, and any axes before the last two as batches."""
    return view_in_place(buffer._replace(spec=buffer.spec.with_rank(max(len(buffer.spec.shape), 2))), name)


def as_rows(dense: Buffer) -> Buffer:
    """Join the leading axes of a new array."""
    *leading, cols = dense.spec.shape
    return dense._replace(spec=Spec.dense((prod(leading), cols), dense.spec.dtype))


def matrix(view: View, pointer: Callable[[int], Pointer], pack: int = PACK) -> Part:
    """Describe a `Reader` or a `Writer`, of which a thread moves so many elements at once."""
    return view.part(pointer, view.access(pack, shift=False))


def reader(operands: Buffers, name: str, pack: int = PACK) -> Part | None:
    """Describe an operand as a `Reader`, if the call has it."""
    return matrix(view_of(operands[name], name), reads, pack) if name in operands else None


def writer(operands: Buffers, name: str, pack: int = PACK) -> Part:
    return matrix(view_of(operands[name], name), writes, pack)


def launch_packs(
    plan: Plan, kernel: str, shape: Shape, config: dict[str, Any], arguments: dict[str, Any]
) -> None:
    """Launch a kernel that has a thread for each pack of a matrix, which it finds in its `PackGrid`."""
    rows, cols = shape
    across = ceil_div(cols, PACK)
    grid = {"rows": rows, "cols": cols, "across": fast_divmod(across)}
    ctas = ceil_div(rows * across, THREADS)
    plan.launch(
        f"layers/{kernel}", config, {**arguments, "grid": grid}, ctas=ctas, threads=THREADS, min_ctas=MIN_CTAS
    )
