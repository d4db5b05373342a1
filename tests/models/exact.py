"""The models of makers.py in float64, one sequence at a time. It shares no code with the library."""

import numpy as np

import cuquant


def exact_logits(tensors, tokens):
    config = tensors.config
    w = {
        name: (cuquant.dequantize(x, np.float32) if isinstance(x, cuquant.Quantized) else x).astype(
            np.float64
        )
        for name, x in tensors.items()
    }
    h = w["model.embed_tokens.weight"][tokens]
    for layer in range(config["num_hidden_layers"]):
        own = {name.removeprefix(f"model.layers.{layer}."): x for name, x in w.items()}
        h = h + _attention(
            config, own, _norm(config, h, own["input_layernorm.weight"]), _window(config, layer)
        )
        h = h + _mlp(config, own, _norm(config, h, own["post_attention_layernorm.weight"]))
    return (
        _norm(config, h, w["model.norm.weight"]) @ w.get("lm_head.weight", w["model.embed_tokens.weight"]).T
    )


def row_errors(got, want):
    return np.linalg.norm(cuquant.to_numpy(got) - want, axis=-1) / np.linalg.norm(want, axis=-1)


def _norm(config, x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weight


def _linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def _window(config, layer):
    slides = {"mistral": True, "qwen2": layer == 1, "gpt_oss": layer == 0}.get(config["model_type"])
    return config["sliding_window"] if slides else np.inf


def _attention(config, w, x, window):
    width, count, positions = config["head_dim"], config["num_attention_heads"], np.arange(len(x))
    slowing = config["rope_scaling"]["factor"] if config["rope_scaling"] else 1
    frequencies = config["rope_theta"] ** -(np.arange(0, width, 2) / width) / slowing

    def heads(part):
        y = _linear(w, f"self_attn.{part}_proj", x).reshape(len(x), -1, width)
        if f"self_attn.{part}_norm.weight" in w:
            y = _norm(config, y, w[f"self_attn.{part}_norm.weight"])
        if part != "v":
            y = (y[..., : width // 2] + 1j * y[..., width // 2 :]) * np.exp(
                1j * positions[:, None, None] * frequencies
            )
        return y.repeat(count // y.shape[1], axis=1)

    ago = positions[:, None] - positions
    shares = np.exp(np.einsum("thd,shd->hts", heads("q"), heads("k").conj()).real / width**0.5)
    shares *= (ago >= 0) & (ago < window)
    sinks = np.exp(w.get("self_attn.sinks", np.full(count, -np.inf)))[:, None, None]
    mixed = np.einsum("hts,shd->thd", shares / (shares.sum(-1, keepdims=True) + sinks), heads("v"))
    return _linear(w, "self_attn.o_proj", mixed.reshape(len(x), -1))


def _mlp(config, w, x):
    if "mlp.down_proj.weight" in w:
        return _feed_forward(config, w, "mlp", x)
    is_gpt_oss = config["model_type"] == "gpt_oss"
    scores = np.exp(_linear(w, "mlp.router" if is_gpt_oss else "mlp.gate", x))
    chosen = scores * (scores >= np.sort(scores)[:, -config["num_experts_per_tok"], None])
    shares = chosen / (chosen if is_gpt_oss or config.get("norm_topk_prob") else scores).sum(
        -1, keepdims=True
    )
    results = [
        _clamped_expert(config, w, e, x) if is_gpt_oss else _feed_forward(config, w, f"mlp.experts.{e}", x)
        for e in range(scores.shape[1])
    ]
    return np.einsum("te,eth->th", shares, results)


def _feed_forward(config, w, name, x):
    g, up = _linear(w, f"{name}.gate_proj", x), _linear(w, f"{name}.up_proj", x)
    if config.get("hidden_act") == "gelu_pytorch_tanh":
        activated = g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3)))
    else:
        activated = g / (1 + np.exp(-g))
    return _linear(w, f"{name}.down_proj", activated * up)


def _clamped_expert(config, w, e, x):
    both, limit = (
        x @ w["mlp.experts.gate_up_proj"][e] + w["mlp.experts.gate_up_proj_bias"][e],
        config["swiglu_limit"],
    )
    g, up = np.minimum(both[:, ::2], limit), np.clip(both[:, 1::2], -limit, limit)
    inner = g / (1 + np.exp(-1.702 * g)) * (up + 1)
    return inner @ w["mlp.experts.down_proj"][e] + w["mlp.experts.down_proj_bias"][e]
