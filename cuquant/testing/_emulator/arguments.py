"""A launch's arguments, checked against the kernel's parameters. It works on copies of the arrays."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..._integers import align
from ..._spec import VECTOR_BYTES, Array
from . import elements
from .launch import READABLE, WRITABLE, Parameter, Region

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
_GAP = 2**20  # between arrays, so that an index past one does not reach the next
_ALIGNMENT = 512  # of CuPy's allocations
_AS_CUPY = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_KINDS = {"O": "a pointer", "f": "a float", "i": "an integer", "V": "a struct"}


class Arguments:
    """Arrays that share memory share it in the copy, and each keeps its strides and its alignment."""

    def __init__(self, args: Sequence[Any], parameters: Sequence[Parameter]) -> None:
        if len(args) != len(parameters):
            raise TypeError(f"the kernel takes {len(parameters)} arguments, got {len(args)}")
        given = [_checked(i, *pair) for i, pair in enumerate(zip(args, parameters, strict=True))]
        self.arrays = {i: value for i, value in enumerate(given) if isinstance(value, np.ndarray)}
        self.places, size = _placed(self.arrays)
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
        self.memory, self.rights = memory[-memory.ctypes.data % _ALIGNMENT :][:size], np.zeros(size, np.uint8)
        self.parameters, self.copies = parameters, {i: self._bytes(self.memory, i) for i in self.arrays}
        self.load()
        for i, array in self.arrays.items():
            self._bytes(self.rights, i)[...] |= READABLE | WRITABLE * array.flags.writeable
        start = self.memory.ctypes.data
        self.values = [
            np.uintp(start + self.places[i]).tobytes() if i in self.arrays else v for i, v in enumerate(given)
        ]
        self.region = Region(start, size, self.rights.ctypes.data)

    def _bytes(self, memory: Bytes, i: int) -> Bytes:
        array = self.arrays[i]
        return np.ndarray(
            (*array.shape, array.itemsize), np.uint8, memory, self.places[i], (*array.strides, 1)
        )

    def load(self) -> None:
        for i, array in self.arrays.items():
            self.copies[i][...] = _bytes_of(array)

    def write_back(self) -> None:
        for i, array in self.arrays.items():
            if (self.copies[i] != _bytes_of(array)).any() and array.flags.writeable:
                _bytes_of(array)[...] = self.copies[i]

    def may_be_padded(self, i: int) -> bool:
        return self.parameters[i].element.kind == "V"

    def place_of(self, address: int) -> str:
        """In words, if it is in or near an array."""
        offsets = {i: address - self.memory.ctypes.data - place for i, place in self.places.items()}
        for i, offset in offsets.items():
            if -_GAP // 2 < offset < self.arrays[i].nbytes + _GAP // 2:
                return f"offset {offset} in args[{i}], which has {self.arrays[i].nbytes} bytes"
        return "" if address else "a null pointer"


def _bytes_of(array: Array) -> Bytes:
    result: Bytes = np.asarray(array)[..., None].view(np.uint8)
    return result


def _placed(arrays: dict[int, Array]) -> tuple[dict[int, int], int]:
    """Where each one's first element goes, and the size of the whole."""
    places, end, shift = {}, 0, 0
    reach = 0  # of the arrays so far, in their own memory
    for (low, high), i in sorted((byte_bounds(array), i) for i, array in arrays.items()):
        if low >= reach:
            shift = align(end + _GAP, _ALIGNMENT) + low % VECTOR_BYTES - low
        reach = max(reach, high)
        places[i], end = arrays[i].ctypes.data + shift, reach + shift
    return places, end + _GAP


def _checked(i: int, value: Any, parameter: Parameter) -> Array | bytes:
    """An array for a pointer, and otherwise the bytes that CuPy would pass."""
    wanted = f"args[{i}] is {_KINDS[parameter.kind]}"
    if isinstance(value, np.ndarray) and (value.dtype.hasobject or not value.dtype.isnative):
        raise TypeError(f"args[{i}] must hold numbers in native byte order, got dtype {value.dtype}")
    if parameter.kind == "O":
        if value is not None and not isinstance(value, np.ndarray):
            raise TypeError(f"{wanted}, which takes a NumPy array or None, got {type(value).__name__}")
        if value is not None and not elements.takes(parameter.element, value.dtype):
            name = elements.name_of(parameter.element)
            raise TypeError(
                f"args[{i}] points to {name}, got an array of {value.dtype}: pass array.astype({name!r}), "
                "or array.view(np.uint8) if the kernel is meant to reinterpret its bytes"
            )
        return bytes(parameter.size) if value is None else value
    scalar: Any = _AS_CUPY[type(value)](value) if type(value) in _AS_CUPY else value
    if not isinstance(scalar, np.generic) and not (isinstance(scalar, np.ndarray) and scalar.size == 1):
        raise TypeError(f"{wanted}, which takes a NumPy scalar, got {type(value).__name__}")
    kind = "i" if scalar.dtype.kind in "biu" else scalar.dtype.kind
    if scalar.nbytes != parameter.size or parameter.kind not in (kind, "V"):
        got = f"a Python {type(value).__name__}, which CuPy passes as " * (scalar is not value) + str(
            scalar.dtype
        )
        example = {"f": "float", "i": "int"}.get(parameter.kind)
        advice = f": pass np.{example}{8 * parameter.size}" if example else ""
        raise TypeError(f"{wanted} of {parameter.size} bytes, got {got}{advice}")
    return bytes(scalar.tobytes())
