"""Indexing and transposing a `Quantized`. Both work on the codes' axes, where the quantized one is last."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import _backends
from .._backends.base import Addressable
from .._backends.host import HOST
from .._formats.layouts import LAYOUTS
from .._formats.schemes import element_of, scales_shape
from .._integers import align, ceil_div
from .._spec import Array
from . import scales
from .axes import to_last

if TYPE_CHECKING:
    from .quantized import Quantized

_ALL = slice(None)


class _Index(NamedTuple):
    """An entry for each axis: a slice, an integer or, once at most, an array of rank 1 or more."""

    items: Sequence[Any]
    in_front: bool  # NumPy puts the array's axes first if a slice parts it from an integer

    def of(self, array: Array) -> Array:
        """One axis at a time, so that no library's rule for mixed indices applies."""
        slices = tuple(item if isinstance(item, slice) else _ALL for item in self.items)
        if any(item != _ALL for item in slices):
            array = array[slices]
        for axis, item in reversed([*enumerate(self.items)]):
            if not isinstance(item, slice):
                array = array[*[_ALL] * axis, item, ...]
        if self.in_front:
            start, rank = next((self.place(a), i.ndim) for a, i in enumerate(self.items) if _is_gather(i))
            gathered = range(start, start + rank)
            array = array.transpose(*gathered, *(axis for axis in range(array.ndim) if axis not in gathered))
        return array

    def place(self, axis: int) -> int:
        """How many axes those before `axis` become."""
        return sum(1 if isinstance(item, slice) else np.ndim(item) for item in self.items[:axis])

    @property
    def keeps_rows(self) -> bool:
        """Whether the axis before the last is still there, or one that an array has put in its place."""
        row = self.items[-2] if len(self.items) > 1 else _ALL
        return isinstance(row, slice) or (_is_gather(row) and not (self.in_front and self.place(-2)))

    def in_blocks(self, sides: Sequence[int | None]) -> "_Index":
        items = [*self.items]
        for axis, (item, side) in enumerate(zip(self.items, sides, strict=True)):
            if side is None and isinstance(item, slice):
                items[axis] = _ALL
            elif side is None:
                shape = (*item.shape[:-1], 1) if self.keeps_rows else np.shape(item)
                items[axis] = np.zeros(shape, int) if _is_array(item) else 0
            elif side != 1 and item != _ALL:
                items[axis] = slice(item.start // side, ceil_div(item.stop, side))
        return _Index(items, self.in_front and any(map(_is_gather, items)))

    @property
    def in_matrices(self) -> "_Index":
        return self.in_blocks([*[1] * (len(self.items) - 2), None, None])


def indexed(q: "Quantized", key: Any) -> "Quantized":
    scales.check_shapes(q)
    in_order = _parsed(q, key)
    order, shape, sides = to_last(q.axis, q.ndim), scales.shape_of(q), scales.sides_of(q)
    index = in_order._replace(items=[in_order.items[axis] for axis in order])
    for axis, item in enumerate(index.items):
        _check(q, item, axis - q.ndim, f"axis {order[axis]}")

    result, per_byte, cols = q.__copy__(), element_of(q.scheme).per_byte, index.items[-1]
    result.codes = index.in_blocks([*[1] * (q.ndim - 1), per_byte]).of(q.codes)
    result._odd = q._odd if cols == _ALL else bool(cols.stop % per_byte)
    later = [item for item in in_order.items[order[-1] + 1 :] if not (index.in_front and _is_gather(item))]
    result.axis = -1 - _Index(later, False).place(len(later))
    is_copy = any(map(_is_array, index.items))
    if (block := q.scheme.block) is not None:
        if not index.keeps_rows and result.ndim > 1:  # each row had a block's scales, and keeps them
            result.scheme = replace(q.scheme, block=(1, block[1]))
        if not _cut_scales(q, result, index.in_blocks(sides)) and not is_copy:
            result.codes, is_copy = result.codes.copy(), True  # a write to the codes alone would spoil `q`
        if q.zero_points is not None:
            result.zero_points = index.in_blocks(sides).of(q.zero_points)
        ends = [(i, side, n) for i, side, n in zip(index.items, sides, shape, strict=True) if side != 1]
        result._shares_blocks |= any(not _ends_block(*end) for end in ends)
    result._shares_blocks |= not _ends_block(cols, per_byte, shape[-1])

    if q.masked_m is not None:
        result.masked_m = index.in_matrices.of(q.masked_m[..., None, None])[..., 0, 0]
    for name in scales.tensor_names(q.scheme):
        _cut_tensor_scale(q, result, name, index)
    return _detached(result) if is_copy else result


def _detached(q: "Quantized") -> "Quantized":
    """Finish a copy, whose codes and blocks' scales are its own already."""
    q._shares_blocks = q._shares_tensor_scale = False
    # JAX never writes in place, and joins under jit know a common scale by its identity.
    if isinstance(_backends.backend_of(q.codes, "codes"), Addressable):
        for name in scales.tensor_names(q.scheme):
            setattr(q, name, getattr(q, name).copy())
    return q


def _cut_scales(q: "Quantized", result: "Quantized", index: _Index) -> bool:
    """Returns whether they could be cut as they lie."""
    layout, shape, (*rest, cols) = LAYOUTS[q.layout], scales.shape_of(result), index.items
    *_, height, width = 1, *scales_shape(scales.shape_of(q), q.scheme.block)
    rows, word = rest[-1] if rest else _ALL, layout.multiples[1]
    if not layout.is_tiled and _is_aligned(cols, word, width):
        stored = index.in_blocks([*[1] * len(rest), word]).of(q.scales)
        is_copy = any(map(_is_array, rest))
        result.scales = scales.restrided(stored, q.layout, shape, result.scheme) if is_copy else stored
    elif layout.is_tiled and cols == _ALL and _is_aligned(rows, layout.multiples[0], height):
        pitch, tall = align(width, word), layout.multiples[0]
        tiles = rows if rows == _ALL else slice(rows.start * pitch, align(rows.stop, tall) * pitch)
        result.scales = index._replace(items=[*rest[:-1], tiles]).of(q.scales)
    else:
        result.scales = scales.laid_out(index.of(scales.by_rows(q)), layout, shape, result.scheme)
        return False
    return True


def _cut_tensor_scale(q: "Quantized", result: "Quantized", name: str, index: _Index) -> None:
    scale, is_cut = getattr(q, name), [not _is_all(item) for item in index.items]
    if not scales.is_stacked(scale, q.codes):
        result._shares_tensor_scale |= any(is_cut)
        return
    result._shares_tensor_scale |= any(is_cut[scale.ndim :])
    scale = index.in_matrices.of(scales.per_matrix(scale, q.codes)[..., None, None])
    if index.keeps_rows or result.ndim == 1:
        setattr(result, name, scale[..., 0, 0] if result.ndim > 1 else scale[0, ...])
    elif q.scheme.block is None:
        result.scheme, result._shares_blocks = replace(q.scheme, block=(1, None)), True
        setattr(result, name, scale.copy())
    elif scale.size:
        scales.check_equal(scale[..., :1, :], scale, "rows of different matrices would share a tensor scale")
        result.tensor_scale = scale[..., 0, 0]
    else:
        result.tensor_scale = _backends.backend_of(scale, "tensor_scale").xp.ones((), np.float32)


def _parsed(q: "Quantized", key: Any) -> _Index:
    """With an entry for each axis of `q.shape`. A slice is _ALL, or has its bounds if its step is 1."""
    keys = [_item(q, item) for item in (key if isinstance(key, tuple) else (key,))]
    dots = [place for place, item in enumerate(keys) if item is ...] or [len(keys)]
    picks = [place for place, item in enumerate(keys) if item is not ... and not isinstance(item, slice)]
    before, after = keys[: dots[0]], keys[dots[0] + 1 :]
    if len(dots) > 1 or len(before + after) > q.ndim:
        raise IndexError(f"too many indices for a Quantized of shape {q.shape}")
    if sum(map(_is_gather, keys)) > 1:
        raise ValueError("a Quantized takes one integer array at a time")
    items = [*before, *[_ALL] * (q.ndim - len(before + after)), *after]
    for axis, (item, size) in enumerate(zip(items, q.shape, strict=True)):
        if isinstance(item, slice):
            taken = range(size)[item]
            if taken == range(size):
                items[axis] = _ALL
            elif taken.step == 1 or not taken:
                items[axis] = slice(taken.start, taken.stop) if taken else slice(0, 0)
    return _Index(items, any(map(_is_gather, keys)) and picks[-1] - picks[0] >= len(picks))


def _item(q: "Quantized", item: Any) -> Any:
    if item is ... or isinstance(item, slice):
        return item
    if isinstance(item, list | range):
        item = np.asarray(item, None if len(item) else int)
    if isinstance(item, Integral) and not isinstance(item, bool):
        return int(item)
    if hasattr(item, "dtype"):
        where, backend = _backends.backend_of(item, "index"), _backends.backend_of(q.codes, "codes")
        if where not in (backend, HOST):
            raise ValueError(f"index must be where the codes are, in {backend}, got an array in {where}")
        if item.dtype.kind in "iu":
            return item
    raise TypeError(f"a Quantized takes ..., slices, integers and one integer array as indices, got {item!r}")


def _check(q: "Quantized", item: Any, axis: int, name: str) -> None:
    """`axis` is one of the codes', counted from the back."""
    if _is_all(item):
        return
    side, is_run = scales.sides_of(q)[axis] or 1, isinstance(item, slice) and item.step is None
    if q.masked_m is not None and axis >= -2:
        raise ValueError(f"a masked array can be cut along its experts only, which {name} is not")
    if not is_run and (axis == -1 or side > 1):
        why = "is the quantized one" if axis == -1 else f"has blocks of {side}"
        raise ValueError(f"{name} {why}, so it takes only slices of step 1: dequantize first")
    if is_run and item.start % side:
        raise ValueError(f"a cut along {name} must not start inside a block of {side}, got {item.start}")
    if axis == -1 and item.start % element_of(q.scheme).per_byte:
        raise ValueError(f"a cut along {name} must not start inside a byte of 4-bit codes, got {item.start}")
    block: Any = q.rotation.block if q.rotation and axis == -1 else 1
    if is_run and (item.start % block or item.stop % block):
        raise ValueError(
            f"a cut along {name} must not split a rotation's block of {block}, got {item.start}:{item.stop}"
        )


def _is_all(item: Any) -> bool:
    return isinstance(item, slice) and item == _ALL


def _is_array(item: Any) -> bool:
    """Indexing by one copies, even if it has no axes."""
    return hasattr(item, "dtype")


def _is_gather(item: Any) -> bool:
    return bool(getattr(item, "ndim", 0))


def _is_aligned(item: Any, multiple: int, size: int) -> bool:
    if not isinstance(item, slice) or item.step is not None:
        return multiple == 1
    return item == _ALL or (item.start % multiple == 0 and _ends_block(item, multiple, size))


def _ends_block(item: Any, side: int | None, size: int) -> bool:
    return _is_all(item) or (side is not None and (item.stop % side == 0 or item.stop == size))


def transposed(q: "Quantized") -> "Quantized":
    """The last two axes of `q.shape`, swapped."""
    scales.check_shapes(q)
    if q.ndim < 2:
        raise ValueError(f"mT needs two axes, got shape {q.shape}")
    result, axis, name = q.__copy__(), q.axis % q.ndim - q.ndim, scales.tensor_name(q.scheme)
    if axis >= -2:
        result.axis = -3 - axis
        return result
    # The codes' rows change places with the axis before them.
    if q.masked_m is not None:
        raise ValueError("mT would move the rows that masked_m counts")
    by_matrix = name and getattr(q, name).shape == q.codes.shape[:-2] and getattr(q, name).size != 1
    if by_matrix or (q.scheme.block and q.scheme.block[0] != 1):
        raise ValueError("mT would part rows that share a block's scale, or a matrix's in a stack")
    result.codes = q.codes.swapaxes(-2, -3)
    if q.scheme.block and LAYOUTS[q.layout].is_tiled:
        swapped, result.codes = scales.by_rows(q).swapaxes(-2, -3), result.codes.copy()
        result.scales = scales.laid_out(swapped, LAYOUTS[q.layout], scales.shape_of(result), q.scheme)
    elif q.scheme.block:
        result.scales = q.scales.swapaxes(-2, -3)
        if q.zero_points is not None:
            result.zero_points = q.zero_points.swapaxes(-2, -3)
    for name in scales.tensor_names(q.scheme):
        if getattr(q, name).size == 1:
            setattr(result, name, getattr(q, name).reshape(()))
    return _detached(result) if LAYOUTS[q.layout].is_tiled else result
