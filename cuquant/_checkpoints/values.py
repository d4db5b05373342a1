"""The values that a conversion reads, a slab at a time."""

import math
from collections.abc import Iterator

from .._formats.dtypes import FLOAT32
from .._measure.cost import sum_of_squares
from .._measure.dataset import slab_shapes
from .._measure.hardware import Device
from .._spec import Array
from .errors import ModelError
from .source import Source
from .stacks import StackReader


class Values:
    """Quantized tensors come as float32, to which dequantizing rounds nothing."""

    def __init__(self, source: Source, device: Device, slab_size: int) -> None:
        self._source = source
        self._xp = device.xp
        self._slab_size = slab_size
        self._stacks = StackReader(self._experts)

    def slabs(self, name: str) -> Iterator[tuple[Array, float]]:
        """Read a tensor in C order. Each slab comes with the sum of its squares."""
        if name in self._source.experts:
            return self._measured(name, self._cut(self._stacks.read(self._source.experts[name])))
        return self._measured(name, self._source.slabs(name, self._xp, self._slab_size))

    def whole(self, name: str) -> Array:
        """Read a tensor as float32."""
        slabs = [x.astype(FLOAT32, copy=False).reshape(-1) for x, _ in self.slabs(name)]
        return self._xp.concatenate(slabs).reshape(self._source.tensors[name].shape)

    def transposed_slabs(self, stack: str) -> Iterator[tuple[Array, float]]:
        """Read a stack as `slabs` does, but with each of its matrices transposed."""
        for expert in self._experts(stack):
            yield from self._measured(stack, self._cut(expert.T))

    def _experts(self, stack: str) -> Iterator[Array]:
        size = math.prod(self._source.checkpoint.tensors[stack].shape[1:])
        for slab in self._source.slabs(stack, self._xp, size):
            yield slab.reshape(slab.shape[-2:])

    def _cut(self, matrix: Array) -> Iterator[Array]:
        start = 0
        for rows, _ in slab_shapes(matrix.shape, self._slab_size):
            yield self._xp.ascontiguousarray(matrix[start : start + rows])
            start += rows

    def _measured(self, name: str, slabs: Iterator[Array]) -> Iterator[tuple[Array, float]]:
        for x in slabs:
            squares = sum_of_squares(x)
            if not math.isfinite(squares):
                raise not_finite(self._source, name)
            yield x, squares


def not_finite(source: Source, name: str) -> ModelError:
    return ModelError(f"{source.name}: {name} holds NaN or infinity")
