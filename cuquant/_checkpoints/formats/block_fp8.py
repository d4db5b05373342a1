"""quant_method "fp8": E4M3 weights with a scale for each block, as in DeepSeek's models, row or tensor.

DeepSeek V4 and others keep their experts in FP4 under the same method, and GPTQModel divides by its scales.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from ..._api.quantized import Quantized
from ..._formats.schemes import SCHEMES, Block, Scheme, scales_shape
from ..._spec import Array, Shape
from ..._storage.files import Entry, Stored
from . import scaled
from .base import Format, Parts, Variant, Weight, entry
from .scaled import MATRIX, ROW, STACK
from .settings import Settings

WRITTEN = SCHEMES["fp8_block"], replace(SCHEMES["fp8_block"], scale="pow2")
_SCALES = "_scale_inv"  # after a weight's name. Despite the name, they multiply
_E4M3_NAMES = "e4m3", "e4m3fn", "float8_e4m3fn", "fp8"
_ELEMENT_KEYS = "fmt", "format", "checkpoint_format"
_EXPERT_KEYS = "expert_dtype", "store_dtype", "routed_experts_quant_method"
_KEYS = (
    *("weight_block_size", "weight_scale_method", "weight_scale_semantics", "modules_to_convert"),
    *(*_ELEMENT_KEYS, *_EXPERT_KEYS, "moe_quant_algo"),
    # GPTQModel and AutoRound write these for every method. The keys above decide.
    *("bits", "group_size", "sym", "desc_act", "pack_dtype", "data_type", "packing_format"),
)


@dataclass(frozen=True)
class Fp8:
    block: Block
    divides: bool = False

    def weight(self, name: str, parts: Parts) -> Weight:
        codes = parts.take(name, ["F8_E4M3"], MATRIX, STACK)
        scales = scaled.scale_name_of(name, parts)
        return scaled.eight_bits(parts, "e4m3", codes, scales, self.block, self.divides)


def read_format(settings: Settings) -> Format:
    for key in _EXPERT_KEYS:
        settings.choice(key, ["fp8", "fp4", "mxfp4"], "fp8")
    variants: list[Variant] = []
    for layers in settings.with_overrides("dynamic", _KEYS):
        variants += _fp8_variants(layers)
    # Many configs leave it to the tensors to show that experts are MXFP4.
    variants.append(scaled.Mxfp4())
    if settings.choice("moe_quant_algo", ["FP8", "MXFP4", "NVFP4"], "FP8") == "NVFP4":
        variants.append(scaled.Nvfp4())
    return Format(_owner, list(dict.fromkeys(variants)))


def _fp8_variants(settings: Settings) -> list[Fp8]:
    for key in _ELEMENT_KEYS:
        settings.choice(key, _E4M3_NAMES, "e4m3")
    if settings.has("weight_scale_method") or settings.has("weight_scale_semantics"):
        return _gptqmodel_variants(settings)
    if not settings.values.get("weight_block_size"):
        return [Fp8(None), Fp8(ROW)]
    # transformers gives the embeddings that it is told to convert one scale each.
    embeddings = [Fp8(None)] if settings.values.get("modules_to_convert") else []
    return [Fp8(settings.block("weight_block_size")), *embeddings]


def _gptqmodel_variants(settings: Settings) -> list[Fp8]:
    settings.choice("weight_scale_semantics", ["inverse"], "inverse")
    implied = "block" if settings.has("weight_block_size") else "row"
    match settings.choice("weight_scale_method", ["tensor", "row", "block"], implied):
        case "tensor":
            return [Fp8(None, divides=True)]
        case "row":
            return [Fp8(ROW, divides=True)]
    return [Fp8(settings.block("weight_block_size"), divides=True)]


def _owner(name: str, stored: Stored) -> str | None:
    is_fp4_expert = stored.dtype in ("I8", "U8") and name.endswith(".weight") and ".experts." in name
    is_fp8 = stored.dtype == "F8_E4M3" and not name.endswith(("_scale", "_zero_point"))
    return name if is_fp8 or is_fp4_expert else None


@dataclass(frozen=True)
class BlockFP8Writer:
    scheme: Scheme
    multiples: tuple[int, int] = 128, 128  # transformers misreads a partial block

    def entries(self, name: str, shape: Shape) -> dict[str, Entry]:
        scales = entry("F32", *scales_shape(shape, self.scheme.block))
        return {name: entry("F8_E4M3", *shape), name + _SCALES: scales}

    def pieces(self, name: str, q: Quantized, shape: Shape, is_first: bool) -> dict[str, Array]:
        return {name: q.codes, name + _SCALES: q.scales}

    def settings(self, modules_left: list[str], converted: Collection[str]) -> dict[str, Any]:
        # Powers of two are stored as float32 too, as in DeepSeek V3.1.
        scale_format = {"scale_fmt": "ue8m0"} if self.scheme.scale == "pow2" else {}
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            **scale_format,
            "weight_block_size": list(self.multiples),
            "modules_to_not_convert": modules_left,
        }
