"""Each family computes what its formulas say, from every form of checkpoint."""

import numpy as np
import pytest

import cuquant
from cuquant import Model, Quantized, quantize, to_numpy
from cuquant._models.config import parse_config

from .exact import exact_logits, row_errors
from .makers import FAMILIES, WORDS, Tensors, config_of, random_ids, tensors_of, write_model

TOKENS = random_ids(2, 21)


def errors(model, tensors):
    return row_errors(model.logits(TOKENS), np.stack([exact_logits(tensors, row) for row in TOKENS]))


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_gives_the_exact_logits(family):
    tensors = tensors_of(family)
    assert errors(Model(tensors, np), tensors).max() < 1e-5


@pytest.mark.sampled("jax")
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_close_on_every_back_end(xp, family):
    """A near tie between experts may spoil a few tokens."""
    tensors = tensors_of(family, dtype="bfloat16")
    model = Model(tensors, xp)
    logits = model.logits(xp.asarray(TOKENS))
    assert (isinstance(logits, xp.ndarray), logits.shape, logits.dtype) == (True, (2, 21, WORDS), np.float32)
    assert np.quantile(errors(model, tensors), 0.8) < 0.04


def test_dtype_overrides_the_models():
    tensors = tensors_of("llama", dtype="bfloat16")
    worst = [
        errors(Model(tensors, np, dtype=dtype), tensors).max() for dtype in (np.float32, np.float16, None)
    ]
    assert worst[0] < 1e-5 < worst[1] < 6e-3 < worst[2]


def test_renormalized_experts_may_be_stacked():
    tensors = tensors_of("qwen3_moe", norm_topk_prob=True)
    stacked = Tensors({name: x for name, x in tensors.items() if ".experts." not in name}, tensors.config)
    prefix = "model.layers.1.mlp.experts"
    gate, up, down = (
        np.stack([tensors[f"{prefix}.{e}.{part}_proj.weight"] for e in range(8)])
        for part in ("gate", "up", "down")
    )
    stacked |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{prefix}.down_proj": down}
    assert errors(Model(stacked, np), tensors).max() < 1e-5


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("llama", scheme) for scheme in ("fp8_row", "int8_row", "int4", "uint4", "nvfp4", "mxfp4")),
        ("qwen3_moe", "int4"),
        ("qwen3_moe", "fp8_row"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_a_scheme_gives_the_model_that_convert_writes(tmp_path, family, scheme):
    plain = write_model(tmp_path / "plain", tensors_of(family))
    cuquant.convert(plain, tmp_path / "small", scheme, loader="cuquant")
    converted = cuquant.load_model(tmp_path / "small")
    for model in Model(tmp_path / "small", np), Model(plain, np, scheme=scheme):
        assert errors(model, converted).max() < 1e-5
    with pytest.raises(ValueError, match="already quantized"):
        Model(tmp_path / "small", np, scheme="int4")


def test_layers_that_the_blocks_do_not_divide_stay_plain_unless_all_would():
    partly = repr(Model(tensors_of("llama", intermediate_size=80), np, scheme="mxfp4"))
    assert [line.split()[1] for line in partly.splitlines() if "feed-forward" in line] == ["mxfp4", "float32"]
    wholly = repr(Model(tensors_of("llama"), np, scheme="fp8_block"))
    assert [line.split()[1] for line in wholly.splitlines() if "feed-forward" in line] == ["fp8_block"]


@pytest.mark.sampled("jax")
@pytest.mark.parametrize("schemes", [["fp8_tensor"], ["nvfp4"], ["int8_row", None, "mxfp4"]], ids=str)
def test_each_weight_may_have_its_own_scales_and_scheme(xp, schemes):
    tensors = tensors_of("qwen3_moe", dtype="bfloat16", num_experts_per_tok=8)
    for number, name in enumerate(
        name for name in tensors if name.endswith(("proj.weight", "tokens.weight"))
    ):
        if scheme := schemes[number % len(schemes)]:
            tensors[name] = quantize(tensors[name], scheme)
    assert np.median(errors(Model(tensors, xp), tensors)) < (0.03 if xp is np else 0.15)  # FP8 activations


def test_a_head_is_quantized_apart_from_the_embedding_that_it_is_tied_to():
    tensors = tensors_of("qwen2")
    head = {"lm_head.weight": quantize(tensors["model.embed_tokens.weight"], "nvfp4")}
    untied = Tensors(tensors | head, tensors.config)
    assert errors(Model(tensors, np, head="nvfp4"), untied).max() < 1e-5
    with pytest.raises(ValueError, match=r"already quantized.*lm_head"):
        Model(untied, np, head="int4")


@pytest.mark.sampled("jax")
@pytest.mark.parametrize(
    ("cache", "most"), [("int8_row", 0.04), ("fp8_row", 0.12), ("uint4", 0.35), ("nvfp4", 0.35)]
)
def test_a_quantized_cache_costs_a_little(xp, cache, most):
    tensors = tensors_of("qwen3", dtype="bfloat16")
    model = Model(tensors, xp, cache=cache)
    assert most / 5 < np.median(errors(model, tensors)) < most
    assert ("rotated" in repr(model)) == cache.endswith("4")


def test_weights_are_frozen_on_the_gpu(cupy):
    layer = Model(tensors_of("llama"), cupy, scheme="fp8_row")._runner.weights.layers[0]
    weight = layer.mlp.down.weight
    assert isinstance(weight, Quantized)
    with pytest.raises(ValueError, match="frozen"):
        quantize(cupy.zeros(weight.shape, np.float32), "fp8_row", out=weight)


def test_logits_of_nothing(xp):
    assert to_numpy(Model(tensors_of("qwen3"), xp).logits(np.zeros((0, 3), int))).shape == (0, 3, WORDS)


def slowing(**settings):
    """How many times slower than by default each pair of a head turns, and the amplitude."""
    plain, rope = (parse_config(config_of("qwen3", **each)).rope for each in ({}, settings))
    return np.divide(plain.frequencies, rope.frequencies).round(2).tolist(), rope.amplitude


def test_llama3_stretches_only_the_long_waves():
    rope = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
    old = slowing(rope_scaling=rope | {"rope_type": "llama3"})
    new = slowing(rope_theta=None, rope_parameters=rope | {"rope_type": "llama3", "rope_theta": 100})
    assert old == new == ([1] * 4 + [1.29, 1.86, 2.77, 4.36, 7.67] + [8] * 7, 1)


def test_yarn_ramps_between_two_pairs_and_sharpens():
    """Pair 3.24 turns four times in the original context, and pair 8.06 turns once."""
    rope = {"type": "yarn", "factor": 4, "beta_fast": 4, "original_max_position_embeddings": 64}
    ramp = [round(1 / (1 - 0.75 * step / 6), 2) for step in range(6)]
    assert slowing(rope_scaling=rope) == ([1] * 3 + ramp + [4] * 7, pytest.approx(1 + 0.1 * np.log(4)))
    assert slowing(rope_scaling=rope | {"truncate": False})[0][4] == round(1 / (1 - 0.75 * 0.752 / 4.816), 2)
    assert slowing(rope_scaling=rope | {"attention_factor": 1.5})[1] == 1.5
    assert slowing(rope_scaling=rope | {"mscale": 2, "mscale_all_dim": 2})[1] == 1
    assert parse_config(config_of("qwen3", rope_scaling=rope)).rope.context == 256


@pytest.mark.parametrize(
    ("family", "settings", "windows"),
    [
        ("llama", {"sliding_window": 4}, (None, None)),
        ("mistral", {"sliding_window": None}, (None, None)),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, (None, 5)),
        ("qwen2", {"use_sliding_window": False}, (None, None)),
        ("qwen3_moe", {"use_sliding_window": True}, (4096, 4096)),
    ],
)
def test_windows(family, settings, windows):
    assert parse_config(config_of(family, **settings)).windows == windows


@pytest.mark.parametrize(
    ("family", "switch", "windows"), [("qwen2", None, (None, None)), ("mistral", False, (5, 5))]
)
def test_only_qwen_has_a_switch_for_its_windows(family, switch, windows):
    assert parse_config(config_of(family, use_sliding_window=switch)).windows == windows
