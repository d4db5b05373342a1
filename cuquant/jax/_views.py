"""A weight as a traced program passes it on, before anything has needed its values."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from .._api.folded import Folded, Folding
from .._api.quantize import dequantize
from .._api.quantized import Quantized
from .._spec import Array, DType, Shape
from . import _factors as factors
from ._factors import Axes, Axis
from ._tables import dequantized_rows, is_table


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class View:
    """Transposing, reshaping, casting or indexing it changes only this record."""

    source: Quantized | Array  # a `Quantized` has its quantized axis last
    indices: tuple[Array, ...]  # one for each of `indexed`
    indexed: Axes = field(metadata={"static": True})  # the axes that are gone, as a scan's is in its body
    axes: Axes = field(metadata={"static": True})
    casts: tuple[DType, ...] = field(metadata={"static": True})  # in order, since each may round the values
    leaf: int = field(metadata={"static": True})  # its number, for a caller that must tell them apart

    @classmethod
    def of(cls, weight: Quantized | Folded | Array, leaf: int = 0) -> "View":
        source: Any = weight.matrices if isinstance(weight, Folded) else weight
        axes = factors.axes_of(source.shape)
        if isinstance(source, Quantized):
            place, source = source.axis % source.ndim, source._twin()
            source.axis = -1
            *others, quantized = factors.axes_of(source.shape)
            axes = *others[:place], quantized, *others[place:]
        view = cls(source, (), (), axes, (), leaf)
        return view.unfolded(weight._folding, weight.shape) if isinstance(weight, Folded) else view

    @property
    def shape(self) -> Shape:
        return tuple(map(factors.length, self.axes))

    def unfolded(self, folding: Folding, shape: Shape) -> "View":
        leading = folding.leading_axes(self.shape)
        split = self.reshape((*leading, *folding.split))
        order = *range(len(leading)), *(len(leading) + axis for axis in folding.order)
        result = split and split.transpose(order).reshape(shape)
        if result is None:
            raise ValueError(f"a Folded must split its axes into factors, got {folding}")
        return result

    def transpose(self, order: Shape) -> "View":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshape(self, shape: Shape) -> "View | None":
        axes = factors.reshaped(self.axes, shape)
        return None if axes is None else replace(self, axes=axes)

    def at(self, axis: int, index: Array) -> "View":
        """One entry along an axis, which is gone from the result. The index must be in range."""
        view = replace(self, axes=self.axes[:axis] + self.axes[axis + 1 :])
        if not self.axes[axis]:
            return view
        return replace(view, indices=(*self.indices, index), indexed=(*self.indexed, self.axes[axis]))

    def stack_indices(self) -> dict[int, Array]:
        """The indices that take whole matrices out of the source, by its axis."""
        stack_axes = factors.axes_of(self.source.shape)[:-2]
        return {
            stack_axes.index(axis): index
            for axis, index in zip(self.indexed, self.indices, strict=True)
            if axis in stack_axes
        }

    def matrices(self) -> Quantized | Array:
        """The source after those indices."""
        indices, result = self.stack_indices(), self.source
        for axis in sorted(indices, reverse=True):
            result = result[(*[slice(None)] * axis, indices[axis])]
        return result

    def values(self) -> Array:
        """Dequantize it."""
        matrices, taken = self.matrices(), self.stack_indices()
        left = {a: i for a, i in zip(self.indexed, self.indices, strict=True) if a[0].axis not in taken}
        if is_table(matrices) and (row_axis := factors.axes_of(self.source.shape)[-2]) in left:
            values = dequantized_rows(matrices, left.pop(row_axis).reshape(1))
        else:
            values = dequantize(matrices) if isinstance(matrices, Quantized) else matrices
        axes: list[Axis] = [*left, *self.axes]
        values = factors.regrouped(values, factors.in_source_order(factors.joined(axes)), axes)
        return self.cast(values[tuple(left.values())])

    def cast(self, values: Array) -> Array:
        """Put some of the source's values through the casts that the view has met."""
        return reduce(jnp.astype, self.casts, values)


def is_view(value: object) -> bool:
    return isinstance(value, View)


def _reshaped(view: View, shape: Shape, /, **_: Any) -> View | None:
    return view.reshape(shape)


def _reordered_and_reshaped(view: View, shape: Shape, *, dimensions: Shape | None, **_: Any) -> View | None:
    return (view if dimensions is None else view.transpose(dimensions)).reshape(shape)


def _broadcast(view: View, shape: Shape, /, *, broadcast_dimensions: Shape, **_: Any) -> View | None:
    """It stays a view if no value is repeated. Its axes may land in any order."""
    landed = dict(zip(broadcast_dimensions, view.axes, strict=True))
    result = replace(view, axes=tuple(landed.get(axis, ()) for axis in range(len(shape))))
    return result if result.shape == shape else None


def _transposed(view: View, shape: Shape, *, permutation: Shape) -> View:
    return view.transpose(permutation)


def _cast(view: View, shape: Shape, *, new_dtype: DType, **_: Any) -> View | None:
    return replace(view, casts=(*view.casts, new_dtype)) if is_float(new_dtype) else None


def _sliced(view: View, shape: Shape, *, start_indices: Any, **_: Any) -> View | None:
    """A slice stays a view if it takes one entry, or all, of each axis."""
    if any(size not in (1, whole) for size, whole in zip(shape, view.shape, strict=True)):
        return None
    for axis, whole in reversed([*enumerate(view.shape)]):
        if shape[axis] != whole:
            view = view.at(axis, _clamped(start_indices[axis], whole))
    return view.reshape(shape)


def _clamped(index: Array | int, length: int) -> Array:
    """As XLA takes a slice's start. The length may be more than the index's own dtype holds."""
    last = min(length - 1, jnp.iinfo(jnp.result_type(index)).max)
    return jnp.clip(index, 0, last).astype(jnp.int32)


def _sliced_dynamically(view: View, shape: Shape, *starts: Array, **_: Any) -> View | None:
    return _sliced(view, shape, start_indices=starts)


def _resharded(view: View, shape: Shape, *, dst_sharding: Any, **_: Any) -> View:
    """Its arrays stay where they are. They only follow a change in which of the mesh's axes are explicit."""
    mesh = dst_sharding.mesh

    def on_mesh(array: Array) -> Array:
        own = jax.typeof(array).sharding
        if own.mesh.empty or own.mesh.axis_types == mesh.axis_types:
            return array
        stays = [names and set(jax.tree.leaves(names)) <= set(mesh.explicit_axes) for names in own.spec]
        spec = PartitionSpec(*(names if flag else None for names, flag in zip(own.spec, stays, strict=True)))
        return jax.sharding.reshard(array, NamedSharding(mesh, spec))

    result: View = jax.tree.map(on_mesh, view)
    return result


def _same(view: View, shape: Shape, /, **_: Any) -> View:
    return view


def is_float(dtype: Any) -> bool:
    """Whether the casts and products take this dtype."""
    return dtype in (jnp.float32, jnp.bfloat16, jnp.float16)


# By primitive: its result, from the view, the result's shape, any other operands and the primitive's
# parameters. None means that it needs the values.
VIEW_RULES: dict[str, Callable[..., View | None]] = {
    "transpose": _transposed,
    "reshape": _reordered_and_reshaped,
    "squeeze": _reshaped,
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _cast,
    "reshard": _resharded,
    "slice": _sliced,
    "dynamic_slice": _sliced_dynamically,
    # These say where values lie or how they are differentiated. A product moves the codes as it needs them.
    **dict.fromkeys(("copy", "name", "stop_gradient", "sharding_constraint", "pvary"), _same),
}
