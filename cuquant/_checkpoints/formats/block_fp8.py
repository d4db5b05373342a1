"""E4M3 weights with a scale for each block, as DeepSeek's models have them, or for each tensor."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ..._api.quantized import Quantized
from ..._formats.schemes import SCHEMES, Block, Scheme, scales_shape
from ..._spec import Array, Shape
from ..._storage.files import Entry, Stored
from . import scaled
from .base import Parts, Settings, Weight, entry

_SCALES = "_scale_inv"  # after a weight's name. Despite the name, they multiply


@dataclass(frozen=True)
class BlockFP8:
    METHOD: ClassVar[str] = "fp8"
    # What is written. transformers misreads a partial block.
    scheme: ClassVar[Scheme] = SCHEMES["fp8_block"]
    multiples: ClassVar[tuple[int, int]] = 128, 128

    block: Block = 128, 128

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.block("weight_block_size") if settings.values.get("weight_block_size") else None)

    def owner(self, name: str, stored: Stored) -> str | None:
        return name if stored.dtype == "F8_E4M3" else None

    def weight(self, name: str, parts: Parts) -> Weight:
        codes = parts.take(name, ["F8_E4M3"], (None, None), (None, None, None))
        scales = f"{name}_scale" if f"{name}_scale" in parts else name + _SCALES
        return scaled.eight_bits(parts, "e4m3", codes, scales, self.block)

    def entries(self, name: str, shape: Shape) -> dict[str, Entry]:
        return {
            name: entry("F8_E4M3", *shape),
            name + _SCALES: entry("F32", *scales_shape(shape, self.block)),
        }

    def pieces(self, name: str, q: Quantized, shape: Shape, is_first: bool) -> dict[str, Array]:
        return {name: q.codes, name + _SCALES: q.scales}

    def settings(self, modules_left: list[str], matrices: Collection[str]) -> dict[str, Any]:
        return {
            "quant_method": self.METHOD,
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": list(self.multiples),
            "modules_to_not_convert": modules_left,
        }
