"""AutoRound: the tensors of GPTQ, AWQ or compressed-tensors, under a config of its own."""

from . import awq, compressed_tensors, gptq, scaled
from .base import Format, Variant
from .block_fp8 import Fp8
from .settings import Settings

_KEYS = *gptq.KEYS, "packing_format", "fmt", "weight_block_size"
_GPTQ_1 = "auto_round:auto_gptq", "auto_round:gptq", "auto"
_GPTQ_2 = "auto_round", "auto_round:gptqmodel"
_AWQ = "auto_round:auto_awq", "auto_round:awq"
_FLOATS = "auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static"


def read_format(settings: Settings) -> Format:
    # Older versions name the packing as a back end, and then the default would be a guess.
    is_older = not settings.has("packing_format") and settings.has("backend")
    key = "backend" if is_older else "packing_format"
    packing = settings.choice(key, [*_GPTQ_1, *_GPTQ_2, *_AWQ, *_FLOATS], "auto")
    layers = filter(gptq.is_packed, settings.with_overrides("extra_config", _KEYS))
    if packing in _FLOATS:
        return Format(compressed_tensors.owner, list(dict.fromkeys(map(_float_variant, layers))))
    if packing in _AWQ:
        return awq.format_of(map(awq.Awq.of, layers))
    return gptq.format_of(gptq.Gptq.of(each, zeros_are_one_less=packing in _GPTQ_1) for each in layers)


def _float_variant(settings: Settings) -> Variant:
    data_type = settings.choice("data_type", ["fp", "fp8", "mx_fp", "mx_fp4", "mx_fp8", "nv_fp", "nv_fp4"])
    if data_type.startswith("nv_fp"):
        return compressed_tensors.NVFP4
    if data_type.startswith("mx_fp") and settings.choice("bits", [4, 8]) == 4:
        return scaled.Mxfp4()
    settings.choice("bits", [8])
    match settings.values.get("group_size"):
        case 0:
            return Fp8(None)
        case list():
            return Fp8(settings.block("group_size"))
    return Fp8((1, settings.group("group_size")))
