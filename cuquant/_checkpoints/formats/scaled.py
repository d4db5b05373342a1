"""Codes that lie as ours do, with scales beside them: what several formats have in common."""

from typing import Any

import numpy as np

from ..._backends.moves import moved
from ..._formats.dtypes import E8M0
from ..._formats.schemes import Block, scales_shape
from ..._spec import Shape
from .base import FLOATS, Part, Parts, Scaling, Weight

ONE = (), (1,), (1, 1)  # shapes of a scale for a whole tensor


def scale_shapes(shape: Shape, block: Block) -> list[Shape]:
    """The first is ours."""
    if block is None:
        return [(*shape[:-2], 1, 1), shape[:-2]] if len(shape) > 2 else [*ONE]
    return [scales_shape(shape, block), *([shape[:-1]] if block == (1, None) else [])]


def eight_bits(parts: Parts, element: str, codes: Part, scale_name: str, block: Block) -> Weight:
    shapes = scale_shapes(codes.shape, block)
    exponents = ["F8_E8M0", "U8"] if element == "e4m3" and block and block[1] else []
    scales = parts.take(scale_name, [*FLOATS, *exponents], *shapes)
    block = block or ((None, None) if len(codes.shape) > 2 else None)

    def scaling(xp: Any) -> Scaling:
        return Scaling(
            element, block, scales.read(xp, E8M0 if scales.dtype == "U8" else None).reshape(shapes[0])
        )

    return Weight(codes.shape, scaling, codes.slabs)


def mxfp4(parts: Parts, shape: Shape, codes: Part, scale_name: str) -> Weight:
    scales = parts.take(scale_name, ("U8", "F8_E8M0"), scales_shape(shape, (1, 32)))
    return Weight(
        shape,
        lambda xp: Scaling("e2m1", (1, 32), scales.read(xp, E8M0)),
        lambda xp, step: (slab.reshape(-1, *shape[1:-1], shape[-1] // 2) for slab in codes.slabs(xp, step)),
    )


def nvfp4(parts: Parts, name: str, tensor_scale_name: str, divides: bool) -> Weight:
    codes = parts.take(parts.codes, ["U8"], (None, None))
    shape = codes.shape[0], 2 * codes.shape[1]
    scales = parts.take(f"{name}_scale", ["F8_E4M3"], scales_shape(shape, (1, 16)))
    whole = parts.take(tensor_scale_name, FLOATS, *ONE)

    def scaling(xp: Any) -> Scaling:
        stored = whole.read().astype(np.float32).reshape(())
        with np.errstate(all="ignore"):
            tensor_scale = np.asarray(1 / stored if divides else stored)
        if not np.isfinite(tensor_scale):
            raise whole.refuse(f"is {stored}, which leaves no finite weight")
        return Scaling("e2m1", (1, 16), scales.read(xp), tensor_scale=moved(tensor_scale, xp))

    return Weight(shape, scaling, codes.slabs)
