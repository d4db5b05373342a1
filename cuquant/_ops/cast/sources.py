"""Plans the first step of a cast: where the kernel that encodes gets its scales from."""

from math import prod
from typing import Any, Literal, NamedTuple

from ..._formats.schemes import Block, element_of
from ..._launch import Plan, fast_divmod, reads
from ..._launch.views import View
from ..base import Buffers
from ..common import blocks
from . import maxima, search
from .cast import Cast
from .inputs import Input
from .maxima import Maxima
from .options import MAXIMA, TENSOR_SCALE


class ScaleSource(NamedTuple):
    """The kernels' `ScaleSource` in kernels/cast/cast.cuh, and the arguments that go with it.

    With two levels it is the source of the tensor scale, as tiles always hold whole blocks there.
    """

    kind: Literal["Tile", "Maxima", "Buffer", "Argument"]
    arguments: dict[str, Any]

    @classmethod
    def given(cls, scales: View) -> "ScaleSource":
        """One scale for each batch."""
        return cls("Buffer", {"given_scales": scales.per_batch})


def choose(plan: Plan, cast: Cast, read: Input, operands: Buffers) -> ScaleSource:
    """Launch whatever must come before the kernel that encodes."""
    block = blocks.block_of(operands["x"], cast.scheme)
    if TENSOR_SCALE.name in operands:
        return ScaleSource("Buffer", {"given_scales": TENSOR_SCALE.argument(plan, operands)})
    if cast.choice.tensor_scale is not None:
        return ScaleSource("Argument", {"given_scale": cast.choice.tensor_scale})
    if cast.has_two_levels:
        return _of_tensor_scale(plan, cast, read, block, operands)
    if MAXIMA in operands:
        found = Maxima.dense(operands[MAXIMA].slot, read.x.shape, block, 1, element_of(cast.scheme).sides)
    elif read.tiles.holds(block, read.x.shape[2]):
        return ScaleSource("Tile", {})
    else:
        found = _of_large_blocks(plan, cast, read, block)
    return ScaleSource("Maxima", {"maxima": found.argument(reads)})


def find_maxima(plan: Plan, cast: Cast, read: Input, operands: Buffers) -> None:
    """Launch a first pass on its own, into MAXIMA."""
    block, slot = blocks.block_of(operands["x"], cast.scheme), operands[MAXIMA].slot
    if cast.has_two_levels:
        maxima.of_finite_blocks(plan, read, block, _batches_per_scale(cast, operands), slot)
    else:
        maxima.fold(plan, maxima.partial(plan, read, block, element_of(cast.scheme).sides), slot)


def _of_tensor_scale(plan: Plan, cast: Cast, read: Input, block: Block, operands: Buffers) -> ScaleSource:
    sharing = _batches_per_scale(cast, operands)
    if MAXIMA in operands:
        found = Maxima.dense(operands[MAXIMA].slot, read.x.shape, None, parts=1, planes=1)
    else:
        found = maxima.of_finite_blocks(plan, read, block, sharing)
    stacking = {"sharing": fast_divmod(sharing)} if cast.choice.tensor_axes else {}
    return ScaleSource("Maxima", {"maxima": found.argument(reads), **stacking})


def _of_large_blocks(plan: Plan, cast: Cast, read: Input, block: Block) -> Maxima:
    factors = cast.choice.search
    fits_one_cta = block is None and read.is_one_tile and not factors  # which then finds the maximum itself
    found = maxima.partial(plan, read, block, element_of(cast.scheme).sides, needed=not fits_one_cta)
    return search.in_passes(plan, read, block, cast.scheme, factors, found) if factors else found


def _batches_per_scale(cast: Cast, operands: Buffers) -> int:
    """How many batches share each computed tensor scale, or 0 if there is only one."""
    axes = cast.choice.tensor_axes
    return prod(operands["x"].spec.shape[-axes:-2]) if axes else 0
