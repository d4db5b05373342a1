"""A decoder's weights, and the pure functions that run it on any back end.

Token ``t`` of a batch's sequence ``b`` stands at position ``lengths[b] - T + t``, as in `attention`. So
prompts are padded on the left, and a token at a negative position leaves no trace in the cache.
"""

from typing import NamedTuple, Protocol, TypeAlias

from .._api.attention import attention
from .._api.experts import Routing, expert_layer, route
from .._api.layers import Linear, RmsNorm, feed_forward, linear
from .._api.quantized import Quantized
from .._api.rotary import Rotary, rotate_and_cache
from .._api.tokens import Sampling, embed, sample
from .._formats.dtypes import FLOAT32
from .._spec import Array
from .config import Config

Tensor: TypeAlias = Quantized | Array
Product: TypeAlias = Linear | list[Linear]  # a list has parts that could not be joined, side by side
LayerCache: TypeAlias = tuple[Tensor, Tensor]  # keys and values, as (batch, capacity, kv_heads, head_width)
Cache: TypeAlias = list[LayerCache]


class Shard(Protocol):
    """It marks a block of which each device has only some heads, some of the inner width or some experts."""

    @property
    def first_expert(self) -> Array: ...

    def add_up(self, stream: Array, partial: Array) -> Array:
        """Add the results of all the devices to the residual stream."""


class Attention(NamedTuple):
    norm: Array
    qkv: Product
    out: Linear
    q_norm: Array | None = None
    k_norm: Array | None = None
    sinks: Array | None = None
    shard: Shard | None = None


class Mlp(NamedTuple):
    """With a router, `gate_up` and `down` are stacks of experts."""

    norm: Array
    gate_up: Product
    down: Linear
    router: Linear | None = None
    shard: Shard | None = None


class Layer(NamedTuple):
    attention: Attention
    mlp: Mlp


class Weights(NamedTuple):
    embedding: Tensor
    frequencies: Array  # of the rotary embedding
    layers: list[Layer]
    norm: Array  # it has the dtype of the activations
    head: Linear


class Batch(NamedTuple):
    tokens: Array  # int32 (batch, T)
    lengths: Array  # int32 (batch,): of each sequence, with these tokens


def forward(
    config: Config, weights: Weights, cache: Cache, batch: Batch, *, last_only: bool = False
) -> tuple[Array, Cache]:
    """Give the float32 logits of what follows each token, or each sequence's last, and the new cache."""
    stream = embed(weights.embedding, batch.tokens, weights.norm.dtype)
    new_cache = []
    for layer, layer_cache, window in zip(weights.layers, cache, config.windows, strict=True):
        stream, layer_cache = attention_block(
            config, layer.attention, stream, layer_cache, batch.lengths, weights.frequencies, window
        )
        stream = mlp_block(config, layer.mlp, stream)
        new_cache.append(layer_cache)
    if last_only:
        stream = stream[:, -1]
    return linear(stream, weights.head, norm=RmsNorm(weights.norm, config.eps), dtype=FLOAT32), new_cache


def advance(
    config: Config, weights: Weights, cache: Cache, batch: Batch, sampling: Sampling, drawn: Array
) -> tuple[Batch, Cache]:
    """Draw each sequence's next token, and give the batch that holds it.

    Where arrays can be written, that batch is made of `drawn` and the old lengths.
    """
    logits, cache = forward(config, weights, cache, batch, last_only=True)
    return Batch(*sample(logits, sampling, drawn, batch.lengths)), cache


def attention_block(
    config: Config,
    block: Attention,
    stream: Array,
    cache: LayerCache,
    lengths: Array,
    frequencies: Array,
    window: int | None,
) -> tuple[Array, LayerCache]:
    """``stream + out(attend(qkv(norm(stream))))``"""
    qkv = linear(stream, block.qkv, norm=RmsNorm(block.norm, config.eps))
    attended, cache = attend(config, block, qkv, cache, lengths, frequencies, window)
    if block.shard:
        return block.shard.add_up(stream, linear(attended, block.out)), cache
    return linear(attended, block.out, residual=stream), cache


def attend(
    config: Config,
    block: Attention,
    qkv: Array,
    cache: LayerCache,
    lengths: Array,
    frequencies: Array,
    window: int | None,
) -> tuple[Array, LayerCache]:
    """Give what the heads find, side by side, and the cache with the new keys and values in it."""
    q_norm, k_norm = (None if w is None else RmsNorm(w, config.eps) for w in (block.q_norm, block.k_norm))
    rotary = Rotary(frequencies, config.rope.amplitude)
    q, keys, values = rotate_and_cache(qkv, *cache, lengths, rotary, q_norm=q_norm, k_norm=k_norm)
    heads = attention(q, keys, values, lengths=lengths, window=window, sinks=block.sinks)
    return heads.reshape(*qkv.shape[:2], -1), (keys, values)


def mlp_block(config: Config, block: Mlp, stream: Array) -> Array:
    """``stream + down(gate(gate_up(norm(stream))))``, or a weighted sum of that over experts."""
    norm, residual = RmsNorm(block.norm, config.eps), None if block.shard else stream
    if block.router is None:
        result = feed_forward(stream, block.gate_up, block.down, config.gate, norm=norm, residual=residual)
    else:
        routing = choose_experts(config, block, stream)
        result = expert_layer(
            stream, routing, block.gate_up, block.down, config.gate, norm=norm, residual=residual
        )
    return block.shard.add_up(stream, result) if block.shard else result


def choose_experts(config: Config, block: Mlp, stream: Array) -> Routing:
    assert config.mixture
    assert block.router
    scores = linear(stream, block.router, norm=RmsNorm(block.norm, config.eps), dtype=FLOAT32)
    routing = route(scores, config.mixture.chosen, renormalize=config.mixture.renormalizes)
    if block.shard:  # another device's experts fall outside this one's stacks, and add nothing
        return routing._replace(experts=routing.experts - block.shard.first_expert)
    return routing
