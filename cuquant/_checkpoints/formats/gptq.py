"""GPTQ: integers of 4 or 8 bits as (in, out), with several inputs to a word."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._backends.moves import moved
from ..._formats.schemes import Block, scales_shape
from ..._integers import ceil_div
from ..._spec import Array
from ..._storage.files import Stored
from .base import FLOATS, Format, Part, Parts, Scaling, Weight, groups_of
from .nibbles import WORD_BITS, signed_bytes, transposed, unpacked
from .scaled import MATRIX
from .settings import Settings

BITS_KEYS = "bits", "w_bit", "wbits"
GROUP_KEYS = "group_size", "q_group_size"
VERSION_KEYS = "checkpoint_format", "format", "version"
KEYS = *BITS_KEYS, *GROUP_KEYS, *VERSION_KEYS, "sym", "desc_act", "pack_dtype", "data_type"
_ONES = {4: 0x11111111, 8: 0x01010101}  # a word with 1 in each field, by bits


@dataclass(frozen=True)
class Gptq:
    bits: int
    block: Block
    is_symmetric: bool
    is_reordered: bool
    zeros_are_one_less: bool  # as in version 1

    @classmethod
    def of(cls, settings: Settings, zeros_are_one_less: bool) -> "Gptq":
        check_integers(settings)
        return cls(
            bits=settings.choice(settings.spelling(*BITS_KEYS), list(_ONES)),
            block=(1, settings.group(settings.spelling(*GROUP_KEYS))),
            is_symmetric=settings.flag("sym", True),
            is_reordered=settings.flag("desc_act", False),
            zeros_are_one_less=zeros_are_one_less,
        )

    def weight(self, name: str, parts: Parts) -> Weight:
        module, per_word = name.removesuffix(".weight"), WORD_BITS // self.bits
        words = parts.take(parts.codes, ["I32"], MATRIX)
        shape = rows, cols = words.shape[1], per_word * words.shape[0]
        _, count = scales_shape(shape, self.block)
        scales = parts.take(f"{module}.scales", FLOATS, (count, rows))
        zeros = parts.take(f"{module}.qzeros", ["I32"], (count, ceil_div(rows, per_word)))
        take_groups = parts.take if self.is_reordered else parts.optional
        groups = take_groups(f"{module}.g_idx", ["I32", "I64"], (cols,))

        def scaling(xp: Any) -> Scaling:
            by_outputs = transposed(scales.read(xp))
            signed = Scaling(f"int{self.bits}", self.block, by_outputs, groups=groups_of(groups, count))
            zero_points = self._zero_points(zeros, rows)
            if zero_points is None:
                return signed
            if self.bits == 8:
                return signed._replace(zero_points=moved(signed_bytes(zero_points), xp))
            return signed._replace(element="uint4", zero_points=moved(zero_points, xp))

        def codes(xp: Any, step: int) -> Iterator[Array]:
            whole = words.read(xp)
            for start in range(0, rows, step):
                data = transposed(whole[:, start : start + step]).view(np.uint8)
                yield signed_bytes(data) if self.bits == 8 else data

        return Weight(shape, scaling, codes)

    def _zero_points(self, zeros: Part, rows: int) -> Array | None:
        """Read them as (out, groups) on the host, or give None if all are the middle code."""
        words = zeros.read(np, np.uint32)
        if self.zeros_are_one_less:
            # On the whole word, which undoes the borrow that a zero point of 0 caused when it was written.
            words = words + np.uint32(_ONES[self.bits])
        fields = unpacked(np, words) if self.bits == 4 else words.view(np.uint8)
        points = fields[:, :rows]
        # Servers never read a symmetric layer's zero points, so tools fill them with whatever number.
        is_filler = self.is_symmetric and (points == points[0, 0]).all()
        if is_filler or (points == 1 << self.bits - 1).all():
            return None
        return transposed(points)


def read_format(settings: Settings) -> Format:
    version = settings.choice(settings.spelling(*VERSION_KEYS), ["gptq", "gptq_v2"], "gptq")
    layers = settings.with_overrides("dynamic", KEYS)
    return format_of(
        Gptq.of(each, zeros_are_one_less=version == "gptq") for each in filter(is_packed, layers)
    )


def format_of(variants: Iterable[Gptq]) -> Format:
    # Shapes cannot tell symmetric layers from others, and the symmetric reading heeds real zero points.
    ordered = sorted(dict.fromkeys(variants), key=lambda variant: not variant.is_symmetric)
    return Format(owner, ordered, is_by_inputs=True)


def owner(name: str, stored: Stored) -> str | None:
    return name.removesuffix("qweight") + "weight" if name.endswith(".qweight") else None


def is_packed(settings: Settings) -> bool:
    """Tell whether these layers have codes. AutoRound gives the plain ones 16 or 32 bits."""
    return settings.values.get("bits") not in (16, 32)


def check_integers(settings: Settings) -> None:
    settings.choice("data_type", ["int", "int_sym", "int_asym"], "int")
    settings.choice("pack_dtype", ["int32", "torch.int32"], "int32")
