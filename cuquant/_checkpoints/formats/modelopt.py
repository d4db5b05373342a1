"""NVIDIA's Model Optimizer: FP8 by tensor or by row, and NVFP4."""

from dataclasses import dataclass
from typing import ClassVar, Self

from ..._storage.files import Stored
from . import scaled
from .base import Parts, Settings, Weight

_FP8_BLOCKS = {"FP8": None, "FP8_PER_CHANNEL_PER_TOKEN": (1, None)}


@dataclass(frozen=True)
class ModelOpt:
    METHOD: ClassVar[str] = "modelopt"

    algorithm: str

    @classmethod
    def of(cls, settings: Settings) -> Self:
        own = settings.within("quantization") if "quantization" in settings.values else settings
        return cls(own.choice("quant_algo", [*_FP8_BLOCKS, "NVFP4"]))

    def owner(self, name: str, stored: Stored) -> str | None:
        return name if name.endswith(".weight") and stored.dtype in ("U8", "F8_E4M3") else None

    def weight(self, name: str, parts: Parts) -> Weight:
        if self.algorithm == "NVFP4":
            return scaled.nvfp4(parts, name, f"{name}_scale_2", divides=False)
        codes = parts.take(name, ["F8_E4M3"], (None, None))
        return scaled.eight_bits(parts, "e4m3", codes, f"{name}_scale", _FP8_BLOCKS[self.algorithm])
