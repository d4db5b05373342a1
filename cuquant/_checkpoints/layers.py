"""Which tensors convert. A checkpoint does not say what kind of layer a tensor is in, so names must tell."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from .._storage.files import Stored
from .errors import ModelError

# Each is searched for in a module's name.
_KINDS = {
    "output head": r"(^|\.)(\w*lm_heads?|head|classifier|score|embed_out|proj_out|cls|predictions)(\.|$)",
    "embedding": r"emb[^.]*(\.\d+)?$|(^|\.)(wte|wpe|shared|relative_attention_bias|bias_values)$",
    "norm": r"norm[^.]*$",
    "router": r"(^|\.)(gate|\w*router|shared_expert_gate)(\.|$)",
    # On a GPU these stay plain linear layers, which would take the codes without their scales.
    "transformers keeps it in float32": r"DenseReluDense\.wo$|attn\.(indexer\.)?compressor\.|\bqformer\.",
}
_CONV1D_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"}
_CONV1D = r"(^|\.)(c_attn|q_attn|c_fc|c_proj)$"
# Siblings that servers join into one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)
# A head that is tied to the embedding is in no file, and loaders must still be told to leave it.
_TIED_HEADS = {
    "biogpt": "output_projection",
    "distilbert": "vocab_projector",
    "flaubert": "pred_layer.proj",
    "gpt_neox": "embed_out",
    "gpt_neox_japanese": "embed_out",
    "modernbert": "decoder",
    "modernbert-decoder": "decoder",
    "neomme": "unembedding_projection",
    "trocr": "output_projection",
    "whisper": "proj_out",
    "xlm": "pred_layer.proj",
    "xlnet": "lm_loss",
}


def choose(
    tensors: Mapping[str, Stored], config: dict[str, Any], skip: Sequence[str], block: int
) -> tuple[dict[str, str], list[str]]:
    """The reason for each tensor that is left, and the `modules_to_not_convert` that says so to loaders."""
    types, vocabularies = set(_settings(config, "model_type")), set(_settings(config, "vocab_size"))
    heads = {"lm_head", *(_TIED_HEADS[kind] for kind in types if kind in _TIED_HEADS)}
    heads |= {name.removesuffix("bias") + "decoder" for name in tensors if name.endswith("predictions.bias")}
    skipped = _skipped([*tensors, *heads], skip)
    left = {}
    for name, stored in tensors.items():
        if reason := _why_left(name, stored, types, vocabularies, block) or skipped.get(name):
            left[name] = reason
        elif name.removesuffix("out_proj.weight") + "in_proj_weight" in tensors:
            left[name] = "PyTorch's MultiheadAttention reads it without its scales"

    while True:  # leaving one layer can force another
        listed = heads | {module for name in left for module in _modules(name, tensors[name])}
        forced = _named_alike(tensors, listed) | _fused_with(tensors, left)
        if forced.keys() <= left.keys():
            return {name: left[name] for name in tensors if name in left}, sorted(listed)
        left = forced | left


def _settings(config: dict[str, Any], key: str) -> Iterator[Any]:
    """From the configurations of a model's parts too."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _settings(value, key)
        elif name == key and isinstance(value, str | int):
            yield value


def _skipped(names: Collection[str], patterns: Sequence[str]) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for pattern in patterns:
        found = [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")]
        if not found:
            raise ModelError(f"--skip {pattern}: matches no tensor; --dry-run without it lists their names")
        reasons |= dict.fromkeys(found, f"--skip {pattern}")
    return reasons


def _why_left(name: str, stored: Stored, types: set[str], vocabularies: set[int], block: int) -> str | None:
    module = name.removesuffix(".weight")
    if len(stored.shape) < 2:
        return "vector or scalar"
    if len(stored.shape) == 3 and _experts(name):
        return "experts stacked in one tensor"
    if not _is_matrix(name, stored):
        return "not a linear layer's weight"
    if kind := next((kind for kind, pattern in _KINDS.items() if re.search(pattern, module)), None):
        return kind
    if stored.shape[0] in vocabularies and not re.search(r"\.\d+\.", name):
        return "sized as the vocabulary"
    if types & _CONV1D_MODELS and re.search(_CONV1D, module):
        return "transposed Conv1D"
    if stored.dtype not in ("F16", "BF16", "F32"):
        return f"dtype {stored.dtype}"
    if any(side % block or not side for side in stored.shape):
        return f"a side is not a multiple of {block}"
    return None


def _is_matrix(name: str, stored: Stored) -> bool:
    return len(stored.shape) == 2 and name.endswith(".weight")


def _experts(name: str) -> str | None:
    """The module that holds all of a layer's experts, which loaders run as one."""
    before, found, _ = name.partition(".experts.")
    return f"{before}.experts" if found else None


def _modules(name: str, stored: Stored) -> Iterator[str]:
    """What a loader might convert, unless it is told that this tensor is left."""
    if _is_matrix(name, stored):
        yield name.removesuffix(".weight")
    if (experts := _experts(name)) and (_is_matrix(name, stored) or len(stored.shape) == 3):
        yield experts


def _fused_with(tensors: Mapping[str, Stored], left: Collection[str]) -> dict[str, str]:
    groups = defaultdict(list)
    for name, stored in tensors.items():
        if _is_matrix(name, stored):
            parent, _, leaf = name.removesuffix(".weight").rpartition(".")
            siblings = next((leaves for leaves in _FUSED if leaf in leaves), leaf)
            groups[_experts(name) or (parent, siblings)].append(name)
    broken = (group for group in groups.values() if any(name in left for name in group))
    return {name: "fused with a layer that is left" for group in broken for name in group}


def _named_alike(names: Collection[str], listed: set[str]) -> dict[str, str]:
    """transformers also leaves a module whose name starts or ends with a listed one."""
    alike = {}
    for name in names:
        module = name.removesuffix(".weight")
        starts = (module[: dot.start()] for dot in re.finditer(r"\.", module))
        ends = (module[start:] for start in range(len(module)))
        if not listed.isdisjoint((*starts, *ends)):
            alike[name] = "named like a layer that is left"
    return alike
