"""gpt-oss: each layer's experts as one stack of MXFP4, in blocks of 16 bytes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ..._api.quantized import Quantized
from ..._formats.schemes import SCHEMES, Block, Scheme
from ..._spec import Array, Shape
from ..._storage.files import Entry, Stored
from . import scaled
from .base import FLOATS, Format, Parts, Weight, entry
from .settings import Settings

_VALUES_IN_BLOCK, _BYTES_IN_BLOCK = 32, 16
_BLOCKS = "_blocks"
_ORIGINAL_BLOCKS = ".blocks"  # in OpenAI's own layout, whose model has the stacks as (experts, out, in)


@dataclass(frozen=True)
class Blocks:
    block: ClassVar[Block] = scaled.MX_BLOCK

    def weight(self, name: str, parts: Parts) -> Weight:
        codes = parts.take(parts.codes, ["U8"], (None, None, None, _BYTES_IN_BLOCK))
        experts, rows, blocks, _ = codes.shape
        scale_name = parts.codes.removesuffix("blocks") + "scales"
        weight = scaled.mxfp4(parts, (experts, rows, blocks * _VALUES_IN_BLOCK), codes, scale_name)
        return weight._replace(transposed=parts.codes.endswith(_BLOCKS))


def read_format(settings: Settings) -> Format:
    settings.check_keys(())
    return Format(_owner, [Blocks()])


def undeclared_format(tensors: Mapping[str, Stored]) -> Format | None:
    """Recognize the original layout, whose config names no format."""
    for name, stored in tensors.items():
        if name.endswith(f"_weight{_ORIGINAL_BLOCKS}") and stored.dtype == "U8":
            return Format(_owner, [Blocks()], method="mxfp4")
    return None


def _owner(name: str, stored: Stored) -> str | None:
    return name[: -len(_BLOCKS)] if name.endswith((_BLOCKS, _ORIGINAL_BLOCKS)) else None


@dataclass(frozen=True)
class GptOssWriter:
    """It is given the shapes of stacks as the model has them, and their values as (out, in)."""

    scheme: Scheme = SCHEMES["mxfp4"]
    multiples: tuple[int, int] = 1, _VALUES_IN_BLOCK

    def takes(self, stack: Stored) -> bool:
        is_stack = len(stack.shape) == 3 and 0 not in stack.shape
        return is_stack and stack.dtype in FLOATS and stack.shape[1] % _VALUES_IN_BLOCK == 0

    def entries(self, name: str, shape: Shape) -> dict[str, Entry]:
        experts, cols, rows = shape
        scales = experts, rows, cols // _VALUES_IN_BLOCK
        return {name + _BLOCKS: entry("U8", *scales, _BYTES_IN_BLOCK), f"{name}_scales": entry("U8", *scales)}

    def pieces(self, name: str, q: Quantized, shape: Shape, is_first: bool) -> dict[str, Array]:
        return {name + _BLOCKS: q.codes, f"{name}_scales": q.scales}

    def settings(self, modules_left: list[str], converted: Collection[str]) -> dict[str, Any]:
        plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": plain}
