"""NVIDIA's Model Optimizer: FP8, INT8, MXFP8, MXFP4 and NVFP4, alone or mixed.

It stores the stacked experts of Llama 4 and gpt-oss as the model does, (experts, in, out), with scales under
names such as `down_proj_weight_scale`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..._backends.moves import moved
from ..._formats.schemes import Block
from ..._integers import ceil_div
from ..._spec import Array
from ..._storage.files import Stored
from . import scaled
from .base import FLOATS, Format, Part, Parts, Scaling, Variant, Weight
from .scaled import MATRIX, MX_BLOCK, NVFP4_BLOCK, ROW, STACK
from .settings import Settings

_KEYS = (
    *("quant_algo", "moe_quant_algo", "group_size", "swap_weight_nibbles", "checkpoint_weight_scale_layout"),
    "config_groups",  # which repeats the algorithms in the words of compressed-tensors
)
_MIXED = "MIXED_PRECISION"
_FP8_BLOCKS: dict[str, Block] = {
    "FP8": None,
    "W8A16_FP8": None,
    "FP8_PER_CHANNEL_PER_TOKEN": ROW,
    "MXFP8": MX_BLOCK,
}
_SQUARE_FP8 = "FP8_PB_WO", "FP8_BLOCK_SCALES"
_INT8 = "W8A16", "W8A8_SQ_PER_CHANNEL"
_MXFP4 = "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"
_NVFP4 = "NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"
_ALGORITHMS = *_FP8_BLOCKS, *_SQUARE_FP8, *_INT8, *_MXFP4, *_NVFP4, _MIXED
_SQUARE_SIDE = 128


def read_format(settings: Settings) -> Format:
    variants: list[Variant] = []
    for layers in settings.with_overrides("quantized_layers", _KEYS):
        layers.choice("checkpoint_weight_scale_layout", ["linear"], "linear")
        # With neither key, only the cache is quantized.
        for key in filter(layers.has, ("quant_algo", "moe_quant_algo")):
            variants += _variants(layers.choice(key, _ALGORITHMS), layers)
    return Format(_owner, list(dict.fromkeys(variants)))


def _variants(algorithm: str, settings: Settings) -> list[Variant]:
    if algorithm in _FP8_BLOCKS:
        block = _FP8_BLOCKS[algorithm]
        # A stack's "channels" may be its experts.
        return [EightBits("e4m3", block), Fp8Stack(None), *([Fp8Stack(ROW)] if block == ROW else [])]
    if algorithm in _SQUARE_FP8:
        # In a mixed model, the `group_size` at the top may be that of other layers.
        declared = [settings.group("group_size")] if settings.has("group_size") else []
        return [EightBits("e4m3", (side, side)) for side in (*declared, _SQUARE_SIDE)]
    if algorithm in _INT8:
        return [EightBits("int8", ROW)]
    if algorithm == _MIXED:
        return []
    fp4: list[Variant] = [scaled.Mxfp4()] if algorithm in _MXFP4 else [scaled.Nvfp4(), Nvfp4Stack()]
    return list(map(HighNibbleFirst, fp4)) if settings.flag("swap_weight_nibbles", False) else fp4


def _owner(name: str, stored: Stored) -> str | None:
    is_stack = len(stored.shape) == 3 and name.endswith("_proj")
    is_weight = is_stack or name.endswith(".weight")
    return name if is_weight and stored.dtype in ("U8", "I8", "F8_E4M3") else None


@dataclass(frozen=True)
class EightBits:
    element: str
    block: Block

    def weight(self, name: str, parts: Parts) -> Weight:
        codes = parts.take(name, ["I8" if self.element == "int8" else "F8_E4M3"], MATRIX)
        return scaled.eight_bits(parts, self.element, codes, scaled.scale_name_of(name, parts), self.block)


@dataclass(frozen=True)
class Fp8Stack:
    block: Block

    def weight(self, name: str, parts: Parts) -> Weight:
        codes = parts.take(name, ["F8_E4M3"], STACK)
        experts, cols, rows = codes.shape
        by_outputs = codes._replace(shape=(experts, rows, cols))
        weight = scaled.eight_bits(parts, "e4m3", by_outputs, f"{name}_weight_scale", self.block)
        return weight._replace(codes=lambda xp, step: _by_outputs(codes, xp, step), transposed=True)


@dataclass(frozen=True)
class Nvfp4Stack:
    block: ClassVar[Block] = NVFP4_BLOCK

    def weight(self, name: str, parts: Parts) -> Weight:
        codes = parts.take(name, ["U8"], STACK)
        experts, pairs, rows = codes.shape
        scales = parts.take(f"{name}_weight_scale", ["F8_E4M3"], (experts, ceil_div(2 * pairs, 16), rows))
        whole = parts.take(f"{name}_weight_scale_2", FLOATS, (), (1,), (experts,))

        def scaling(xp: Any) -> Scaling:
            (block_scales,) = _by_outputs(scales, xp, experts)
            tensor_scale = moved(scaled.multipliers_in(whole, divides=False).squeeze(), xp)
            return Scaling("e2m1", self.block, block_scales, tensor_scale=tensor_scale)

        shape = experts, rows, 2 * pairs
        return Weight(shape, scaling, lambda xp, step: _by_outputs(codes, xp, step), transposed=True)


@dataclass(frozen=True)
class HighNibbleFirst:
    """FP4 whose even columns lie in the high half of each byte."""

    usual: Variant

    @property
    def block(self) -> Block:
        return self.usual.block

    def weight(self, name: str, parts: Parts) -> Weight:
        weight = self.usual.weight(name, parts)

        def codes(xp: Any, step: int) -> Iterator[Array]:
            return (pairs >> 4 | pairs << 4 for pairs in weight.codes(xp, step))

        return weight._replace(codes=codes)


def _by_outputs(stack: Part, xp: Any, step: int) -> Iterator[Array]:
    """Transpose so many matrices at a time. That is done on the host, as CuPy has few methods for float8."""
    for slab in stack.slabs(np, step):
        yield moved(np.ascontiguousarray(slab.mT), xp)
