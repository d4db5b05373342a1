"""What rounding needs to know of a layer's inputs. It is summed batch by batch."""

import numpy as np

from .._api.matmul import matmul
from .._formats.dtypes import FLOAT32
from .._spec import Array


class Statistics:
    """The sums of products of a layer's inputs with themselves, and with what the layer should make up for.

    The latter are kept apart for two halves of the samples, so that each half can check the other.
    """

    def __init__(self) -> None:
        self.rows = 0
        self.gram: Array = 0  # (in, in)
        self.shortfalls: dict[int, Array] = {}  # (out, in), by half

    def add(self, inputs: Array) -> None:
        """Count a matrix of inputs."""
        self.rows += len(inputs)
        self.gram += _summed_over_rows(inputs, inputs)

    def add_shortfall(self, inputs: Array, shortfall: Array, half: int) -> None:
        """Count what should be added to the outputs for these inputs."""
        self.shortfalls[half] = self.shortfalls.get(half, 0) + _summed_over_rows(shortfall, inputs)

    def carry_through(self, weight: Array) -> None:
        """Turn shortfalls of the inputs themselves into those of their products with a weight."""
        self.shortfalls = {half: weight @ sums for half, sums in self.shortfalls.items()}


def _summed_over_rows(a: Array, b: Array) -> Array:
    """``a.T @ b`` in float32: on tensor cores for 16 bits, and otherwise by the arrays' own BLAS."""
    if a.dtype.itemsize == 2 and not isinstance(a, np.ndarray):
        return matmul(a.T, b, dtype=FLOAT32)
    wide = a.astype(FLOAT32, copy=False)
    # NumPy does half the work if it sees the same array twice.
    return wide.T @ (wide if b is a else b.astype(FLOAT32, copy=False))
