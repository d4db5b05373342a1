"""An operand's two forms: for a sum along its rows, and for one down its columns."""

from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp

from .. import _backends
from .._api.quantize import quantize
from .._api.quantized import Quantized
from .._formats.rotations import Rotation
from .._formats.schemes import Scheme, as_scheme
from .._ops import BothWays
from .._ops.cast.both_ways import SLABS
from .._reference.casts import in_slabs
from .._spec import Array

Operand: TypeAlias = Quantized | Array


class Quantizer(NamedTuple):
    scheme: str | Scheme | None
    key: Array | None = None
    rotation: Rotation | None = None

    @property
    def bare(self) -> Scheme | None:
        """The scheme, if there is no more to it."""
        return as_scheme(self.scheme) if self.scheme and self.key is None and not self.rotation else None

    def __call__(self, x: Array, axis: int) -> Operand:
        if self.rotation:  # `matmul` rotates an operand that is left alone, to match the other
            ends = [(0, 0)] * x.ndim
            ends[axis] = 0, -x.shape[axis] % self.rotation.block
            x = jnp.pad(x, ends)
        if self.scheme is None:
            return x
        return quantize(x, self.scheme, axis=axis, rotation=self.rotation, stochastic_seed=self.key)


class Slabs(NamedTuple):
    """Rows in groups, each padded to whole blocks. See `experts.slabs`."""

    bounds: Array
    height: int


def both_ways(
    x: Array,
    along: Quantizer | None,
    down: Quantizer | None,
    *,
    transposed: bool = False,
    slabs: Slabs | None = None,
) -> tuple[Any, Any]:
    """None for a way that has no cast. A `transposed` array is contiguous down its columns."""
    if transposed:
        second, first = (y if y is None else y.mT for y in both_ways(x.mT, down, along))
        return first, second
    if along and down and along.bare and down.bare:
        cast = BothWays(along.bare, down.bare, slabs.height if slabs else 0)
        if cast.is_one_pass:
            codes, scales, *of_columns = _backends.run(
                cast, {"x": x, SLABS: slabs.bounds} if slabs else {"x": x}
            )
            first = Quantized(codes, scales, cast.along, dtype=x.dtype)
            return first, Quantized(of_columns[0], of_columns[1], cast.down, axis=-2, dtype=x.dtype)
    return along and along(x, -1), down and down(in_slabs(jnp, x, *slabs) if slabs else x, -2)
