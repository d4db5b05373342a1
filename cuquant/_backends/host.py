"""NumPy arrays, through the reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._ops import Operation
from .._spec import Array, Arrays, Spec
from .base import Addressable


class Host(Addressable):
    def __str__(self) -> str:
        return "NumPy"

    def run(self, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
        return self.interpret(operation, inputs, outs)

    def check_writable(self, array: Array, name: str) -> None:
        if not array.flags.writeable or not array.dtype.isnative:
            raise ValueError(f"{name} must be writable and in native byte order")

    def address(self, array: Array) -> int:
        return int(np.asarray(array).__array_interface__["data"][0])

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        return np.asarray(array)

    def peek(self, array: Array) -> np.ndarray[Any, Any]:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray[Any, Any], spec: Spec) -> Array:
        if array.strides == spec.strides and not spec.spare_rows:
            return array
        memory = np.zeros(spec.padded.extent[1], np.uint8)
        result = np.ndarray(spec.shape, spec.dtype, memory, strides=spec.strides)
        result[...] = array
        return result

    def assign(self, out: Array, values: np.ndarray[Any, Any]) -> None:
        if values is not out:
            out[...] = values


HOST = Host()
