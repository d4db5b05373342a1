"""How a weight is stored for the product that uses it: as a stack of (out, in) matrices."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
from jax.sharding import PartitionSpec

from .._api.folded import Folded, Folding
from .._api.quantize import quantize
from .._api.quantized import Quantized
from .._formats.schemes import Scheme
from .._spec import Array, Shape
from . import _factors as factors
from ._factors import Axes
from ._uses import Use


class Storage(NamedTuple):
    shape: Shape  # of the weight
    axes: Axes  # of the stack of matrices, among the weight's

    @classmethod
    def for_use(cls, use: Use) -> "Storage":
        """Each axis that is indexed, or along which the activations differ, becomes an axis of the stack."""
        view = use.weight
        stack = [axis for axis in (*view.indexed, *(view.axes[a] for a in use.stack_axes)) if axis]
        stack.sort(key=lambda axis: (axis[0].axis, -axis[0].stride))
        matrix = map(factors.in_source_order, (use.outputs, use.inputs))
        return cls(view.source.shape, (*stack, *matrix))

    @property
    def folding(self) -> Folding:
        # Leading axes that the stack has too are left out, those of length 1 among them.
        axes, leading = list(self.axes), 0
        for own in factors.axes_of(self.shape):
            if own and (len(axes) == 2 or own != axes[0]):
                break
            axes, leading = axes[bool(own) :], leading + 1
        parts = factors.joined(axes)
        return Folding(
            stored=tuple(map(factors.length, axes)),
            split=tuple(part.size for part in parts),
            order=tuple(map(parts.index, factors.in_source_order(parts))),
            shape=self.shape[leading:],
        )

    def fold(self, weight: Array) -> Array:
        """An explicit mesh axis can stay only where it cuts the slowest factor of an axis of the matrices."""
        placed = jax.typeof(weight).sharding
        slowest = {axis[0] for axis in self.axes}
        spec = [
            names if names and self._slowest_factor(number) in slowest else None
            for number, names in enumerate(placed.spec)
        ]
        if spec != list(placed.spec):
            weight = jax.sharding.reshard(weight, placed.update(spec=PartitionSpec(*spec)))
        return self.folding.fold(weight)

    def _slowest_factor(self, number: int) -> factors.Factor | None:
        own = (factor for factor in factors.joined(self.axes) if factor.axis == number)
        return max(own, key=lambda factor: factor.stride, default=None)

    def leaf(self, matrices: Quantized) -> Quantized | Folded:
        """With the weight's shape. A `Quantized` can have that itself, unless axes were split or joined."""
        folding = self.folding
        if len(folding.split) == 2:
            if folding.order == (0, 1) and folding.shape == folding.stored:
                return matrices
            if folding.order == (1, 0) and folding.shape == folding.stored[::-1]:
                return matrices.mT
        return Folded(matrices, folding)


@partial(jax.jit, static_argnums=(0, 1))
def rounded(storage: Storage, scheme: Scheme, weight: Array) -> Quantized:
    """The matrices, each with a tensor scale of its own if the scheme has one."""
    matrices = storage.fold(weight)
    cast: Callable[[Array], Quantized] = partial(quantize, scheme=scheme)
    for _ in matrices.shape[:-2]:
        cast = jax.vmap(cast)
    return cast(matrices)
