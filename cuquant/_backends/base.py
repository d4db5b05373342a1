"""What every back end can do: describe its arrays, and put them through the reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from .._ops import Operation
from .._spec import VECTOR_BYTES, Array, Arrays, DType, OverlapCheck, Spec, Specs, check_outputs

Function: TypeAlias = Callable[..., Sequence[Array]]

NO_OUTS: Arrays = {}


class Backend(ABC):
    xp: Any = np  # the namespace of its arrays
    is_traced = False  # a call may be stacked with others, or sharded, after it is made

    @abstractmethod
    def run(self, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
        """Compute the results. Each goes into the input or the out that has its name, or into a new array."""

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
        """Inside it, `xp` works on this back end's device, and allocates for any graph being captured."""
        return nullcontext()

    def await_writes(self) -> None:
        """Return once no work that was queued earlier can still write to this back end's arrays."""
        return

    def compiled(self, function: Callable[..., Array], *arrays: Array, **static: Any) -> Array:
        """Call ``function(xp, *arrays, **static)``, as one program where that is faster."""
        return function(self.xp, *arrays, **static)

    def key_data(self, array: Array) -> Array:
        """The integers in a key for random numbers. Any other array is returned as it is."""
        return array

    def with_derivative(self, function: Function, formula: Function, *inputs: Any) -> Sequence[Array]:
        """`function(*inputs)`, whose derivatives are taken to be those of `formula(*inputs)`."""
        return function(*inputs)


class Addressable(Backend):
    """For arrays that have an address and strides, and can be written."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def assign(self, out: Array, values: np.ndarray[Any, Any]) -> None: ...

    def check_writable(self, array: Array, name: str) -> None:
        """Refuse an array that its library has marked as read-only."""

    def spec(self, array: Array) -> Spec:
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        return Spec(array.shape, array.strides, dtype, self.address(array) % VECTOR_BYTES)

    def interpret(self, operation: Operation, inputs: Arrays, outs: Arrays) -> Sequence[Array]:
        results, check_overlap = checked(operation, self.specs(inputs), self.specs(outs))
        given = {**inputs, **outs}
        check_overlap([self.address(array) for array in given.values()])
        for name in results:
            if name in given:
                self.check_writable(given[name], name)
        with np.errstate(all="ignore"):  # NaN and overflow have defined results
            values = operation.reference(np, {name: _native(self.to_numpy(a)) for name, a in inputs.items()})

        def delivered(name: str, value: Array) -> Array:
            if name not in given:
                return self.from_numpy(np.asarray(value), results[name])
            self.assign(given[name], np.asarray(value))
            return given[name]

        return [delivered(name, value) for name, value in zip(results, values, strict=True)]


def checked(operation: Operation, inputs: Specs, outs: Specs) -> tuple[Specs, OverlapCheck]:
    """Check the inputs and any outs. Return the results, and the check of the operands' addresses."""
    results, given = operation.results(inputs), {**inputs, **outs}
    written = {name: spec for name, spec in given.items() if name in results}
    check_outputs(written, results)
    return results, OverlapCheck(given, written.keys(), operation.in_place)


def _native(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return array if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder("="))
