"""examples/llama.py, against the same model in float64, and on a real one."""

import json
import re
import shlex
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cuquant
from examples import llama

from ..support.checks import normal
from ..support.targets import need_model

WIDTH, HEADS, HEAD, WORDS = 128, 4, 32, 50
CONFIG = {"model_type": "qwen3", "hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": 2}
CONFIG |= {"num_hidden_layers": 2, "vocab_size": WORDS, "rope_theta": 100.0}
LINEAR = {"self_attn.q": (128, 128), "self_attn.k": (64, 128), "self_attn.v": (64, 128)}
LINEAR |= {"self_attn.o": (128, 128), "mlp.gate": (256, 128), "mlp.up": (256, 128), "mlp.down": (128, 256)}
TEXT = np.random.default_rng(0).integers(WORDS, size=24).tolist()


@pytest.fixture
def folder(tmp_path):
    """With Qwen2's biases and Qwen3's norms."""
    shapes = {"model.embed_tokens.weight": (WORDS, WIDTH), "model.norm.weight": WIDTH}
    for layer in "model.layers.0", "model.layers.1":
        shapes |= {f"{layer}.{name}_proj.weight": shape for name, shape in LINEAR.items()}
        shapes |= {f"{layer}.self_attn.{p}_proj.bias": LINEAR[f"self_attn.{p}"][0] for p in "qkv"}
        shapes |= {f"{layer}.self_attn.{p}_norm.weight": HEAD for p in "qk"}
        shapes |= {f"{layer}.{name}_layernorm.weight": WIDTH for name in ("input", "post_attention")}
    tensors = {
        name: normal(shape, np.float32, i) / 10 + ("norm" in name)
        for i, (name, shape) in enumerate(shapes.items())
    }
    (tmp_path / "plain").mkdir()
    cuquant.save(tmp_path / "plain/model.safetensors", tensors)
    (tmp_path / "plain/config.json").write_text(json.dumps(CONFIG | {"dtype": "float32"}))
    return tmp_path / "plain"


def exact_logits(folder, tokens):
    w = {
        k: np.float64(cuquant.dequantize(v) if isinstance(v, cuquant.Quantized) else v)
        for k, v in cuquant.load_model(folder).items()
    }
    turns = np.exp(1j * np.arange(len(tokens))[:, None, None] * 100.0 ** -(np.arange(0, HEAD, 2) / HEAD))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

    def heads(x, name):
        x = linear(x, name).reshape(len(x), -1, HEAD)
        if not name.endswith("v"):
            x = norm(x, f"{name}_norm")
            x = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * turns
        return x.repeat(HEADS // x.shape[1], 1)

    x = w["model.embed_tokens.weight"][tokens]
    for layer in "model.layers.0", "model.layers.1":
        q, k, v = (heads(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{p}") for p in "qkv")
        shares = np.tril(np.exp(np.einsum("thd,shd->hts", q, k.conj()).real / HEAD**0.5))
        mixed = np.einsum("hts,shd->thd", shares / shares.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(len(x), -1), f"{layer}.self_attn.o")
        gate, up = (
            linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.{p}") for p in ("gate", "up")
        )
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down")
    return norm(x, "model.norm") @ w["model.embed_tokens.weight"].T


@pytest.mark.parametrize(
    ("scheme", "cache_scheme", "error"),
    [
        (None, None, 2e-3),
        (None, "int8_row", 0.02),
        ("int8_row", None, 0.05),
        ("nvfp4", None, 0.02),
        ("uint4", None, 0.02),
    ],
)
def test_a_prompt_and_then_single_tokens_give_the_exact_logits(folder, scheme, cache_scheme, error):
    if scheme:
        cuquant.convert(folder, folder := folder.with_name("small"), scheme)
    model = cuquant.load_model(folder, jnp)
    config, weights = llama.config_of(model.config), llama.weights_of(model)
    texts, forward = np.array([TEXT, TEXT[::-1]]), jax.jit(llama.forward, static_argnums=0)
    cache, results = llama.empty_cache(config, weights, 2, 64, cache_scheme), []
    for start, stop in pairwise([0, 21, 22, 23, 24]):
        x, cache = forward(config, weights, texts[:, start:stop], cache, start)
        results.append(llama.logits_of(weights, x))
    got, want = np.concatenate(results, axis=1), np.stack([exact_logits(folder, text) for text in texts])
    assert (np.linalg.norm(got - want, axis=-1) < error * np.linalg.norm(want, axis=-1)).all()


def test_perplexity_counts_each_windows_own_tokens(folder):
    model, losses = cuquant.load_model(folder, jnp), []
    for window in TEXT[:16], TEXT[16:]:
        logits = exact_logits(folder, window)[:-1]
        losses += list(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), window[1:]])
    got = llama.perplexity(llama.config_of(model.config), llama.weights_of(model), TEXT, window=16)
    assert got == pytest.approx(np.exp(np.mean(losses)), 1e-3)


def test_float16_is_as_good(folder):
    model = cuquant.load_model(folder, jnp)
    config, weights = llama.config_of(model.config), llama.weights_of(model)
    halves = jax.tree.map(lambda x: x.astype(np.float16), weights)
    assert llama.perplexity(config, halves, TEXT) == pytest.approx(
        llama.perplexity(config, weights, TEXT), 0.01
    )


def test_a_head_is_quantized_apart_from_the_embedding_that_it_shares(folder):
    model = cuquant.load_model(folder, jnp)
    plain, weights = llama.weights_of(model), llama.weights_of(model, head_scheme="int8_row")
    assert (weights.head.scheme, weights.embedding.dtype) == (cuquant.SCHEMES["int8_row"], np.float32)
    x = jnp.array(normal((2, WIDTH), np.float32))
    np.testing.assert_allclose(llama.logits_of(weights, x), llama.logits_of(plain, x), atol=0.03)


def test_llama_3_stretches_only_the_long_waves():
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaled = CONFIG | {"rope_scaling": rope | {"original_max_position_embeddings": 64}}
    ratios = np.divide(llama.config_of(CONFIG).frequencies, llama.config_of(scaled).frequencies)
    assert ratios.round(2).tolist() == [1] * 4 + [1.29, 1.86, 2.77, 4.36, 7.67] + [8] * 7


def test_another_family_gets_one_line(folder, capsys):
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(SystemExit, match="1"):
        llama.main([str(folder)])
    (line,) = capsys.readouterr().err.splitlines()
    assert "no code for model_type 'gpt2'" in line


@pytest.mark.optimized
def test_the_readmes_command(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    arguments = shlex.split(re.search(r"examples/llama\.py (Hugging.*)", readme)[1])
    need_model(arguments[0])
    llama.main([*arguments, "--prompt", "One, two, three, four,", "--tokens", "3"])
    assert capsys.readouterr().out == "One, two, three, four, five, six\n"
