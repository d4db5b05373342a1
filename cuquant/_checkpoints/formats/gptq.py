"""GPTQ: 4-bit integers as (in, out), eight inputs to a word."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from ..._formats.schemes import scales_shape
from ..._integers import ceil_div
from ..._spec import Array
from ..._storage.files import Stored
from .base import FLOATS, Parts, Scaling, Settings, Weight, groups_of
from .nibbles import transposed, unpacked

_ONES = 0x11111111


@dataclass(frozen=True)
class Gptq:
    METHOD: ClassVar[str] = "gptq"

    group: int | None
    zeros_are_one_less: bool
    reordered: bool

    @classmethod
    def of(cls, settings: Settings) -> Self:
        settings.choice("bits", [4])
        settings.choice("is_marlin_format", [False], False)
        key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
        version = settings.choice(key, ["gptq", "gptq_v2"], "gptq")
        return cls(settings.group("group_size"), version == "gptq", bool(settings.values.get("desc_act")))

    def owner(self, name: str, stored: Stored) -> str | None:
        return name.removesuffix("qweight") + "weight" if name.endswith(".qweight") else None

    def weight(self, name: str, parts: Parts) -> Weight:
        module, words = name.removesuffix(".weight"), parts.take(parts.codes, ["I32"], (None, None))
        shape = rows, cols = words.shape[1], 8 * words.shape[0]
        count = scales_shape(shape, (1, self.group))[1]
        scales = parts.take(f"{module}.scales", FLOATS, (count, rows))
        zeros = parts.take(f"{module}.qzeros", ["I32"], (count, ceil_div(rows, 8)))
        groups = (parts.take if self.reordered else parts.optional)(
            f"{module}.g_idx", ["I32", "I64"], (cols,)
        )

        def scaling(xp: Any) -> Scaling:
            # On the whole word, which undoes the borrow that a zero point of 0 caused when it was written.
            stored = zeros.read(np, np.uint32) + np.uint32(_ONES * self.zeros_are_one_less)
            signed = Scaling(
                "int4", (1, self.group), transposed(scales.read(xp)), groups=groups_of(groups, count)
            )
            if (stored == 8 * _ONES).all():
                return signed
            zero_points = transposed(unpacked(xp, xp.asarray(stored))[:, :rows])
            return signed._replace(element="uint4", zero_points=zero_points)

        def codes(xp: Any, step: int) -> Iterator[Array]:
            whole = words.read(xp)
            return (transposed(whole[:, at : at + step]).view(np.uint8) for at in range(0, rows, step))

        return Weight(shape, scaling, codes)
