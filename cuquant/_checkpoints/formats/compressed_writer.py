"""Writes compressed-tensors, with one group for all the layers that convert."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._api.quantized import Quantized
from ..._formats.schemes import BLOCK_SIDES, SCHEMES, Scheme, element_of, rule_of, scales_shape
from ..._integers import ceil_div
from ..._spec import Array, Shape
from ..._storage.files import CODES, Entry
from .base import entry
from .ignore import ignore_list
from .nibbles import SIGN_BITS, packed

WRITTEN = [SCHEMES[name] for name in ("fp8_row", "int8_row", "nvfp4", "mxfp4")] + [
    replace(SCHEMES[name], block=(1, size)) for name in ("int4", "uint4") for size in BLOCK_SIDES[1:]
]
_NIBBLES_IN_WORD = 8


@dataclass(frozen=True)
class CompressedWriter:
    scheme: Scheme

    @property
    def multiples(self) -> tuple[int, int]:
        return 1, self._group_size or 1

    @property
    def _group_size(self) -> int | None:
        return self.scheme.block and self.scheme.block[1]

    @property
    def _bits(self) -> int:
        return 8 // element_of(self.scheme).per_byte

    @property
    def _format(self) -> str:
        match self.scheme.element:
            case "e4m3":
                return "float-quantized"
            case "int8":
                return "int-quantized"
            case "e2m1":
                return "nvfp4-pack-quantized" if self.scheme.scale == "nvfp4" else "mxfp4-pack-quantized"
        return "pack-quantized"

    def entries(self, name: str, shape: Shape) -> dict[str, Entry]:
        element, rule = element_of(self.scheme), rule_of(self.scheme)
        rows, cols = shape
        _, groups = scales_shape(shape, self.scheme.block)
        scale_dtype = "U8" if rule.powers_of_two else CODES[rule.dtype.name]
        entries = {f"{name}_scale": entry(scale_dtype, rows, groups)}
        if self._bits == 8:
            entries[name] = entry(CODES[element.dtype.name], rows, cols)
        elif element.is_integer:
            entries[f"{name}_packed"] = entry("I32", rows, cols // _NIBBLES_IN_WORD)
            entries[f"{name}_shape"] = entry("I64", 2)
        else:
            entries[f"{name}_packed"] = entry("U8", rows, cols // 2)
        if rule.two_levels:
            entries[f"{name}_global_scale"] = entry("F32", 1)
        if element.has_zero_point:
            entries[f"{name}_zero_point"] = entry("I32", ceil_div(rows, _NIBBLES_IN_WORD), groups)
        return entries

    def pieces(self, name: str, q: Quantized, shape: Shape, is_first: bool) -> dict[str, Array]:
        codes = q.codes ^ SIGN_BITS if q.scheme.element == "int4" else q.codes
        pieces = {name if self._bits == 8 else f"{name}_packed": codes, f"{name}_scale": q.scales}
        if q.zero_points is not None:
            pieces[f"{name}_zero_point"] = packed(q.zero_points.T).T
        if is_first and q.tensor_scale is not None:
            pieces[f"{name}_global_scale"] = 1 / q.tensor_scale
        if is_first and self._format == "pack-quantized":
            pieces[f"{name}_shape"] = np.array(shape, np.int64)
        return pieces

    def settings(self, modules_left: list[str], converted: Collection[str]) -> dict[str, Any]:
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": self._format,
            "config_groups": {"group_0": self._group()},
            "ignore": ignore_list(modules_left, converted),
        }

    def _group(self) -> dict[str, Any]:
        element = element_of(self.scheme)
        kind = {
            "type": "int" if element.is_integer else "float",
            "num_bits": self._bits,
            "symmetric": not element.has_zero_point,
        }
        strategy = "group" if self._group_size else "channel"
        if rule_of(self.scheme).two_levels:
            strategy = "tensor_group"
        # Servers multiply 8-bit codes, and so round the activations as they come.
        activations = kind | {"strategy": "token", "dynamic": True} if self._bits == 8 else None
        return {
            "targets": ["Linear"],
            "format": self._format,
            "weights": kind | {"strategy": strategy, "group_size": self._group_size, "dynamic": False},
            "input_activations": activations,
        }
