"""CuPy: a decoding step is one CUDA graph, which feeds itself the tokens that it draws.

The host replays it a few steps ahead of the tokens that it has read back, so the GPU never waits.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import cycle
from typing import Any

import cupy
import cupyx
import numpy as np

from ..._api.tokens import Sampling
from ..._backends import cuda_backend, graphs
from ..._backends.moves import moved
from ..._backends.probe import interpreting, require_gpu
from ..._spec import Array, Shape
from ..batches import Buckets
from ..caches import CacheFormat
from ..config import Config
from ..layers import Batch, Cache, Weights
from .base import Decoder, Runner, map_tensors


class CudaRunner(Runner):
    xp = cupy
    buckets = Buckets(most_tokens=4096)
    steps_ahead = 3

    def __init__(self, config: Config, cache_format: CacheFormat) -> None:
        require_gpu("a Model on CuPy")
        super().__init__(config, cache_format)
        self._device = cupy.cuda.runtime.getDevice()
        self._compiled: set[tuple[str, Shape, int]] = set()

    def __str__(self) -> str:
        return f"CuPy on GPU {self._device}"

    def current(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self._device)  # type: ignore[no-any-return]

    def free_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)

    def keep(self, weights: Weights) -> None:
        cupy.cuda.Device(
            self._device
        ).synchronize()  # products read weights before the kernel ahead has ended
        super().keep(weights)

    def put(self, array: Array) -> Array:
        return cupy.asarray(array if isinstance(array, np.ndarray) else moved(array, cupy))

    def decoder(self, rows: int, capacity: int) -> Decoder:
        return _GraphDecoder(self, rows, capacity)

    def compile_forward(self, cache: Cache, chunks: Sequence[Batch]) -> None:
        self.compile("forward", self.forward, cache, chunks)

    def compile(
        self, name: str, function: Callable[[Cache, Batch], object], cache: Cache, batches: Sequence[Batch]
    ) -> None:
        """Compile all the kernels of passes with new shapes side by side, and not one after another."""
        capacity = cache[0][0].shape[1]
        new = {(name, batch.tokens.shape, capacity): batch for batch in batches}
        new = {key: batch for key, batch in new.items() if key not in self._compiled}
        if new:
            with cuda_backend(self._device).rehearsing():
                for batch in new.values():
                    function(cache, batch)
            self._compiled |= new.keys()


class _GraphDecoder(Decoder):
    """All that a step reads and writes stays at one address, for the graph."""

    _runner: CudaRunner

    def __init__(self, runner: CudaRunner, rows: int, capacity: int) -> None:
        super().__init__(runner, rows, capacity)
        self._sampling = map_tensors(runner.put, Sampling.on_host(rows))
        self._graph: Any = None
        mailboxes = cupyx.empty_pinned((runner.steps_ahead + 1, rows, 1), np.int32)
        self._mailboxes = cycle([(tokens, cupy.cuda.Event(disable_timing=True)) for tokens in mailboxes])

    def start(self, chunks: Sequence[Batch], sampling: Sampling) -> None:
        stream, lengths = cupy.cuda.get_current_stream(), self._batch.lengths
        for on_device, on_host in zip(self._sampling, sampling, strict=True):
            on_device.set(on_host, stream)
        batches = [Batch(self._runner.put(chunk.tokens), lengths) for chunk in chunks]
        advance = partial(self._runner.advance, sampling=self._sampling, drawn=self._batch.tokens)
        self._runner.compile("advance", advance, self._cache, [*batches, self._batch])
        for chunk, batch in zip(chunks, batches, strict=True):
            lengths.set(chunk.lengths, stream)
            self._advance(batch)

    def step(self) -> None:
        if self._graph is not None:
            self._graph.launch(cupy.cuda.get_current_stream())
            return
        super().step()  # the call that a capture needs before it
        if not interpreting():
            with cupy.cuda.Stream(non_blocking=True):  # the default stream cannot capture
                self._graph, _ = graphs.capture(super().step)

    def fetch(self) -> Callable[[], list[int]]:
        stream, (tokens, arrived) = cupy.cuda.get_current_stream(), next(self._mailboxes)
        self._batch.tokens.data.copy_to_host_async(tokens.ctypes.data, tokens.nbytes, stream)
        arrived.record(stream)

        def wait() -> list[int]:
            arrived.synchronize()
            return tokens[:, 0].tolist()  # type: ignore[no-any-return]

        return wait

    def finish(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
