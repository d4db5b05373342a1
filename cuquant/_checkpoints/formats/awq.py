"""AWQ: 4-bit integers as (in, out), with eight outputs to a word, usually the even ones first."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..._backends.moves import moved
from ..._formats.schemes import Block, scales_shape
from ..._spec import Array
from . import gptq
from .base import FLOATS, Format, Part, Parts, Scaling, Weight
from .nibbles import SIGN_BITS, transposed, unpacked
from .scaled import MATRIX
from .settings import Settings

_KEYS = *gptq.KEYS, "zero_point", "pack_method"
_OUTPUTS_IN_WORD = 8
_MIDDLE = 8  # of the codes


@dataclass(frozen=True)
class Awq:
    block: Block
    is_symmetric: bool
    is_even_first: bool = True
    is_quarks: bool = False  # Quark may store two's complement, and does not say so

    @classmethod
    def of(cls, settings: Settings) -> "Awq":
        gptq.check_integers(settings)
        settings.choice(settings.spelling(*gptq.BITS_KEYS), [4])
        return cls(
            block=(1, settings.group(settings.spelling(*gptq.GROUP_KEYS))),
            is_symmetric=not settings.flag("zero_point", True),
            is_even_first=settings.choice("pack_method", ["reorder", "order"], "reorder") == "reorder",
            is_quarks=settings.has("pack_method"),
        )

    def weight(self, name: str, parts: Parts) -> Weight:
        module, words = name.removesuffix(".weight"), parts.take(parts.codes, ["I32"], MATRIX)
        shape = rows, cols = _OUTPUTS_IN_WORD * words.shape[1], words.shape[0]
        if cols % 2:
            raise words.refuse(f"must have an even number of rows, got {cols}")
        _, count = scales_shape(shape, self.block)
        scales = parts.take(f"{module}.scales", FLOATS, (count, rows))
        zeros = parts.take(f"{module}.qzeros", ["I32"], (count, rows // _OUTPUTS_IN_WORD))

        @cache
        def is_signed() -> bool:
            # Unsigned codes with a zero point of 0 could hold no negative weight.
            return self.is_symmetric and not zeros.read().any()

        def scaling(xp: Any) -> Scaling:
            by_outputs = transposed(scales.read(xp))
            if is_signed():
                return Scaling("int4", self.block, by_outputs)
            return Scaling("uint4", self.block, by_outputs, moved(self._zero_points(zeros), xp))

        def codes(xp: Any, step: int) -> Iterator[Array]:
            whole = words.read(xp, np.uint8)  # a byte has two outputs
            for start in range(0, rows // 2, step // 2):
                some_outputs = whole[:, start : start + step // 2]
                even_inputs, odd_inputs = unpacked(xp, some_outputs[::2]), unpacked(xp, some_outputs[1::2])
                pairs = self._by_outputs(even_inputs | odd_inputs << 4)
                yield pairs ^ SIGN_BITS if is_signed() else pairs

        return Weight(shape, scaling, codes)

    def _zero_points(self, zeros: Part) -> Array:
        points = self._by_outputs(unpacked(np, zeros.read()))
        # Weights lie around zero. So zero points gather at the middle, or in two's complement at both ends.
        is_near_an_end = abs(points - (_MIDDLE - 0.5)) > 5
        if self.is_quarks and is_near_an_end.mean() > 0.5:
            raise zeros.refuse("looks signed, and Quark's config does not say whether it is")
        return points

    def _by_outputs(self, nibbles: Array) -> Array:
        """Transpose, so that each output has a row, in the outputs' own order."""
        if not self.is_even_first:
            return transposed(nibbles)
        by_parity = nibbles.reshape(len(nibbles), -1, 2, _OUTPUTS_IN_WORD // 2)
        return by_parity.transpose(1, 3, 2, 0).ravel().reshape(-1, len(nibbles))


def read_format(settings: Settings) -> Format:
    for key in gptq.VERSION_KEYS:
        settings.choice(key, ["gemm"], "gemm")
    if settings.values.get("backend") == "llm-awq":
        raise settings.refuse("backend", "one that reads the gemm layout")
    return format_of(map(Awq.of, filter(gptq.is_packed, settings.with_overrides("dynamic", _KEYS))))


def format_of(variants: Iterable[Awq]) -> Format:
    return Format(gptq.owner, list(dict.fromkeys(variants)), is_by_inputs=True)
