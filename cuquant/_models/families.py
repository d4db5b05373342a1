"""How the families of models differ. All are decoders with RMSNorm, rotary embeddings and a gated MLP."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .settings import Settings


class Family(NamedTuple):
    defaults: Mapping[str, Any]  # what transformers takes for a setting that the config leaves out
    # For each kind of linear layer that can have a bias: True, or the setting that gives it one.
    biases: Mapping[str, str | bool]
    slides: Callable[[Settings, int], bool] | None  # whether a layer has a window, unless layer_types says
    has_head_norms: bool = False  # RMSNorm on each head's queries and keys
    has_sinks: bool = False
    router: str | None = None  # the name of the layer that chooses experts, if there are any
    has_clamped_gate: bool = False  # gpt-oss's, whose gate and up are interleaved


def _every_layer(settings: Settings, layer: int) -> bool:
    return True


def _even_layers(settings: Settings, layer: int) -> bool:
    return layer % 2 == 0


def _upper_layers(settings: Settings, layer: int) -> bool:
    return layer >= settings.count("max_window_layers", least=0)


_ATTENTION_BIASES = {"qkv": "attention_bias", "out": "attention_bias"}
_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GPT_OSS_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,  # a softmax over the chosen experts alone comes to the same
    "rope_theta": 150000.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}

# By model_type.
FAMILIES = {
    "llama": Family(
        defaults={"max_position_embeddings": 2048},
        biases=_ATTENTION_BIASES | {"gate_up": "mlp_bias", "down": "mlp_bias"},
        slides=None,
    ),
    "mistral": Family(
        defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        biases={},
        slides=_every_layer,
    ),
    "qwen2": Family(
        defaults=_QWEN_DEFAULTS,
        biases={"qkv": True},
        slides=_upper_layers,
    ),
    "qwen3": Family(
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        biases=_ATTENTION_BIASES,
        slides=_upper_layers,
        has_head_norms=True,
    ),
    "qwen3_moe": Family(
        defaults=_QWEN_DEFAULTS
        | {
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
        biases=_ATTENTION_BIASES,
        slides=_every_layer,
        has_head_norms=True,
        router="gate",
    ),
    "gpt_oss": Family(
        defaults=_GPT_OSS_DEFAULTS,
        biases={**_ATTENTION_BIASES, "router": True, "gate_up": True, "down": True},
        slides=_even_layers,
        has_sinks=True,
        router="router",
        has_clamped_gate=True,
    ),
}
