"""gpt-oss: each layer's experts as one stack of MXFP4, in blocks of 16 bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ..._formats.schemes import Block
from ..._storage.files import Stored
from . import scaled
from .base import Format, Parts, Weight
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
