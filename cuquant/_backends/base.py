"""What every back end can do: describe its arrays, and put them through the reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from .._ops import Operation
from .._spec import VECTOR_BYTES, Array, Arrays, DType, OverlapCheck, Shape, Spec, Specs, check_outputs

Function: TypeAlias = Callable[..., Sequence[Array]]

NO_OUTS: Arrays = {}


class Backend(ABC):
    xp: Any = np  # the namespace of its arrays

    @abstractmethod
    def run(self, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]: ...

    @abstractmethod
    def interpret(self, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
        """As `run`, through the reference."""

    @abstractmethod
    def spec(self, array: Array) -> Spec: ...

    def specs(self, arrays: Arrays) -> dict[str, Spec]:
        return {name: self.spec(array) for name, array in arrays.items()}

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]: ...

    @abstractmethod
    def from_numpy(self, array: np.ndarray[Any, Any], spec: Spec) -> Array:
        """An array of this back end with these values, laid out as `spec` says. It may be `array` itself."""

    def peek(self, array: Array) -> np.ndarray[Any, Any] | None:
        """The array's values, if they are on the host already."""
        return None

    def relaid(self, array: Array, spec: Spec) -> Array:
        """As `from_numpy`, of one of its own arrays."""
        return self.from_numpy(array, spec)

    def typed(self, array: Array, dtype: DType) -> Array:
        """The same bits."""
        return array.view(dtype)

    def placed_as(self, new: Array, old: Array) -> Array:
        """`new`, which takes the place of `old`, spread over devices as that was."""
        return new

    def current(self) -> AbstractContextManager[Any]:
        """Inside it, `xp` works on this back end's device."""
        return nullcontext()

    def keep_for_graphs(self, *temporaries: object) -> None:  # noqa: B027
        """Keep memory that is about to be dropped, if a graph that uses it is being captured."""

    def counters(self, seed: Any, shape: Shape) -> Array | None:
        """Each row's seed and first index, if arrays here can be stacked or sharded behind our back."""
        return None

    def with_derivative(self, function: Function, formula: Function, *inputs: Any) -> Sequence[Array]:
        """`function(*inputs)`, whose derivatives are taken to be those of `formula(*inputs)`."""
        return function(*inputs)


class Addressable(Backend):
    """For arrays that have an address and strides, and can be written."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def assign(self, out: Array, values: np.ndarray[Any, Any]) -> None: ...

    def spec(self, array: Array) -> Spec:
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        return Spec(array.shape, array.strides, dtype, self.address(array) % VECTOR_BYTES)

    def interpret(self, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
        results, check_overlap = checked(operation, self.specs(inputs), self.specs(outs))
        check_overlap([self.address(array) for array in (*inputs.values(), *outs.values())])
        with np.errstate(all="ignore"):  # NaN and overflow have defined results
            values = operation.reference(np, {name: _native(self.to_numpy(a)) for name, a in inputs.items()})
        if not (outs := outs or {name: inputs[name] for name in updated_by(inputs, results)}):
            return [
                self.from_numpy(np.asarray(v), spec) for v, spec in zip(values, results.values(), strict=True)
            ]
        for name, value in zip(results, values, strict=True):
            self.assign(outs[name], np.asarray(value))
        return [*outs.values()]


def checked(operation: Operation, inputs: Specs, outs: Specs) -> tuple[Specs, OverlapCheck]:
    """Check the inputs and any outputs. Returns the results and the overlap check."""
    results = operation.results(inputs)
    if outs:
        check_outputs(outs, results)
    elif outs := {name: inputs[name] for name in updated_by(inputs, results)}:
        check_outputs(outs, results)
        inputs = {name: spec for name, spec in inputs.items() if name not in outs}
    return results, OverlapCheck(inputs, outs, getattr(operation, "in_place", {}))


def updated_by(inputs: Mapping[str, Any], results: Specs) -> list[str]:
    return [name for name in results if name in inputs]


def _native(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return array if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder("="))
