"""What is known of an array without its contents, and the checks that need no more."""

from collections.abc import Collection, Mapping, Sequence
from math import gcd, prod
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy, CuPy or JAX array
Arrays: TypeAlias = Mapping[str, Array]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

VECTOR_BYTES = 16


class Spec(NamedTuple):
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType
    misalignment: int = 0  # the address, modulo VECTOR_BYTES
    spare_rows: int = 0  # of padding below the last row, which only a new array owns

    @classmethod
    def dense(cls, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> "Spec":
        """A new array, whose axes lie in memory in `order`, slowest first."""
        strides, step = [0] * len(shape), dtype.itemsize
        for axis in reversed(order or range(len(shape))):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return cls(shape, tuple(strides), dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def transposed(self) -> "Spec":
        """With its last two axes swapped."""
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def broadcast(self, leading: Sequence[int], kept: int) -> "Spec":
        """With these axes in front of its last `kept` ones, by NumPy's rules."""
        own = len(self.shape) - kept
        steps = [stride if n > 1 else 0 for n, stride in zip(self.shape[:own], self.strides, strict=False)]
        strides = *[0] * (len(leading) - own), *steps, *self.strides[own:]
        return self._replace(shape=(*leading, *self.shape[own:]), strides=strides)

    def with_rank(self, rank: int) -> "Spec":
        """With as many axes of length 1 in front as that takes."""
        missing = rank - len(self.shape)
        return self._replace(shape=(1,) * missing + self.shape, strides=(0,) * missing + self.strides)

    def has_aligned_lines(self, alignment: int) -> bool:
        """Whether the last axis is contiguous, and each line of it begins at a multiple of so many bytes."""
        *leading, last = (stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True))
        return last == self.dtype.itemsize and gcd(self.misalignment, *leading) % alignment == 0

    def with_row_axis(self) -> "Spec":
        """With an axis of length 1 before the last."""
        shape, strides = self.shape, self.strides
        return self._replace(shape=(*shape[:-1], 1, shape[-1]), strides=(*strides[:-1], 0, strides[-1]))

    @property
    def padded(self) -> "Spec":
        """The array with its padding."""
        if not self.spare_rows:
            return self
        *batch, rows, cols = self.shape
        return self._replace(shape=(*batch, rows + self.spare_rows, cols), spare_rows=0)

    @property
    def extent(self) -> tuple[int, int]:
        """The bytes that the elements span, counted from the array's address."""
        if self.size == 0:
            return 0, 0
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + self.dtype.itemsize


Specs: TypeAlias = Mapping[str, Spec]


def check_outputs(outs: Specs, results: Specs) -> None:
    """Check the arrays that are to receive some of these results."""
    for name, out in outs.items():
        result = results[name]
        if out.shape != result.shape:
            raise ValueError(f"{name} must have shape {result.shape}, got {out.shape}")
        if out.dtype != result.dtype:
            raise TypeError(f"{name} must have dtype {result.dtype}, got {out.dtype}")
        span = out.dtype.itemsize
        for stride, n in sorted((abs(s), n) for s, n in zip(out.strides, out.shape, strict=True) if n > 1):
            if stride < span and out.size:
                raise ValueError(f"{name} must not overlap itself, got strides {out.strides} for {out.shape}")
            span += stride * (n - 1)


class OverlapCheck:
    """Refuses written operands that share a byte with another operand. Interleaved views pass.

    So does a result that is the very input that `in_place` names for it.
    """

    def __init__(self, operands: Specs, written: Collection[str], in_place: Mapping[str, str]) -> None:
        self.names, self.specs = [*operands], [*operands.values()]
        self.in_place = {
            (self.names.index(out), self.names.index(name))
            for out, name in in_place.items()
            if out in written and operands[out] == operands.get(name)
        }
        extents = [spec.extent for spec in self.specs]
        # Two operands can only meet if the distance between their addresses lies in a range.
        self.pairs = [
            (i, j, extents[j][0] - extents[i][1], extents[j][1] - extents[i][0])
            for i, name in enumerate(self.names)
            for j, other in enumerate(self.names)
            if name in written and (j < i or other not in written)
        ]

    def __call__(self, addresses: Sequence[int]) -> None:
        for i, j, low, high in self.pairs:
            distance = addresses[i] - addresses[j]
            if distance == 0 and (i, j) in self.in_place:
                continue
            if low < distance < high and _clash(self.specs[i], self.specs[j], distance):
                raise ValueError(f"{self.names[i]} must not share memory with {self.names[j]}")


def _clash(a: Spec, b: Spec, distance: int) -> bool:
    if distance == 0 and a.size == b.size == 1 and a.dtype == b.dtype:
        return False  # one element in place, such as a given scale that is also the output's
    return share_a_byte(a, b, distance)


def share_a_byte(a: Spec, b: Spec, distance: int) -> bool:
    """Whether two arrays overlap, of which `a` begins so many bytes after `b`."""

    # NumPy solves this exactly, and never follows the made-up addresses.
    def phantom(spec: Spec, address: int) -> Array:
        layout = {"shape": spec.shape, "strides": spec.strides, "typestr": f"|V{spec.dtype.itemsize}"}
        return np.asarray(
            SimpleNamespace(__array_interface__={"version": 3, "data": (address, True), **layout})
        )

    return bool(np.shares_memory(phantom(a, (1 << 48) + distance), phantom(b, 1 << 48)))
