"""AWQ: 4-bit integers as (in, out), eight outputs to a word, the even ones first."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ..._formats.schemes import scales_shape
from ..._spec import Array
from ..._storage.files import Stored
from .base import FLOATS, Parts, Scaling, Settings, Weight
from .nibbles import transposed, unpacked


@dataclass(frozen=True)
class Awq:
    METHOD: ClassVar[str] = "awq"

    group: int | None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        settings.choice("bits", [4])
        settings.choice("version" if "version" in settings.values else "format", ["gemm"], "gemm")
        return cls(settings.group("group_size"))

    def owner(self, name: str, stored: Stored) -> str | None:
        return name.removesuffix("qweight") + "weight" if name.endswith(".qweight") else None

    def weight(self, name: str, parts: Parts) -> Weight:
        module, words = name.removesuffix(".weight"), parts.take(parts.codes, ["I32"], (None, None))
        shape = rows, cols = 8 * words.shape[1], words.shape[0]
        if cols % 2:
            raise words.refuse(f"must have an even number of rows, got {cols}")
        count = scales_shape(shape, (1, self.group))[1]
        scales = parts.take(f"{module}.scales", FLOATS, (count, rows))
        zeros = parts.take(f"{module}.qzeros", ["I32"], (count, rows // 8))

        def scaling(xp: Any) -> Scaling:
            zero_points = _by_outputs(unpacked(xp, zeros.read(xp)))
            return Scaling("uint4", (1, self.group), transposed(scales.read(xp)), zero_points)

        def codes(xp: Any, step: int) -> Iterator[Array]:
            whole = words.read(xp, "u1")
            for at in range(0, rows // 2, step // 2):
                even, odd = (unpacked(xp, whole[first::2, at : at + step // 2]) for first in (0, 1))
                yield _by_outputs(even | odd << 4)

        return Weight(shape, scaling, codes)


def _by_outputs(nibbles: Array) -> Array:
    """With a row for each output, in their own order."""
    return nibbles.reshape(len(nibbles), -1, 2, 4).transpose(1, 3, 2, 0).ravel().reshape(-1, len(nibbles))
