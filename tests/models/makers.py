"""Tiny random models of every family."""

import json

import ml_dtypes
import numpy as np

import cuquant
from cuquant._models.config import parse_config
from cuquant._models.layout import tensor_shapes

WORDS, CONTEXT = 272, 160
_COMMON = {
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "rope_scaling": None,
    "dtype": "float32",
}
_OWN = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2}},
    "mistral": {"sliding_window": 5, "hidden_act": "gelu_pytorch_tanh"},
    "qwen2": {
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 7,
        "max_window_layers": 1,
    },
    "qwen3": {},
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
    },
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 3, "sliding_window": 6, "swiglu_limit": 1.5},
}
FAMILIES = list(_OWN)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "{{ message.role[0] }}:{{ message.content }};{% endfor %}\n"
    "{% if add_generation_prompt %}a:{% endif %}"
)


class Tensors(dict):
    """As `load_model` gives them."""

    def __init__(self, tensors, config):
        super().__init__(tensors)
        self.config = config


def config_of(family, **settings):
    return {"model_type": family} | _COMMON | _OWN[family] | settings


def tensors_of(family, stacked=False, **settings):
    config, rng = config_of(family, **settings), np.random.default_rng(0)
    dtype = np.dtype(getattr(ml_dtypes, config["dtype"], config["dtype"]))

    def drawn(name, shape):
        values = rng.standard_normal(shape)
        return (
            values if name.endswith(("sinks", "tokens.weight")) else values / 8 + ("norm" in name)
        ).astype(dtype)

    shapes = tensor_shapes(parse_config(config), stacked)
    return Tensors({name: drawn(name, shape) for name, shape in shapes.items()}, config)


def write_model(folder, tensors, template=TEMPLATE, special=("<s>",)):
    """Its tokenizer has a token for each byte, and then the special ones."""
    folder.mkdir()
    cuquant.save(folder / "model.safetensors", dict(tensors))
    (folder / "config.json").write_text(json.dumps(tensors.config))
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, printable), *map(chr, range(256, 512 - len(printable)))]  # GPT-2's names for bytes
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    write_tokenizer(folder, alphabet, [], by_bytes, special)
    settings = {"bos_token": {"content": "<s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_tokenizer(folder, vocabulary, merges, spelling, special=("<s>",)):
    numbers = {token: number for number, token in enumerate(vocabulary)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token, "special": True, **flags}
            for number, token in enumerate(special, len(numbers))
        ],
        "pre_tokenizer": spelling,
        "decoder": spelling,
        "model": {"type": "BPE", "vocab": numbers, "merges": merges},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder / "tokenizer.json"


def random_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(WORDS, size=shape)
