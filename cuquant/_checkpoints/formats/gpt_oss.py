"""gpt-oss: each layer's experts as one stack of MXFP4."""

from dataclasses import dataclass
from typing import ClassVar, Self

from ..._storage.files import Stored
from . import scaled
from .base import Parts, Settings, Weight


@dataclass(frozen=True)
class GptOss:
    METHOD: ClassVar[str] = "mxfp4"

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls()

    def owner(self, name: str, stored: Stored) -> str | None:
        return name.removesuffix("_blocks") if name.endswith("_blocks") else None

    def weight(self, name: str, parts: Parts) -> Weight:
        codes = parts.take(parts.codes, ["U8"], (None, None, None, 16))
        shape = *codes.shape[:2], 32 * codes.shape[2]
        return scaled.mxfp4(parts, shape, codes, f"{name}_scales")._replace(transposed=True)
