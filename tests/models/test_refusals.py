"""What a model cannot compute, or cannot hold, gets a message that names the cause."""

import re
from unittest import mock

import numpy as np
import pytest

from cuquant import Model
from cuquant._models.runners.host import HostRunner

from .makers import CONTEXT, WORDS, Tensors, tensors_of


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "model_type must be one of llama.*'gemma'"),
        ({"hidden_act": "relu"}, "hidden_act.*'relu'"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping is not implemented"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.rope_type.*'dynamic'"),
        ({"rope_parameters": {"mrope_section": [4, 6, 6]}}, "rope_parameters.mrope_section"),
        ({"rope_parameters": {"rope_type": "linear"}}, "rope_parameters.factor.*missing"),
        ({"rope_parameters": {"rope_theta": 1e4}, "rope_scaling": {"type": "yarn"}}, "must not contradict"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types.*linear_attention"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types.*sliding window"),
        ({"head_dim": 40}, "head_dim must be a multiple of 16"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ({"hidden_size": "64"}, "hidden_size must be an integer"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_hidden_layers": 1}, "has model.layers.1"),
        ({"attention_bias": True}, "lacks .*q_proj.bias"),
        ({"intermediate_size": 64}, r"gate_proj.weight must have shape \(64, 64\)"),
    ],
)
def test_settings(settings, message):
    tensors = tensors_of("qwen3")
    with pytest.raises(ValueError, match=message):
        Model(Tensors(tensors, tensors.config | settings), np)


def test_tensors():
    tensors, bias = tensors_of("qwen3"), "model.layers.0.mlp.up_proj.bias"
    expected = Model(tensors, np).generate([1], 4)
    harmless = {bias: np.zeros(128), "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16)}
    harmless["model.layers.0.self_attn.k_scale"] = np.ones(())
    assert Model(Tensors(tensors | harmless, tensors.config), np).generate([1], 4) == expected
    for name, tensor in (bias, np.ones(128)), ("model.norm.weight", np.ones(64, np.int8)):
        with pytest.raises(ValueError, match=name):
            Model(Tensors(tensors | {name: tensor}, tensors.config), np)
    del tensors["lm_head.weight"]
    with pytest.raises(ValueError, match="lacks lm_head"):
        Model(tensors, np)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"source": {}}, TypeError, "source must be"),
        ({"namespace": "numpy"}, TypeError, "namespace must be"),
        ({"scheme": "int3"}, ValueError, "scheme.*int3"),
        ({"head": 4}, TypeError, "head.*4"),
        ({"cache": "fp8_block"}, ValueError, "cache must be a scheme whose blocks are one row high"),
        ({"dtype": np.int8}, TypeError, "dtype"),
        ({"revision": "main"}, ValueError, "revision needs a name"),
    ],
)
def test_options(options, error, message):
    with pytest.raises(error, match=message):
        Model(**{"source": tensors_of("qwen3"), "namespace": np} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.generate([WORDS], 1), ValueError, f"from 0 to {WORDS - 1}, got {WORDS}"),
        (lambda m: m.generate([[1], [-1]], 1), ValueError, "got -1"),
        (lambda m: m.generate([2**70], 1), ValueError, f"got {2**70}"),
        (lambda m: m.generate([1, 2.0], 1), TypeError, "integers, got float"),
        (lambda m: m.generate([[]], 1), ValueError, "at least one token"),
        (lambda m: m.generate(7, 1), TypeError, "a prompt must be"),
        (lambda m: m.generate([1] * 10, CONTEXT - 9), ValueError, f"context of {CONTEXT}.*max_tokens"),
        (lambda m: m.generate([1], -1), ValueError, "max_tokens"),
        (lambda m: m.generate([1], 1, temperature=-1), ValueError, "temperature"),
        (lambda m: m.generate([1], 1, stop="\n"), TypeError, "stop must be a list of token ids"),
        (lambda m: m.generate("text", 1), ValueError, "has no tokenizer.json"),
        (lambda m: m.stream([WORDS], 1), ValueError, "token ids"),  # before the first piece is asked for
        (lambda m: m.chat("Hello"), ValueError, "has no chat template"),
        (lambda m: m.chat([{"role": "user"}]), TypeError, "messages must be"),
        (lambda m: m.logits([1, 2]), ValueError, "tokens must be a matrix"),
        (lambda m: m.logits([[1] * (CONTEXT + 1)]), ValueError, "context"),
        (lambda m: m.evaluate([1]), ValueError, "at least two tokens"),
        (lambda m: m.evaluate([1] * 200), ValueError, "context.*window is 512"),
        (lambda m: m.evaluate([1, 2], window=1), ValueError, "window must be at least 2"),
        (lambda m: m.evaluate([1, 2], "plain"), TypeError, "baseline must be a Model"),
        (
            lambda m: m.evaluate([1, 2], Model(tensors_of("llama", vocab_size=9), np)),
            ValueError,
            "vocabulary",
        ),
    ],
)
def test_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(Model(tensors_of("qwen3"), np))


def test_a_model_that_does_not_fit_is_told_of_a_scheme_that_would(xp, folder):
    runner = type(Model(folder, xp)._runner)
    with mock.patch.object(runner, "free_bytes", return_value=300_000):
        with pytest.raises(MemoryError, match=r"need 532\.5 kB.*300\.0 kB free") as caught:
            Model(folder, xp)
        if xp is np:
            assert "needs a GPU" in str(caught.value)
        else:
            scheme, size = re.search(r"scheme='(\w+)' would fit, in ([\d.]+) kB", str(caught.value)).groups()
            total = re.search(r"total +([\d.]+) kB", repr(Model(folder, xp, scheme=scheme)))[1]
            assert float(total) == pytest.approx(float(size), 0.01)


def test_running_out_later_is_explained_too(folder):
    with (
        mock.patch.object(HostRunner, "adopt", side_effect=MemoryError),
        pytest.raises(MemoryError, match=r"532\.5 kB"),
    ):
        Model(folder, np)
    model = Model(folder, np)
    with (
        mock.patch.object(HostRunner, "empty_cache", side_effect=MemoryError),
        pytest.raises(MemoryError, match=r"2 x 11 tokens.*262\.1 kB.*cache='fp8_row'"),
    ):
        model.generate([[1], [2]], 10)
