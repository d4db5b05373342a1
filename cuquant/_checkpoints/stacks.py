"""Experts that are stacked in one tensor, seen as a matrix for each expert and projection.

That is the one layout in which loaders read quantized experts of every scheme. transformers also has a
stacked one for block FP8, but drops its scales wherever it dequantizes, as on a CPU or an A100.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from .._spec import Array
from .._storage.files import Stored

GATE_UP, DOWN = ".experts.gate_up_proj", ".experts.down_proj"


class ExpertMatrix(NamedTuple):
    stack: str
    expert: int
    outputs: slice  # of the expert's, once it is (out, in)
    is_transposed: bool  # the stack is (experts, in, out)
    stored: Stored  # as if it lay alone where the stack does


def expert_matrices(tensors: Mapping[str, Stored]) -> dict[str, ExpertMatrix]:
    """Name the matrices in each layer's pair of stacks, in the order of their bytes."""
    matrices: dict[str, ExpertMatrix] = {}
    for name in tensors:
        if name.endswith(GATE_UP):
            matrices |= _of_layer(name.removesuffix(GATE_UP), tensors)
    return {} if matrices.keys() & tensors.keys() else matrices


def _of_layer(layer: str, tensors: Mapping[str, Stored]) -> dict[str, ExpertMatrix]:
    gate_up, down = layer + GATE_UP, layer + DOWN
    # Experts with biases are gpt-oss's, whose gate and up are interleaved.
    if down not in tensors or f"{gate_up}_bias" in tensors:
        return {}
    shapes = tensors[gate_up].shape, tensors[down].shape
    if any(len(shape) != 3 or 0 in shape for shape in shapes):
        return {}
    experts, down_rows, down_cols = tensors[down].shape
    if tensors[gate_up].shape == (experts, 2 * down_cols, down_rows):
        is_transposed, hidden, inner = False, down_rows, down_cols
    elif tensors[gate_up].shape == (experts, down_cols, 2 * down_rows):
        is_transposed, hidden, inner = True, down_cols, down_rows
    else:
        return {}

    # Each projection's first output and shape.
    projections = {
        gate_up: {"gate_proj": (0, (inner, hidden)), "up_proj": (inner, (inner, hidden))},
        down: {"down_proj": (0, (hidden, inner))},
    }
    matrices = {}
    for stack, held in projections.items():
        whole = tensors[stack]
        size = whole.size * hidden * inner // math.prod(whole.shape)
        for expert in range(experts):
            for projection, (first, shape) in held.items():
                outputs, stored = slice(first, first + shape[0]), whole._replace(shape=shape, size=size)
                name = f"{layer}.experts.{expert}.{projection}.weight"
                matrices[name] = ExpertMatrix(stack, expert, outputs, is_transposed, stored)
    return matrices


class StackReader:
    """Cuts matrices from stacks, and holds one expert at a time.

    Asked for them in order, it reads each stack once from start to end, which is what a checksum needs.
    """

    def __init__(self, read_experts: Callable[[str], Iterator[Array]]) -> None:
        self._read_experts = read_experts
        self._stack: str | None = None
        self._unread: Iterator[Array] = iter(())
        self._number = -1
        self._expert: Array = None

    def read(self, matrix: ExpertMatrix) -> Array:
        if matrix.stack != self._stack or matrix.expert < self._number:
            self._stack, self._unread, self._number = matrix.stack, self._read_experts(matrix.stack), -1
        while self._number < matrix.expert:
            self._expert, self._number = next(self._unread), self._number + 1
        by_outputs = self._expert.T if matrix.is_transposed else self._expert
        return by_outputs[matrix.outputs]
