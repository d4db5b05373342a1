"""All of a config.json that bears on what a model computes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._formats.gates import Gate
from .families import FAMILIES, Family
from .rope import Rope, read_rope
from .settings import Settings

# By hidden_act.
_GATE_FUNCTIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_LAYER_TYPES = _FULL, _SLIDING = "full_attention", "sliding_attention"
# Settings of these families' relatives, each with the value at which it changes nothing.
_NOT_IMPLEMENTED = {
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "partial_rotary_factor": 1,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}
_HEAD_WIDTHS = range(16, 257, 16)  # those that `attention` takes
_MOST_LAYERS = _MOST_EXPERTS = 1024  # far beyond any real model, so that a wrong count is refused at once


class Mixture(NamedTuple):
    experts: int
    chosen: int  # for each token
    inner: int  # the width inside one expert
    renormalizes: bool  # the weights of the chosen experts add up to 1
    layers: frozenset[int]  # those that have experts


class Config(NamedTuple):
    model_type: str
    vocabulary: int
    hidden: int  # the width of the residual stream
    inner: int  # the width inside a feed-forward layer
    heads: int
    kv_heads: int
    head_width: int
    windows: tuple[int | None, ...]  # of each layer's attention
    rope: Rope
    eps: float
    gate: Gate
    biased: frozenset[str]  # the kinds of linear layer that have a bias
    mixture: Mixture | None
    ties_head: bool  # to the embedding

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def layers(self) -> int:
        return len(self.windows)

    def mixture_in(self, layer: int) -> Mixture | None:
        return self.mixture if self.mixture and layer in self.mixture.layers else None


def parse_config(values: Mapping[str, Any]) -> Config:
    """Refuse whatever would change the result and is not implemented."""
    model_type = Settings(values).choice("model_type", FAMILIES)
    family = FAMILIES[model_type]
    settings = Settings({**family.defaults, **values})
    if values.get("rope_parameters") and not values.get("rope_scaling"):
        settings.values.pop("rope_scaling", None)  # the family's default, in the older spelling
    for key, neutral in _NOT_IMPLEMENTED.items():
        if settings.values.get(key, neutral) != neutral:
            raise settings.refuse(key, "is not implemented")

    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.refuse("num_key_value_heads", f"must divide the {heads} heads")
    head_width = settings.count("head_dim", hidden // heads)
    if head_width not in _HEAD_WIDTHS:
        raise Settings({"head_dim": head_width}).refuse("head_dim", "must be a multiple of 16 up to 256")
    layers = range(settings.count("num_hidden_layers", most=_MOST_LAYERS))
    return Config(
        model_type=model_type,
        vocabulary=settings.count("vocab_size"),
        hidden=hidden,
        inner=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        windows=_windows(settings, family, layers),
        rope=read_rope(settings, head_width),
        eps=settings.number("rms_norm_eps", 1e-6),
        gate=_gate(settings, family),
        biased=frozenset(
            kind for kind, key in family.biases.items() if key is True or settings.flag(str(key))
        ),
        mixture=_mixture(settings, layers) if family.router else None,
        ties_head=settings.flag("tie_word_embeddings"),
    )


def _windows(settings: Settings, family: Family, layers: range) -> tuple[int | None, ...]:
    has_switch = "use_sliding_window" in family.defaults  # the other families pay it no heed
    has_window = "sliding_window" in settings and (not has_switch or settings.flag("use_sliding_window"))
    window = settings.count("sliding_window") if family.slides and has_window else None
    if "layer_types" not in settings:
        return tuple(window if family.slides and family.slides(settings, layer) else None for layer in layers)
    types = settings.listed("layer_types")
    if len(types) != len(layers) or any(kind not in _LAYER_TYPES for kind in types):
        raise settings.refuse(
            "layer_types", f"must have {_FULL} or {_SLIDING} for each of {len(layers)} layers"
        )
    if _SLIDING in types and window is None:
        raise settings.refuse("layer_types", f"can only have {_SLIDING} in a model with a sliding window")
    return tuple(window if kind == _SLIDING else None for kind in types)


def _gate(settings: Settings, family: Family) -> Gate:
    if not family.has_clamped_gate:
        return Gate(_GATE_FUNCTIONS[settings.choice("hidden_act", _GATE_FUNCTIONS, "silu")])
    settings.choice("hidden_act", ["silu"], "silu")
    limit, alpha = settings.number("swiglu_limit", 7), settings.number("swiglu_alpha", 1.702)
    return Gate(limit=limit, alpha=alpha, beta=1, interleaved=True)


def _mixture(settings: Settings, layers: range) -> Mixture:
    spelling = "num_local_experts" if "num_local_experts" in settings else "num_experts"
    experts = settings.count(spelling, most=_MOST_EXPERTS)
    chosen = settings.count("num_experts_per_tok")
    if chosen > experts:
        raise settings.refuse("num_experts_per_tok", f"must not exceed the {experts} experts")
    inner = settings.count("moe_intermediate_size", settings.count("intermediate_size"))
    period, dense = settings.count("decoder_sparse_step", 1), settings.listed("mlp_only_layers")
    sparse = frozenset(layer for layer in layers if (layer + 1) % period == 0 and layer not in dense)
    return Mixture(experts, chosen, inner, settings.flag("norm_topk_prob"), sparse)
