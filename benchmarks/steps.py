"""The parts of a model's step, each in the chain of launches that `cuquant.Model` makes of it."""

from functools import partial
from itertools import cycle, islice
from math import prod
from typing import NamedTuple

import cupy
import numpy as np

import cuquant
from cuquant._api.experts import expert_layer, route
from cuquant._api.layers import Linear, RmsNorm, feed_forward, linear
from cuquant._api.rotary import Rotary, rotate_and_cache
from cuquant._api.tokens import Sampling, sample

from . import timing
from .cases import BF16
from .mixtures import MODELS, normal


class Sizes(NamedTuple):
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    width: int


DENSE = {"Llama-3-8B": Sizes(4096, 14336, 32, 8, 128), "SmolLM2-135M": Sizes(576, 1536, 9, 3, 64)}
EXPERT_SCHEMES = {"gpt-oss-20b": "mxfp4", "Qwen3-30B-A3B": "int4"}
# Temperature, top-k and top-p.
SETTINGS = [(0, None, None), (0.7, None, None), (0.7, 50, None), (0.7, None, 0.9), (0.7, 50, 0.9)]
KEYS = 256
_LAYERS = 24  # in a graph
_FRESH_VALUES = 2**29  # layers have weights of their own until they have so many, which no L2 cache holds
_SILU = cuquant.Gate()


def weights(shape, scheme, number):
    """Small enough that the stream stays finite through all the layers."""
    plain = (normal(shape, start=2**20 * number).astype(np.float32) * (shape[-1] ** -0.5 / 4)).astype(BF16)
    return Linear(cuquant.quantize(plain, scheme).freeze() if scheme else plain)


def dense_layers(sizes, scheme):
    hidden, inner, heads, kv_heads, width = sizes
    shapes = (
        ((heads + 2 * kv_heads) * width, hidden),
        (hidden, heads * width),
        (2 * inner, hidden),
        (hidden, inner),
    )
    distinct = min(cuquant.ceil_div(_FRESH_VALUES, sum(map(prod, shapes))), _LAYERS)
    return [[weights(shape, scheme, number) for shape in shapes] for number in range(distinct)]


def _norm(hidden):
    return RmsNorm(cupy.ones(hidden, np.float32).astype(BF16), 1e-5)


def _seconds(layer, x, arguments):
    """Of one layer, where each takes the result of the one before."""
    cupy.cuda.Device().synchronize()

    def chain(x):
        for each in islice(cycle(arguments), _LAYERS):
            x = layer(x, *each)
        return x

    return timing.seconds(chain, [x]) / _LAYERS


def layer_seconds(sizes, layers, batch, attend=cuquant.attention):
    caches = [cupy.zeros((batch, KEYS, sizes.kv_heads, sizes.width), BF16) for _ in "kv"]
    lengths, norm = cupy.full(batch, KEYS, np.int32), _norm(sizes.hidden)
    rotary = Rotary(cupy.linspace(1, 0, sizes.width // 2, dtype=np.float32))

    def layer(x, qkv, out, gate_up, down):
        q, k, v = rotate_and_cache(linear(x, qkv, norm=norm), *caches, lengths, rotary)
        x = linear(attend(q, k, v, lengths=lengths).reshape(batch, 1, -1), out, residual=x)
        return feed_forward(x, gate_up, down, _SILU, norm=norm, residual=x)

    return _seconds(layer, normal((batch, 1, sizes.hidden)), layers)


def layers(copy):
    for name, sizes in DENSE.items():
        for scheme in None, "fp8_block", "int4":
            timing.release()
            stack = dense_layers(sizes, scheme)
            limit = sum(part.weight.nbytes for part in stack[0]) / copy
            row = {
                "case": f"{name}, {scheme or 'bfloat16'}",
                "at the speed of copy, us": f"{limit * 1e6:.1f}",
            }
            yield row | {f"batch {n}, us": f"{layer_seconds(sizes, stack, n) * 1e6:.1f}" for n in (1, 4, 16)}


def expert_layers(name):
    """They share their experts, but each has its own router."""
    count, _, hidden, inner = MODELS[name]
    stacks = [
        weights(shape, EXPERT_SCHEMES[name], 0)
        for shape in ((count, 2 * inner, hidden), (count, hidden, inner))
    ]
    return [(weights((count, hidden), None, number), *stacks) for number in range(_LAYERS)]


def expert_seconds(name, layers, tokens):
    _, top_k, hidden, _ = MODELS[name]
    norm = _norm(hidden)

    def layer(x, router, gate_up, down):
        routing = route(linear(x, router, norm=norm, dtype=np.float32), top_k)
        return expert_layer(x, routing, gate_up, down, _SILU, norm=norm, residual=x)

    return _seconds(layer, normal((tokens, hidden), start=12345), layers)


def experts(copy):
    """From the router to the residual. The share of copy counts the experts that a random router uses."""
    for name, (count, top_k, *_) in MODELS.items():
        timing.release()
        stack, row = expert_layers(name), {"case": f"{name}, {EXPERT_SCHEMES[name]}"}
        for tokens in 1, 4, 16, 4096:
            seconds = expert_seconds(name, stack, tokens)
            used = (1 - (1 - top_k / count) ** tokens) * sum(part.weight.nbytes for part in stack[0][1:])
            row |= {
                f"{tokens}, us": f"{seconds * 1e6:.1f}",
                f"{tokens}, of copy": f"{used / seconds / copy:.0%}",
            }
        yield row


def sampling():
    """One row. Filters are slowest on flat logits, as random weights give them."""
    for vocabulary, spread in (128_256, 4), (128_256, 0.5), (262_144, 4):
        logits = spread * timing.inputs(1, vocabulary, "float32")[0]
        row = {"case": f"{vocabulary} logits of deviation {spread}"}
        for temperature, top_k, top_p in SETTINGS:
            settings = Sampling(*map(cupy.asarray, Sampling.on_host(1, temperature, top_k, top_p, seed=0)))
            state = cupy.zeros((1, 1), np.int32), cupy.zeros(1, np.int32)
            seconds = timing.seconds(partial(_sample, settings, state), [logits] * _LAYERS)
            row[f"{temperature}, {top_k}, {top_p}, us"] = f"{seconds * 1e6:.1f}"
        yield row


def _sample(settings, state, logits):
    return sample(logits, settings, *state)
