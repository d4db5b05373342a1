"""JAX: each shape of pass is one XLA program, which takes over the memory of the cache that it is given."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._api.tokens import Sampling
from ..._backends.moves import moved
from ..._spec import Array
from ..batches import Buckets
from ..caches import CacheFormat
from ..config import Config
from ..layers import Batch, Cache, Weights, advance, forward
from .base import Decoder, Runner

T = TypeVar("T")
Pass: TypeAlias = Callable[..., tuple[Any, Cache]]  # of the weights, the cache and more


class XlaRunner(Runner):
    xp = jnp
    buckets = Buckets(most_tokens=4096)
    steps_ahead = 3

    def __init__(self, config: Config, cache_format: CacheFormat) -> None:
        super().__init__(config, cache_format)
        self._placement: Any = jax.device_put(np.zeros(())).sharding

    def __str__(self) -> str:
        first, *others = self._placement.device_set
        kind = first.platform.upper()
        return f"JAX on {len(others) + 1} {kind} devices" if others else f"JAX on {kind} {first.id}"

    def free_bytes(self) -> int | None:
        known = [device.memory_stats() for device in self._placement.device_set]
        return sum(each["bytes_limit"] - each["bytes_in_use"] for each in known) if all(known) else None

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)

    def adopt(self, part: T) -> T:
        """Waiting keeps the plain weights of many layers from queueing up for their casts."""
        adopted: T = jax.block_until_ready(jax.device_put(part, self._placement))
        return adopted

    def put(self, array: Array) -> Array:
        return jax.device_put(array if isinstance(array, np.ndarray) else moved(array, jnp), self._placement)

    def keep(self, weights: Weights) -> None:
        super().keep(weights)
        # Taking hundreds of `Quantized` apart anew for each step would take longer than the step.
        self._leaves, structure = jax.tree.flatten(weights)

        def program(function: Pass) -> Any:
            def run(leaves: list[Array], *arguments: Any) -> tuple[Any, Cache]:
                return on_devices(jax.tree.unflatten(structure, leaves), *arguments)

            on_devices = self._on_devices(partial(function, self.config))
            return jax.jit(run, donate_argnums=1)

        self._forward, self._advance = program(forward), program(advance)

    def _on_devices(self, function: Pass) -> Pass:
        """Adapt a pass to the form in which the weights and the cache are kept."""
        return function

    def empty_cache(self, rows: int, capacity: int) -> Cache:
        cache: Cache = jax.device_put(super().empty_cache(rows, capacity), self._placement)
        return cache

    def forward(self, cache: Cache, batch: Batch) -> tuple[Array, Cache]:
        return self._forward(self._leaves, cache, batch)  # type: ignore[no-any-return]

    def advance(self, cache: Cache, batch: Batch, sampling: Sampling, drawn: Array) -> tuple[Batch, Cache]:
        return self._advance(self._leaves, cache, batch, sampling, drawn)  # type: ignore[no-any-return]

    def decoder(self, rows: int, capacity: int) -> Decoder:
        return _AsyncDecoder(self, rows, capacity)


class _AsyncDecoder(Decoder):
    def fetch(self) -> Callable[[], list[int]]:
        tokens = self._batch.tokens
        tokens.copy_to_host_async()
        return lambda: np.asarray(tokens)[:, 0].tolist()
