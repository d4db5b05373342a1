"""An optional input beside an array. It owns its checks, and how it is sharded, stacked and folded."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from ..._launch import Buffer
from ..._spec import Shape, Spec, Specs
from ..base import Axes, Buffers

T = TypeVar("T")


class Option:
    """By default it has one value for each matrix of the array."""

    name: str
    whole_axis: int | None = None  # of the array, which must not be sharded

    def check(self, spec: Spec, shape: Shape, per_matrix: bool) -> None:
        """Check it against the array's `shape`. With `per_matrix`, each matrix has a tensor scale."""

    def axes(self, spec: Spec) -> Axes:
        """For each of its axes, the array's axis that it is sharded with."""
        return tuple(range(len(spec.shape)))

    def shape_in_stack(self, spec: Spec, shape: Shape) -> Shape:
        """Its shape in one of a stack of calls, where the array has this one."""
        return shape[:-2]

    def beside_array(self, buffer: Buffer, shape: Shape) -> Buffer | None:
        """The buffer with the array's rank, if the two must fold alike."""
        return None


class Options(tuple[Option, ...]):
    """All the options that an operation may be given."""

    def among(self, operands: Mapping[str, T]) -> Iterator[tuple[Option, T]]:
        return ((option, operands[option.name]) for option in self if option.name in operands)

    def check(self, inputs: Specs, shape: Shape, per_matrix: bool = False) -> None:
        for option, spec in self.among(inputs):
            option.check(spec, shape, per_matrix)

    def beside_array(self, operands: Buffers, shape: Shape) -> dict[str, Buffer]:
        found = {option.name: option.beside_array(buffer, shape) for option, buffer in self.among(operands)}
        return {name: buffer for name, buffer in found.items() if buffer}

    def whole_axes(self, inputs: Specs) -> list[int]:
        return [option.whole_axis for option, _ in self.among(inputs) if option.whole_axis is not None]

    def axes(self, inputs: Specs) -> dict[str, Axes]:
        return {option.name: option.axes(spec) for option, spec in self.among(inputs)}

    def shapes_in_stack(self, inputs: Specs, shape: Shape) -> dict[str, Shape]:
        return {option.name: option.shape_in_stack(spec, shape) for option, spec in self.among(inputs)}
