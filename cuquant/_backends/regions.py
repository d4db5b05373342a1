"""Finds what an array shares its memory with, however it was made from the arrays that are known."""

import weakref
from collections.abc import Iterable
from typing import Any

from .._spec import Array, share_a_byte
from .base import Addressable


def owner_of(array: Array) -> int:
    """Identify what a NumPy or CuPy array is a view of. A view of a view has the same `base`."""
    return id(array if array.base is None else array.base)


class Regions:
    """Arrays that each belong to a holder, for as long as that exists."""

    def __init__(self) -> None:
        self.by_owner: dict[int, dict[weakref.ref[Any], list[Array]]] = {}

    def add(self, holder: object, arrays: Iterable[Array]) -> None:
        for array in arrays:
            owner = owner_of(array)
            holders = self.by_owner.setdefault(owner, {})
            key = weakref.ref(holder, lambda gone, owner=owner: self._forget(owner, gone))  # type: ignore[misc]
            held = holders.setdefault(key, [])
            if not any(array is each for each in held):
                held.append(array)

    def holder_of(self, backend: Addressable, array: Array) -> Any:
        """A holder of any byte of `array`, or None."""
        for holder, held in [*self.by_owner.get(owner_of(array), {}).items()]:
            for other in held:
                distance = backend.address(array) - backend.address(other)
                if share_a_byte(backend.spec(array), backend.spec(other), distance):
                    return holder()
        return None

    def _forget(self, owner: int, holder: "weakref.ref[Any]") -> None:
        holders = self.by_owner.get(owner, {})
        holders.pop(holder, None)
        if not holders:
            self.by_owner.pop(owner, None)


FROZEN = Regions()


def refuse_frozen(backend: Addressable, name: str, array: Array) -> None:
    """Call this before anything writes to `array`."""
    if owner_of(array) in FROZEN.by_owner and FROZEN.holder_of(backend, array):
        raise ValueError(
            f"{name} is frozen, or shares memory with an array that is: write to a copy.deepcopy"
        )
