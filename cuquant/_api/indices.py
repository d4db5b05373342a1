"""Reads the key of `q[key]`, and applies it to the arrays that `q` holds."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .. import _backends
from .._backends.host import HOST
from .._integers import ceil_div
from .._spec import Array
from .fields import Fields, backend_of

ALL = slice(None)


class Index(NamedTuple):
    """An item for each axis: a slice, an integer or, once at most, an array that gathers."""

    items: Sequence[Any]
    gather_in_front: bool  # NumPy puts the gathered axes first if a slice parts the array from an integer

    def of(self, array: Array) -> Array:
        """Index one axis at a time, so that no library's rule for mixed indices applies."""
        slices = tuple(item if isinstance(item, slice) else ALL for item in self.items)
        if any(item != ALL for item in slices):
            array = array[slices]
        for axis, item in reversed([*enumerate(self.items)]):
            if not isinstance(item, slice):
                array = array[*[ALL] * axis, item, ...]
        if not self.gather_in_front:
            return array
        axis = next(axis for axis, item in enumerate(self.items) if is_gather(item))
        start = rank_after(self.items[:axis])
        gathered = range(start, start + self.items[axis].ndim)
        return array.transpose(*gathered, *(axis for axis in range(array.ndim) if axis not in gathered))

    @property
    def copies(self) -> bool:
        return any(map(is_array, self.items))

    @property
    def keeps_rows(self) -> bool:
        """Whether the result's rows are rows of the array, and not one row from each of its matrices."""
        rows = self.items[-2] if len(self.items) > 1 else ALL
        if not is_gather(rows):
            return isinstance(rows, slice)
        return not (self.gather_in_front and rank_after(self.items[:-2]))

    def in_blocks(self, sides: Sequence[int | None]) -> "Index":
        """The same index, into an array with one entry for each block of these sides."""
        items = [self._in_blocks(item, side) for item, side in zip(self.items, sides, strict=True)]
        return Index(items, self.gather_in_front and any(map(is_gather, items)))

    def in_runs(self, length: int) -> "Index":
        """The same index, into an array that holds so many columns in each of its own."""
        return self.in_blocks([*[1] * (len(self.items) - 1), length])

    @property
    def in_matrices(self) -> "Index":
        """The same index, into an array whose last two axes have length 1."""
        return self.in_blocks([*[1] * (len(self.items) - 2), None, None])

    def _in_blocks(self, item: Any, side: int | None) -> Any:
        if side is not None:
            return item if side == 1 or item == ALL else slice(item.start // side, ceil_div(item.stop, side))
        if isinstance(item, slice):  # of an axis that is one block
            return ALL
        if not is_array(item):
            return 0
        return np.zeros((*item.shape[:-1], 1) if self.keeps_rows else item.shape, int)


def rank_after(items: Sequence[Any]) -> int:
    """How many axes these items leave of the ones that they index."""
    return sum(1 if isinstance(item, slice) else np.ndim(item) for item in items)


def is_all(item: Any) -> bool:
    return isinstance(item, slice) and item == ALL


def is_run(item: Any) -> bool:
    """Whether it is a slice of step 1."""
    return isinstance(item, slice) and item.step is None


def is_array(item: Any) -> bool:
    """Indexing by one copies, even if it has no axes."""
    return hasattr(item, "dtype")


def is_gather(item: Any) -> bool:
    return bool(getattr(item, "ndim", 0))


def parsed(q: Fields, key: Any) -> Index:
    """An item for each axis of `q.shape`. A slice of step 1 is ALL, or has both its bounds."""
    keys = [_checked(q, item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = [place for place, item in enumerate(keys) if item is ...]
    if len(ellipses) > 1 or len(keys) - len(ellipses) > q.ndim:
        raise IndexError(f"too many indices for a Quantized of shape {q.shape}")
    if sum(map(is_gather, keys)) > 1:
        raise ValueError("a Quantized takes one integer array at a time")

    gap = ellipses[0] if ellipses else len(keys)
    before, after = keys[:gap], keys[gap + 1 :]
    items = [*before, *[ALL] * (q.ndim - len(before) - len(after)), *after]
    picks = [place for place, item in enumerate(keys) if item is not ... and not isinstance(item, slice)]
    in_front = any(map(is_gather, keys)) and picks[-1] - picks[0] >= len(picks)
    return Index([_normalized(item, size) for item, size in zip(items, q.shape, strict=True)], in_front)


def _normalized(item: Any, size: int) -> Any:
    if not isinstance(item, slice):
        return item
    taken = range(size)[item]
    if taken == range(size):
        return ALL
    if not taken:
        return slice(0, 0)
    return slice(taken.start, taken.stop) if taken.step == 1 else item


def _checked(q: Fields, item: Any) -> Any:
    if item is ... or isinstance(item, slice):
        return item
    if isinstance(item, list | range):
        item = np.asarray(item, None if len(item) else int)
    if isinstance(item, Integral) and not isinstance(item, bool):
        return int(item)
    if is_array(item):
        where, backend = _backends.backend_of(item, "index"), backend_of(q)
        if where not in (backend, HOST):
            raise ValueError(f"index must be where the codes are, in {backend}, got an array in {where}")
        if item.dtype.kind in "iu":
            return item
    raise TypeError(f"a Quantized takes ..., slices, integers and one integer array as indices, got {item!r}")
