"""The one table of what loaders do with the models that `convert` writes, where they do not just read them.

The rows for vLLM 0.36 and SGLang 1.0.1 come from their sources. Those for transformers 5.27 come from running
it, and `python -m benchmarks.loaders` checks them again. cuquant reads all that it writes.
"""

from collections.abc import Callable, Collection
from enum import Enum
from typing import NamedTuple

from . import kinds
from .written import Written

LOADERS = "transformers", "vllm", "sglang", "cuquant"
_TITLES = {"transformers": "transformers", "vllm": "vLLM", "sglang": "SGLang"}
Condition = Callable[[Written], bool]


class Effect(Enum):
    MISREADS = "gives wrong values with no error"
    FAILS = "fails"
    ROUNDS = "also rounds activations to FP4"
    # It would misread the model, but for a `dequantize` key in the config, which servers ignore.
    DEQUANTIZES = "is told to dequantize as it loads, since it would lose scales"


class Limit(NamedTuple):
    loader: str
    effect: Effect
    case: str  # in words
    schemes: Collection[str]
    applies: Condition

    @property
    def is_silent(self) -> bool:
        return self.effect is Effect.MISREADS

    def __str__(self) -> str:
        return f"{_TITLES[self.loader]} {self.effect.value} {self.case}"


def limits(model: Written) -> list[Limit]:
    return [limit for limit in _LIMITS if model.scheme in limit.schemes and limit.applies(model)]


_BLOCK_FP8 = ("fp8_block",)
_INT4, _FP4 = ("int4", "uint4"), ("nvfp4", "mxfp4")
_FOUR_BITS = *_INT4, *_FP4
_COMPRESSED = "fp8_row", "int8_row", *_FOUR_BITS
_QUANTIZED = *_BLOCK_FP8, *_COMPRESSED
_MARLIN_GROUP_SIZES = 32, 64, 128

# Types of models whose experts every loader reads with a tensor for each matrix, even if they came stacked,
_SPLIT_EVERYWHERE = """
    deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa olmoe qwen2_moe
    qwen3_5_moe qwen3_5_moe_text qwen3_moe qwen3_next
"""
# and of those whose experts servers read so, while transformers knows only stacks. Under compressed-tensors
# it is the other way round for Llama 4.
_LLAMA4 = "llama4 llama4_text"
_SPLIT_IN_SERVERS = "gemma4 gemma4_text qwen3_vl_moe"
# SGLang's other models skip each tensor named weight_packed.
_SGLANG_MXFP4_EXPERTS = """
    deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 glm4_moe_lite glm5_next glm_moe_dsa granitemoe kimi_k25
    kimi_k3 minimax_m3_vl qwen3_5_moe qwen3_5_moe_text
"""
_KEPT_BY_TRANSFORMERS = {kinds.ROUTER, kinds.IN_FLOAT32, *kinds.READ_WITHOUT_SCALES}
_KEPT_BY_SERVERS = {kinds.HEAD, kinds.ROUTER, kinds.PLAIN_IN_SERVERS}


def _has_experts(model: Written) -> bool:
    return model.has_converted_experts


def _has_merged_experts(model: Written) -> bool:
    """transformers merges experts into stacks as it loads, and passes on only codes and block scales."""
    return model.has_converted_experts and not model.is_among(_LLAMA4)


def _has_plain_merged_experts(model: Written) -> bool:
    return model.has_plain_experts and not model.is_among(_LLAMA4)


def _has_split_experts_in(types: str) -> Condition:
    return lambda model: (model.has_converted_experts or model.has_plain_experts) and model.is_among(types)


def _is_split_in_another_model(model: Written) -> bool:
    """A class that is not known to read split experts must be taken to skip them."""
    is_known = model.is_among(f"{_SPLIT_EVERYWHERE} {_SPLIT_IN_SERVERS} {_LLAMA4}")
    return model.has_split_stacks and model.names_a_class and not is_known


def _forces(reasons: Collection[str]) -> Condition:
    return lambda model: not model.forced.isdisjoint(reasons)


def _architectures(effect: Effect, schemes: Collection[str], types: str, hint: str = "") -> Limit:
    """Make a row for models whose layers transformers renames, splits, shares or does not replace."""
    case = f"for this architecture in this format{hint}"
    return Limit("transformers", effect, case, schemes, lambda model: model.is_among(types))


_MISREADS, _FAILS, _ROUNDS, _DEQUANTIZES = Effect
_SPLIT = "for this model's experts if each has tensors of its own"
_FORCED = "for a layer that --include names, as it keeps that layer plain"

_LIMITS = (
    # Experts
    Limit("transformers", _MISREADS, "for experts in nvfp4", ["nvfp4"], _has_merged_experts),
    Limit(
        "transformers", _FAILS, "on experts in uint4 or int8_row", ["uint4", "int8_row"], _has_merged_experts
    ),
    Limit(
        "transformers",
        _FAILS,
        "on plain experts in this scheme",
        ["int8_row", *_FOUR_BITS],
        _has_plain_merged_experts,
    ),
    Limit(
        "transformers",
        _MISREADS,
        "for Nemotron-H's plain experts in a model of 4 bits",
        _FOUR_BITS,
        lambda model: model.has_plain_experts and model.is_among("nemotron_h"),
    ),
    Limit("sglang", _FAILS, "on experts in int8_row", ["int8_row"], _has_experts),
    Limit(
        "sglang",
        _MISREADS,
        "for this model's experts in mxfp4",
        ["mxfp4"],
        lambda model: model.has_converted_experts and not model.is_among(_SGLANG_MXFP4_EXPERTS),
    ),
    # Stacks of experts
    Limit(
        "transformers", _MISREADS, _SPLIT, [*_QUANTIZED, "bfloat16"], _has_split_experts_in(_SPLIT_IN_SERVERS)
    ),
    Limit("transformers", _MISREADS, _SPLIT, [*_BLOCK_FP8, "bfloat16"], _has_split_experts_in(_LLAMA4)),
    Limit(
        "transformers",
        _MISREADS,
        "for Llama 4's experts if they stay stacked in this format",
        _COMPRESSED,
        lambda model: model.has_stacks and model.is_among(_LLAMA4),
    ),
    *(Limit(loader, _MISREADS, _SPLIT, _QUANTIZED, _is_split_in_another_model) for loader in _TITLES),
    # Schemes
    Limit(
        "transformers",
        _FAILS,
        "on FP4 unless it is given dtype='bfloat16'",
        _FP4,
        lambda model: model.dtype != "bfloat16",
    ),
    Limit(
        "sglang",
        _FAILS,
        "on groups of other than 32, 64 or 128",
        _INT4,
        lambda model: model.group_size not in _MARLIN_GROUP_SIZES,
    ),
    Limit("vllm", _ROUNDS, "beside mxfp4 weights on Blackwell", ["mxfp4"], lambda model: True),
    # Layers that convert only on request
    Limit("transformers", _MISREADS, _FORCED, _QUANTIZED, _forces(_KEPT_BY_TRANSFORMERS)),
    Limit("vllm", _FAILS, _FORCED, _QUANTIZED, _forces(_KEPT_BY_SERVERS)),
    Limit("sglang", _MISREADS, _FORCED, _QUANTIZED, _forces(_KEPT_BY_SERVERS)),
    Limit("sglang", _MISREADS, "for kv_b_proj in this scheme", _COMPRESSED, _forces([kinds.READ_BY_SGLANG])),
    # Architectures
    _architectures(
        _DEQUANTIZES,
        _BLOCK_FP8,
        "falcon ibert inkling2_loop_text inkling2_text lara_mini shieldgemma2 zamba zamba2",
    ),
    _architectures(
        _DEQUANTIZES,
        _COMPRESSED,
        """
        axk2 cohere_asr cohere_asr_v2 deepseek_v4 ergo ibert inkling2_loop_text inkling2_text
        kyutai_speech_to_text molmo3 nemo_speechlm pi0 pi05 shieldgemma2 ultravbert zamba zamba2
        """,
    ),
    _architectures(
        _MISREADS,
        _BLOCK_FP8,
        "ergo gte jina_embeddings_v3 kyutai_speech_to_text nomic_bert param2moe sarvam_moe",
    ),
    _architectures(_MISREADS, _COMPRESSED, "jina_embeddings_v3"),
    _architectures(_FAILS, _QUANTIZED, "ernie4_5_vl_moe inkling_mm_model molmo3 nemo_speechlm qianfan_ocr"),
    _architectures(_FAILS, _BLOCK_FP8, "hrm_text molmo2 nllb-moe switch_transformers unlimited_ocr"),
    _architectures(
        _FAILS,
        _FOUR_BITS,
        "bailing_hybrid glm5_next inkling2_loop_text inkling2_text kimi_linear olmo_hybrid ovis2_5 step3p7",
    ),
    _architectures(_FAILS, _FOUR_BITS, "falcon longt5 mt5 t5 umt5", ", unless it is given dequantize=True"),
)
