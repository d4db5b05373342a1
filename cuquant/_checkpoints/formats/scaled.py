"""Codes that lie as ours do, with scales beside them: what several formats have in common."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..._backends.moves import moved
from ..._formats.dtypes import E8M0
from ..._formats.schemes import Block, scales_shape
from ..._spec import Array, Shape
from .base import FLOATS, Part, Parts, Scaling, Weight

MATRIX, STACK = (None, None), (None, None, None)  # shapes of any lengths
ROW: Block = 1, None
MX_BLOCK: Block = 1, 32
NVFP4_BLOCK: Block = 1, 16
_ONE: list[Shape] = [(), (1,), (1, 1)]  # shapes of a scale for a whole tensor
_EXPONENTS = "F8_E8M0", "U8"


def scale_shapes(shape: Shape, block: Block) -> list[Shape]:
    """List the shapes in which tools store the scales. The first is ours."""
    experts = shape[:-2]
    if block is None:
        return [(*experts, 1, 1), experts] if experts else _ONE
    *_, rows, cols = ours = scales_shape(shape, block)
    if block == ROW:
        return [ours, shape[:-1]]
    # ModelOpt keeps an axis for each side of a block, or squeezes a lone scale.
    return [ours, (*experts, rows, 1, cols, 1), *([()] if ours == (1, 1) else [])]


def eight_bits(
    parts: Parts, element: str, codes: Part, scale_name: str, block: Block, divides: bool = False
) -> Weight:
    shapes = scale_shapes(codes.shape, block)
    may_be_exponents = element == "e4m3" and block and block[1] and not divides
    dtypes = (*FLOATS, *_EXPONENTS) if may_be_exponents else FLOATS
    scales = parts.take(scale_name, dtypes, *shapes, *([] if block else _ONE))
    if scales.shape not in shapes:  # a whole stack has one scale
        shapes = _ONE
    elif block is None and len(codes.shape) > 2:  # each of its matrices has one
        block = None, None

    def scaling(xp: Any) -> Scaling:
        if divides:
            return Scaling(element, block, moved(multipliers_in(scales, divides).reshape(shapes[0]), xp))
        stored = scales.read(xp, E8M0 if scales.dtype == "U8" else None)
        return Scaling(element, block, stored.reshape(shapes[0]))

    return Weight(codes.shape, scaling, codes.slabs)


def mxfp4(parts: Parts, shape: Shape, codes: Part, scale_name: str) -> Weight:
    scales = parts.take(scale_name, _EXPONENTS, scales_shape(shape, MX_BLOCK))

    def slabs(xp: Any, step: int) -> Iterator[Array]:
        for slab in codes.slabs(xp, step, np.uint8):
            yield slab.reshape(-1, *shape[1:-1], shape[-1] // 2)

    return Weight(shape, lambda xp: Scaling("e2m1", MX_BLOCK, scales.read(xp, E8M0)), slabs)


@dataclass(frozen=True)
class Mxfp4:
    """A matrix of MXFP4, whose bytes may be stored as signed."""

    block: ClassVar[Block] = MX_BLOCK

    def weight(self, name: str, parts: Parts) -> Weight:
        codes = parts.take(parts.codes, ["U8", "I8"], MATRIX)
        rows, pairs = codes.shape
        return mxfp4(parts, (rows, 2 * pairs), codes, scale_name_of(name, parts))


@dataclass(frozen=True)
class Nvfp4:
    """A matrix of NVFP4. By default its tensor scale is ModelOpt's."""

    block: ClassVar[Block] = NVFP4_BLOCK

    tensor_scale_suffix: str = "_scale_2"
    divides: bool = False

    def weight(self, name: str, parts: Parts) -> Weight:
        codes = parts.take(parts.codes, ["U8"], MATRIX)
        shape = codes.shape[0], 2 * codes.shape[1]
        scales = parts.take(f"{name}_scale", ["F8_E4M3"], scales_shape(shape, self.block))
        whole = parts.take(name + self.tensor_scale_suffix, FLOATS, *_ONE)

        def scaling(xp: Any) -> Scaling:
            tensor_scale = moved(multipliers_in(whole, self.divides).reshape(()), xp)
            return Scaling("e2m1", self.block, scales.read(xp), tensor_scale=tensor_scale)

        return Weight(shape, scaling, codes.slabs)


def scale_name_of(name: str, parts: Parts) -> str:
    """Find a weight's scales, under the usual name, DeepSeek V3's, DeepSeek V4's or Mistral's."""
    module = name.removesuffix(".weight")
    return parts.first_present(
        f"{name}_scale", f"{name}_scale_inv", f"{module}.scale", f"{module}.qscale_weight"
    )


def multipliers_in(part: Part, divides: bool) -> Array:
    """Read scales as float32 on the host, and invert those by which the file divides."""
    stored = part.read().astype(np.float32)
    with np.errstate(all="ignore"):
        multipliers = np.asarray(1 / stored if divides else stored)
    is_finite = np.isfinite(multipliers)
    if not is_finite.all():
        raise part.refuse(f"holds {stored[~is_finite][0]}, which leaves no finite weight")
    return multipliers
