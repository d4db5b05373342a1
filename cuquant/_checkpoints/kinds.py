"""What kind of layer a matrix is in. A checkpoint does not say, so names must tell."""

import re
from collections.abc import Collection

from .structure import TOKEN_EMBEDDING

# Why loaders keep a layer plain.
HEAD, ROUTER = "output head", "router"
IN_FLOAT32 = "transformers keeps it in float32"
PLAIN_IN_SERVERS = "servers keep it plain"
READ_BY_SGLANG = "SGLang reads it directly"
_READ_BY_MAMBA, _READ_BY_TORCH, _READ_BY_WAVLM = READ_WITHOUT_SCALES = [
    f"{reader} reads it without its scales" for reader in ("Mamba", "PyTorch's MultiheadAttention", "WavLM")
]

# Each is searched for in a module's name. Loaders have no FP8 layer for these,
_NOT_LINEAR = {
    "embedding": r"emb(?!ed_out$)[^.]*(\.\d+)?$|(^|\.)(wte|wpe|shared|relative_attention_bias|bias_values)$",
    "norm": r"norm[^.]*$",
}
# and these are linear layers that some loader keeps plain, and so would give the codes without their scales.
_KEPT_PLAIN = {
    HEAD: r"(^|\.)(\w*lm_heads?|head|classifier|score|embed_out|proj_out|cls|predictions)(\.|$)",
    ROUTER: r"(^|\.)(gate|\w*router|shared_expert_gate)(\.|$)",
    IN_FLOAT32: (
        r"DenseReluDense\.wo$|attn\.(indexer\.)?compressor\.|\bqformer\.|indexer\.weights_proj$"
        r"|_message_gate\.down_proj$|\.(message|forget)_gate_proj$"
    ),
    PLAIN_IN_SERVERS: r"\beh_proj$|\bmtp_layers\.\d+\.input_proj$|\bkey_(value|gate)_projection$",
    READ_BY_SGLANG: r"\bkv_b_proj$",
    _READ_BY_MAMBA: r"\b(mixer|mamba)\.(x|dt|out)_proj$",
}
# A module that has this parameter passes these layers' weights to a function of its own.
_READ_DIRECTLY = {
    "in_proj_weight": (_READ_BY_TORCH, ("out_proj",)),
    "q_proj_weight": (_READ_BY_TORCH, ("out_proj",)),
    "gru_rel_pos_const": (_READ_BY_WAVLM, ("q_proj", "k_proj", "v_proj", "out_proj")),
    "D": (_READ_BY_MAMBA, ("x_proj", "dt_proj", "out_proj")),
}
_CONV1D_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"}
_CONV1D = r"(^|\.)(c_attn|q_attn|c_fc|c_proj)$"
# A head that is tied to the embedding is in no file, and loaders must still be told to leave it.
_TIED_HEADS = {
    "biogpt": "output_projection",
    "canary": "proj_out",
    "cohere_asr": "proj_out",
    "cohere_asr_v2": "proj_out",
    "convbert": "generator_lm_head",
    "distilbert": "vocab_projector",
    "electra": "generator_lm_head",
    "flaubert": "pred_layer.proj",
    "gpt_neox": "embed_out",
    "gpt_neox_japanese": "embed_out",
    "modernbert": "decoder",
    "modernbert-decoder": "decoder",
    "moonshine": "proj_out",
    "neomme": "unembedding_projection",
    "trocr": "output_projection",
    "ultrabert": "head.decoder",
    "whisper": "proj_out",
    "xlm": "pred_layer.proj",
    "xlnet": "lm_loss",
}
# transformers renames this module's tensors as it loads them, but not its name in the list of those left.
_RENAMED = {"model.projector.layers": "model.multi_modal_projector"}


def not_linear(module: str, types: set[str]) -> str | None:
    return "transposed Conv1D" if _is_conv1d(module, types) else _first_found(_NOT_LINEAR, module)


def is_stored_by_inputs(module: str, types: set[str]) -> bool:
    """Tell whether the unquantized model has this matrix as (in, out), where a token is an input."""
    return _is_conv1d(module, types) or bool(TOKEN_EMBEDDING.search(module.rpartition(".")[2]))


def _is_conv1d(module: str, types: set[str]) -> bool:
    return bool(types & _CONV1D_MODELS and re.search(_CONV1D, module))


def kept_plain(module: str, tensors: Collection[str]) -> str | None:
    leaf = module.rpartition(".")[2]
    for parameter, (reason, leaves) in _READ_DIRECTLY.items():
        if leaf in leaves and module.removesuffix(leaf) + parameter in tensors:
            return reason
    return _first_found(_KEPT_PLAIN, module)


def tied_heads(tensors: Collection[str], types: set[str]) -> set[str]:
    heads = {"lm_head", *(_TIED_HEADS[kind] for kind in types if kind in _TIED_HEADS)}
    bert_biases = (name for name in tensors if name.endswith("predictions.bias"))
    return heads | {name.removesuffix("bias") + "decoder" for name in bert_biases}


def aliases(module: str) -> set[str]:
    return {module, _RENAMED.get(module, module)}


def _first_found(patterns: dict[str, str], module: str) -> str | None:
    return next((kind for kind, pattern in patterns.items() if re.search(pattern, module)), None)
