"""Slices, transposes and new layouts of a `Quantized`.

They work on the axes of the codes, where the quantized one is last. Each result is a view of every array or
of none, because a write to shared codes would not reach scales that had been copied.
"""

from dataclasses import replace
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from .._formats.layouts import LAYOUTS, checked_layout
from .._formats.schemes import element_of, scale_names, scales_shape, tensor_scale_name
from .._integers import align
from . import indices, scales, sharing
from .axes import to_last
from .fields import Fields, backend_of, check_shapes, is_stacked, per_matrix, stored_shape
from .indices import ALL, Index, is_all, is_gather, is_run
from .memory import Overlap

Q = TypeVar("Q", bound=Fields)


def sliced(q: Q, key: Any) -> Q:
    check_shapes(q)
    as_given, order = indices.parsed(q, key), to_last(q.axis, q.ndim)
    index = as_given._replace(items=[as_given.items[axis] for axis in order])
    for axis, item in enumerate(index.items):
        _check_exact(q, item, axis - q.ndim, f"axis {order[axis]}")

    result, per_byte, cols = q._twin(), element_of(q.scheme).per_byte, index.items[-1]
    result.codes = index.in_runs(per_byte).of(q.codes)
    result._odd = q._odd if cols == ALL else bool(cols.stop % per_byte)
    later = as_given.items[order[-1] + 1 :]  # than the quantized axis
    result.axis = -1 - indices.rank_after([i for i in later if not (index.gather_in_front and is_gather(i))])
    if q.masked_m is not None:
        result.masked_m = index.in_matrices.of(q.masked_m[..., None, None])[..., 0, 0]

    blocks_are_views = q.scheme.block is None or _slice_blocks(q, result, index)
    tensor_scale_is_view = _slice_tensor_scale(q, result, index)
    if index.copies:
        return _detached(result, q, ("codes", "scales", "zero_points") if q.scheme.block else ("codes",))
    if not blocks_are_views:
        return _detached(result, q, ("scales",))
    return sharing.as_view(result, q, _overlap(q, index)) if tensor_scale_is_view else _detached(result, q)


def _slice_blocks(q: Fields, result: Fields, index: Index) -> bool:
    """Give `result` its blocks' scales and zero points. Return whether the layout let them be sliced."""
    assert q.scheme.block
    if not index.keeps_rows and result.ndim > 1:  # each row had a block's scales, and keeps them
        result.scheme = replace(q.scheme, block=(1, q.scheme.block[1]))
    index = index.in_blocks(scales.block_sides(q))
    if q.zero_points is not None:
        result.zero_points = index.of(q.zero_points)

    layout, (*leading, cols) = LAYOUTS[q.layout], index.items
    tile_rows, tile_cols = layout.multiples
    height, width = (1, *scales_shape(stored_shape(q), q.scheme.block))[-2:]
    rows = leading[-1] if leading else ALL
    if not layout.is_tiled and _takes_whole_runs(cols, tile_cols, width):
        stored = index.in_runs(tile_cols).of(q.scales)
        result.scales = scales.restrided(stored, result) if index.copies else stored
        return True
    if layout.is_tiled and cols == ALL and _takes_whole_runs(rows, tile_rows, height):
        pitch = align(width, tile_cols)
        tiles = rows if rows == ALL else slice(rows.start * pitch, align(rows.stop, tile_rows) * pitch)
        result.scales = index._replace(items=[*leading[:-1], tiles]).of(q.scales)
        return True
    result.scales = scales.laid_out(index.of(scales.by_rows(q)), result)
    return False


def _slice_tensor_scale(q: Fields, result: Fields, index: Index) -> bool:
    """In a stack, give `result` the scales of its matrices. Return whether they can stay views."""
    names = scales.tensor_names(q.scheme)
    if not names or not is_stacked(getattr(q, names[0]), q.codes):
        return True
    taken = {
        name: index.in_matrices.of(per_matrix(getattr(q, name), q.codes)[..., None, None]) for name in names
    }
    if index.keeps_rows or result.ndim == 1:
        for name, scale in taken.items():
            setattr(result, name, scale[..., 0, 0] if result.ndim > 1 else scale[0, ...])
        return True

    # The result's rows come from different matrices, whose scales a later write could set apart.
    if q.scheme.block is None:
        result.scheme = replace(q.scheme, block=(1, None))
        vars(result).update(taken)
    elif (scale := taken["tensor_scale"]).size:
        scales.check_equal(scale[..., :1, :], scale, "rows of different matrices would share a tensor scale")
        result.tensor_scale = scale[..., 0, 0]
    else:
        result.tensor_scale = backend_of(q).xp.ones((), np.float32)
    return False


def _overlap(q: Fields, index: Index) -> Overlap:
    """What the view that `index` takes has in common with the rest of `q`."""
    if not sharing.is_mutable(q):
        return Overlap.NOTHING
    shape = stored_shape(q)
    if not _ends_run(index.items[-1], element_of(q.scheme).per_byte, shape[-1]):
        return Overlap.BLOCKS
    if q.scheme.block is not None:
        along_axes = zip(index.items, scales.block_sides(q), shape, strict=True)
        if not all(side == 1 or _ends_run(item, side, size) for item, side, size in along_axes):
            return Overlap.BLOCKS
    if name := tensor_scale_name(q.scheme):
        scale = getattr(q, name)
        own_axes = scale.ndim if is_stacked(scale, q.codes) else 0
        # Matrices also share a scale along an axis over which it is broadcast.
        varies = [scale.strides[axis] != 0 or scale.shape[axis] == 1 for axis in range(own_axes)]
        if not all(is_all(item) or own for item, own in zip_longest(index.items, varies)):
            return Overlap.TENSOR_SCALE
    return Overlap.NOTHING


def _takes_whole_runs(item: Any, run: int, size: int) -> bool:
    if not is_run(item):
        return run == 1
    return item == ALL or (item.start % run == 0 and _ends_run(item, run, size))


def _ends_run(item: Any, run: int | None, size: int) -> bool:
    """Whether a slice ends where a run of this length does. None is the whole axis."""
    return is_all(item) or (run is not None and (item.stop % run == 0 or item.stop == size))


def _check_exact(q: Fields, item: Any, axis: int, name: str) -> None:
    """Refuse an item whose result would need rounding. `axis` is one of the codes', counted from the back."""
    if is_all(item):
        return
    if q.masked_m is not None and axis >= -2:
        raise ValueError(f"a masked array can be sliced along its experts only, which {name} is not")
    side = scales.block_sides(q)[axis] or 1
    if not is_run(item):
        if axis == -1 or side > 1:
            why = "is the quantized one" if axis == -1 else f"has blocks of {side}"
            raise ValueError(f"{name} {why}, so it takes only slices of step 1: dequantize first")
        return
    if item.start % side:
        raise ValueError(f"a slice of {name} must not start inside a block of {side}, got {item.start}")
    if axis != -1:
        return
    if item.start % element_of(q.scheme).per_byte:
        raise ValueError(f"a slice of {name} must not start inside a byte of 4-bit codes, got {item.start}")
    rotated: Any = q.rotation.block if q.rotation else 1
    if item.start % rotated or item.stop % rotated:
        raise ValueError(
            f"a slice of {name} must not split a rotation's block of {rotated}, got {item.start}:{item.stop}"
        )


def transposed(q: Q) -> Q:
    """`q` with the last two axes of `q.shape` swapped."""
    check_shapes(q)
    if q.ndim < 2:
        raise ValueError(f"mT needs two axes, got shape {q.shape}")
    axis = q.axis % q.ndim - q.ndim
    if axis >= -2:  # the codes stay as they are
        result = q._twin()
        result.axis = -1 if axis == -2 else -2
        return sharing.as_view(result, q)
    with backend_of(q).current():
        return _with_rows_swapped(q)


def _with_rows_swapped(q: Q) -> Q:
    """The rows of the codes change places with the axis before them."""
    if q.masked_m is not None:
        raise ValueError("mT would move the rows that masked_m counts")
    tensor_fields = {name: getattr(q, name) for name in scales.tensor_names(q.scheme)}
    by_matrix = any(scale.shape == q.codes.shape[:-2] and scale.size != 1 for scale in tensor_fields.values())
    if by_matrix or (q.scheme.block and q.scheme.block[0] != 1):
        raise ValueError("mT would part rows that share a block's scale, or a matrix's in a stack")

    result = q._twin()
    result.codes = q.codes.swapaxes(-2, -3)
    vars(result).update({name: scale.reshape(()) for name, scale in tensor_fields.items() if scale.size == 1})
    if LAYOUTS[q.layout].is_tiled:
        result.scales = scales.laid_out(scales.by_rows(q).swapaxes(-2, -3), result)
        return _detached(result, q, ("scales",))
    if q.scheme.block:
        result.scales = q.scales.swapaxes(-2, -3)
        result.zero_points = None if q.zero_points is None else q.zero_points.swapaxes(-2, -3)
    return sharing.as_view(result, q)


def relaid(q: Q, layout: str) -> Q:
    """`q` with its scales in a layout."""
    check_shapes(q)
    wanted, backend, result = checked_layout(layout, q.scheme), backend_of(q), q._twin()
    has_strides = backend.spec(q.scales).strides == wanted.spec(stored_shape(q), q.scheme).strides
    if q.scheme.block is None or (layout == q.layout and has_strides):
        return sharing.as_view(result, q)
    result.layout = layout
    result.scales = scales.laid_out(scales.by_rows(q), result)
    return _detached(result, q)


def _detached(result: Q, source: Fields, copied: tuple[str, ...] = ()) -> Q:
    """Finish a result that cannot be a view, by copying the arrays that are not `copied` already."""
    # JAX never writes in place, and joins under jit know a common scale by its identity.
    if not sharing.is_mutable(source):
        return result
    for name in "codes", *scale_names(result.scheme):
        if name not in copied:
            setattr(result, name, getattr(result, name).copy())
    if "scales" not in copied and result.scheme.block is not None:
        result.scales = scales.restrided(result.scales, result)
    return sharing.as_copy(result, source)
