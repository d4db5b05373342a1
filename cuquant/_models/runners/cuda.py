"""CuPy: a decoding step is one CUDA graph, which feeds itself the tokens that it draws.

The host replays it a few steps ahead of the tokens that it has read back, so the GPU never waits.
"""

import threading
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

# A longer pass keeps the GPU busy while the host makes its calls, and a graph would only pin its activations.
_MOST_GRAPHED_TOKENS = 256


class CudaRunner(Runner):
    xp = cupy
    buckets = Buckets(most_tokens=4096)
    steps_ahead = 3

    def __init__(self, config: Config, cache_format: CacheFormat) -> None:
        require_gpu("a Model on CuPy")
        super().__init__(config, cache_format)
        self._device = cupy.cuda.runtime.getDevice()
        self._compiled: set[tuple[str, Shape, int]] = set()
        # The default stream cannot capture. CuPy pools memory by stream, so one serves all the captures.
        self._capture_stream, self._capturing = cupy.cuda.Stream(non_blocking=True), threading.Lock()

    def __str__(self) -> str:
        return f"CuPy on GPU {self._device}"

    def current(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self._device)  # type: ignore[no-any-return]

    def free_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)

    def keep(self, weights: Weights) -> None:
        # Products read frozen weights before the kernel ahead has ended, so all must have been written.
        cupy.cuda.Device(self._device).synchronize()
        super().keep(weights)

    def put(self, array: Array) -> Array:
        return cupy.asarray(array if isinstance(array, np.ndarray) else moved(array, cupy))

    def decoder(self, rows: int, capacity: int) -> Decoder:
        return _GraphDecoder(self, rows, capacity)

    def capture(self, work: Callable[[], None]) -> Any:
        with self._capturing, self._capture_stream:
            return graphs.capture(work)[0]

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
    """All that a pass reads and writes stays at one address, so that a graph of it can be replayed."""

    _runner: CudaRunner

    def __init__(self, runner: CudaRunner, rows: int, capacity: int) -> None:
        super().__init__(runner, rows, capacity)
        self._sampling = map_tensors(runner.put, Sampling.on_host(rows))
        self._chunks: dict[Shape, Batch] = {}
        self._graphs: dict[Shape, Any] = {}  # None for a pass that has run only once
        mailboxes = cupyx.empty_pinned((runner.steps_ahead + 1, rows, 1), np.int32)
        self._mailboxes = cycle([(tokens, cupy.cuda.Event(disable_timing=True)) for tokens in mailboxes])

    def start(self, chunks: Sequence[Batch], sampling: Sampling) -> None:
        _upload(sampling, self._sampling)
        for shape in {chunk.tokens.shape for chunk in chunks} - self._chunks.keys():
            self._chunks[shape] = Batch(cupy.empty(shape, np.int32), self._batch.lengths)
        advance = partial(self._runner.advance, sampling=self._sampling, drawn=self._batch.tokens)
        self._runner.compile("advance", advance, self._cache, [*self._chunks.values(), self._batch])
        for chunk in chunks:
            batch = self._chunks[chunk.tokens.shape]
            _upload(chunk, batch)
            self._advance(batch)

    def _advance(self, batch: Batch) -> None:
        """A pass is called the first time, which a capture needs, and is a graph from then on."""
        shape, call = batch.tokens.shape, partial(super()._advance, batch)
        if shape not in self._graphs or batch.tokens.size > _MOST_GRAPHED_TOKENS or interpreting():
            call()
            self._graphs[shape] = None
            return
        if self._graphs[shape] is None:
            self._graphs[shape] = self._runner.capture(call)
        self._graphs[shape].launch()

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


def _upload(on_host: Sequence[Array], on_device: Sequence[Array]) -> None:
    for source, destination in zip(on_host, on_device, strict=True):
        destination.set(source, cupy.cuda.get_current_stream())
