"""JAX on a mesh: each device runs the whole model on its own heads, inner widths and experts.

Every array of the weights and of the cache has a first axis with one entry for each device. Under `shard_map`
a device drops that axis, and is left with a smaller model of the usual form.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..._api.layers import Linear
from ..._spec import Array
from ..caches import CacheFormat
from ..config import Config
from ..layers import Attention, Cache, Layer, Mlp, Weights
from ..products import joined, rows_of
from .base import map_tensors
from .xla import Pass, XlaRunner

T = TypeVar("T")
Block = TypeVar("Block", Attention, Mlp)


class _Shard(NamedTuple):
    share: Array  # of the sum: where a block has fewer shards than there are devices, several hold each
    first_expert: Array

    def add_up(self, stream: Array, partial: Array) -> Array:
        axis = jax.sharding.get_abstract_mesh().axis_names
        total = jax.lax.psum(partial.astype(np.float32) * self.share, axis)
        return (stream.astype(np.float32) + total).astype(stream.dtype)


class ShardedRunner(XlaRunner):
    def __init__(self, config: Config, cache_format: CacheFormat, mesh: Any) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
        if len(mesh.axis_names) != 1:
            raise ValueError(f"mesh must have one axis, got {mesh.axis_names}")
        super().__init__(config, cache_format)
        self._mesh = mesh
        self._placement = NamedSharding(mesh, PartitionSpec())
        self._by_device = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))

    def adopt(self, part: T) -> T:
        copies: list[Any] = [part] * self._mesh.size
        if isinstance(part, Layer):
            attention = self._divided(part.attention, partial(_some_heads, self.config))
            mlp = self._divided(part.mlp, _some_experts if part.mlp.router else _some_of_the_width)
            copies = list(map(Layer, attention, mlp))
        adopted: T = jax.block_until_ready(jax.tree.map(lambda *arrays: self._spread(arrays), *copies))
        return adopted

    def _divided(self, block: Block, cut: Callable[[Block, int, int], Block]) -> list[Block]:
        """Give each device its shard, of as many as the block's sizes and its scales' blocks allow."""
        devices = self._mesh.size
        for count in range(devices, 1, -1):
            if devices % count == 0:
                with suppress(ValueError):
                    shards = [cut(block, index, count) for index in range(count)]
                    return [
                        _marked(shards[device % count], device % count, count / devices)
                        for device in range(devices)
                    ]
        return [block] * devices

    def _spread(self, arrays: Sequence[Array]) -> Array:
        def of_device(index: Any) -> Array:
            return arrays[index[0].start or 0][None]

        return jax.make_array_from_callback((len(arrays), *arrays[0].shape), self._by_device, of_device)

    def _on_devices(self, function: Pass) -> Pass:
        return _on_each_device(self._mesh, function)

    def keep(self, weights: Weights) -> None:
        super().keep(weights)
        self._empty_cache = jax.jit(
            partial(_empty_cache, self._mesh, self.cache_format), static_argnums=(1, 2)
        )

    def empty_cache(self, rows: int, capacity: int) -> Cache:
        return self._empty_cache(self.weights, rows, capacity)  # type: ignore[no-any-return]


def _on_each_device(mesh: Mesh, function: Pass) -> Pass:
    """Each device has its own weights and cache. The other arguments and the result are the same on all."""

    def on_one(weights: Weights, cache: Cache, arguments: Any) -> tuple[Any, Cache]:
        weights, cache = jax.tree.map(lambda array: array[0], (weights, cache))
        result, cache = function(weights, cache, *arguments)
        return result, jax.tree.map(lambda array: array[None], cache)

    own, shared = PartitionSpec(*mesh.axis_names), PartitionSpec()
    on_all = jax.shard_map(
        on_one, mesh=mesh, in_specs=(own, own, shared), out_specs=(shared, own), check_vma=False
    )
    return lambda weights, cache, *arguments: on_all(weights, cache, arguments)


def _empty_cache(mesh: Mesh, cache_format: CacheFormat, weights: Weights, rows: int, capacity: int) -> Cache:
    def on_one(own: Weights, _: None) -> tuple[None, Cache]:
        return None, [cache_format.empty(layer.attention, rows, capacity, jnp) for layer in own.layers]

    return _on_each_device(mesh, on_one)(weights, None)[1]


def _marked(shard: Block, index: int, share: float) -> Block:
    experts = shard.down.weight.shape[0] if isinstance(shard, Mlp) and shard.router else 0
    return shard._replace(shard=_Shard(np.array(share, np.float32), np.array(index * experts, np.int32)))


def _some_heads(config: Config, block: Attention, index: int, count: int) -> Attention:
    """With more shards than KV heads, several shards have each."""
    heads, width = _part(config.heads, index, count), config.head_width
    kv_shards = min(count, config.kv_heads)
    if count % kv_shards:
        raise ValueError("a shard would have the queries of some of a KV head and some of the next")
    kv_heads = _part(config.kv_heads, index * kv_shards // count, kv_shards)
    q_k_v = (0, heads), (config.heads, kv_heads), (config.heads + config.kv_heads, kv_heads)
    parts = [
        rows_of(block.qkv, (first + own.start) * width, (first + own.stop) * width) for first, own in q_k_v
    ]
    return block._replace(
        qkv=joined(parts),
        out=_some_columns(block.out, index, count),
        sinks=None if block.sinks is None else block.sinks[heads],
    )


def _some_of_the_width(block: Mlp, index: int, count: int) -> Mlp:
    inner = block.down.weight.shape[1]
    own = _part(inner, index, count)
    gate_and_up = [rows_of(block.gate_up, first + own.start, first + own.stop) for first in (0, inner)]
    return block._replace(gate_up=joined(gate_and_up), down=_some_columns(block.down, index, count))


def _some_experts(block: Mlp, index: int, count: int) -> Mlp:
    own = _part(block.down.weight.shape[0], index, count)
    take = itemgetter(own)
    return block._replace(gate_up=map_tensors(take, block.gate_up), down=map_tensors(take, block.down))


def _some_columns(layer: Linear, index: int, count: int) -> Linear:
    """The shards' results are added, so only the first has the bias."""
    bias = layer.bias if layer.bias is None or index == 0 else jnp.zeros_like(layer.bias)
    weight: Any = layer.weight
    return Linear(weight[:, _part(weight.shape[1], index, count)], bias)


def _part(length: int, index: int, count: int) -> slice:
    if length % count:
        raise ValueError(f"{count} shards do not divide {length}")
    return slice(index * length // count, (index + 1) * length // count)
