"""Reads compressed-tensors, the format of llm-compressor and vLLM."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._backends.moves import moved
from ..._formats.schemes import Block
from ..._integers import ceil_div
from ..._spec import Array
from ..._storage.files import Stored
from . import scaled
from .base import FLOATS, Format, Part, Parts, Scaling, Variant, Weight, groups_of
from .nibbles import WORD_BITS, signed_bytes
from .scaled import MATRIX, ROW
from .settings import Settings

NVFP4 = scaled.Nvfp4("_global_scale", divides=True)
_FORMATS = ["dense", "mixed-precision"] + [
    f"{kind}-quantized" for kind in ("naive", "float", "int", "pack", "mxfp8", "nvfp4-pack", "mxfp4-pack")
]
_KEYS = "config_groups", "format", "sparsity_config", "quantization_status", "version"
_GROUP_KEYS = "targets", "weights", "format"
_WEIGHT_KEYS = (
    *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
    "dynamic",  # such weights have no stored scales, and are refused for that
)


def read_format(settings: Settings) -> Format:
    settings.check_keys(_KEYS)
    settings.choice("format", _FORMATS, "dense")
    settings.within("sparsity_config").choice("format", ["dense"], "dense")
    variants = []
    for group in settings.entries("config_groups"):
        group.check_keys(_GROUP_KEYS)
        group.choice("format", _FORMATS, "dense")
        if group.values.get("weights"):
            variants.append(_variant(group.within("weights")))
    # A symmetric variant would take a layer's zero points too, and then refuse them unless they are zeros.
    variants.sort(key=lambda variant: not isinstance(variant, Codes) or variant.is_symmetric)
    return Format(owner, list(dict.fromkeys(variants)))


def _variant(weights: Settings) -> Variant:
    weights.check_keys(_WEIGHT_KEYS)
    is_float = weights.choice("type", ["int", "float"], "int") == "float"
    bits = weights.choice("num_bits", [4, 8])
    is_symmetric = weights.choice("symmetric", [True] if is_float else [True, False], True)
    if is_float and bits == 4:
        is_nvfp4 = weights.choice("group_size", [16, 32]) == 16
        return NVFP4 if is_nvfp4 else scaled.Mxfp4()
    order = weights.choice("actorder", [False, "weight", "static", True, "group", "dynamic"], False)
    return Codes(is_float, bits, _block(weights), is_symmetric, order in (True, "group", "dynamic"))


def _block(weights: Settings) -> Block:
    implied = "group" if weights.values.get("group_size") else "tensor"
    match weights.choice("strategy", ["tensor", "channel", "group", "tensor_group", "block"], implied):
        case "tensor":
            return None
        case "channel":
            return ROW
        case "block":
            return weights.block("block_structure")
    return 1, weights.group("group_size")


def owner(name: str, stored: Stored) -> str | None:
    is_unpacked = name.endswith(".weight") and stored.dtype in ("I8", "F8_E4M3")
    return name.removesuffix("_packed") if is_unpacked or name.endswith(".weight_packed") else None


@dataclass(frozen=True)
class Codes:
    """FP8, or integers that have a byte each or are packed into words."""

    is_float: bool
    bits: int
    block: Block
    is_symmetric: bool
    is_reordered: bool

    def weight(self, name: str, parts: Parts) -> Weight:
        if self.is_float or parts.codes == name:
            element, dtype = ("e4m3", "F8_E4M3") if self.is_float else ("int8", "I8")
            codes = parts.take(name, [dtype], MATRIX)
            bare = scaled.eight_bits(parts, element, codes, f"{name}_scale", self.block)
        else:
            bare = self._packed(name, parts)
        shapes = scaled.scale_shapes(bare.shape, self.block)
        rows, count = shapes[0] or (1, 1)
        take_groups = parts.take if self.is_reordered else parts.optional
        groups = take_groups(f"{name}_g_idx", ["I32", "I64"], bare.shape[1:])
        zeros_name = f"{name}_zero_point"
        if self.is_symmetric:  # older versions wrote zeros
            zeros = parts.optional(zeros_name, ["I8", "F8_E4M3", *FLOATS], *shapes)
        elif zeros_name in parts and parts.model.tensors[zeros_name].dtype == "I32":
            zeros = parts.take(zeros_name, ["I32"], (ceil_div(rows * self.bits, WORD_BITS), count))
        else:
            zeros = parts.take(zeros_name, ["I8"], *shapes)

        def scaling(xp: Any) -> Scaling:
            own = bare.scaling(xp)._replace(groups=groups_of(groups, count))
            if zeros is None or self.is_symmetric:
                if zeros and zeros.read().any():
                    raise zeros.refuse("must be zeros, as its group is symmetric")
                return own
            points = self._signed_zero_points(zeros, rows).reshape(shapes[0])
            if own.element == "int4":
                own, points = own._replace(element="uint4"), np.asarray(points + 8).view(np.uint8)
            return own._replace(zero_points=moved(points, xp))

        return bare._replace(scaling=scaling)

    def _packed(self, name: str, parts: Parts) -> Weight:
        """Take codes that count from the lowest value, along the rows of words."""
        shape = rows, cols = tuple(parts.take(f"{name}_shape", ["I64", "I32"], (2,)).read().tolist())
        words = parts.take(parts.codes, ["I32"], (rows, ceil_div(cols * self.bits, WORD_BITS)))
        shapes = scaled.scale_shapes(shape, self.block)
        scales = parts.take(f"{name}_scale", FLOATS, *shapes)

        def scaling(xp: Any) -> Scaling:
            return Scaling(f"int{self.bits}", self.block, scales.read(xp).reshape(shapes[0]))

        def codes(xp: Any, step: int) -> Iterator[Array]:
            for slab in words.slabs(xp, step, np.uint8):
                data = slab[:, : ceil_div(cols * self.bits, 8)]
                yield signed_bytes(data) if self.bits == 8 else data

        return Weight(shape, scaling, codes)

    def _signed_zero_points(self, zeros: Part, rows: int) -> Array:
        """Read them on the host, as they are too few to be worth a GPU's launches."""
        stored = zeros.read()
        if zeros.dtype == "I8":
            return stored
        # They are packed down the rows, and count from the lowest value.
        shifts = np.arange(0, WORD_BITS, self.bits, dtype=np.int32)[:, None]
        highest, middle = (1 << self.bits) - 1, 1 << self.bits - 1
        fields = (stored[:, None] >> shifts).astype(np.uint8) & highest
        return (fields.reshape(-1, stored.shape[1])[:rows] - middle).view(np.int8)
