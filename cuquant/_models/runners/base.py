"""What every runner does, in the plainest way: it calls the model's functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np

from ..._api.quantized import Quantized
from ..._api.tokens import Sampling
from ..._backends import to_numpy
from ..._backends.moves import moved
from ..._spec import Array, DType
from ..batches import Buckets
from ..caches import CacheFormat
from ..config import Config
from ..layers import Batch, Cache, Tensor, Weights, advance, forward

T = TypeVar("T")


def map_tensors(function: Callable[[Tensor], Tensor], tree: T) -> T:
    """Apply a function to each array and `Quantized` within records and lists."""
    nested: Any = tree
    if isinstance(tree, list):
        nested = [map_tensors(function, each) for each in tree]
    elif isinstance(tree, tuple):
        nested = nested._make(map_tensors(function, each) for each in tree)
    elif tree is not None:
        nested = function(tree)
    return nested  # type: ignore[no-any-return]


class Runner(ABC):
    xp: Any
    buckets: Buckets
    steps_ahead = 0  # how many steps are queued beyond the one whose token the host waits for
    decoded_dtype: DType | None = None  # that it holds all matrices in, whatever their schemes
    weights: Weights

    def __init__(self, config: Config, cache_format: CacheFormat) -> None:
        self.config, self.cache_format = config, cache_format

    @abstractmethod
    def __str__(self) -> str:
        """Say where it runs."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """Count the memory that is left for weights, if that is known."""

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def current(self) -> AbstractContextManager[Any]:
        """Inside it, `xp` works on this runner's device."""
        return nullcontext()

    def adopt(self, part: T) -> T:
        """Bring a layer or a tensor that has just been read into the form in which it is kept."""
        return map_tensors(lambda tensor: tensor.freeze() if isinstance(tensor, Quantized) else tensor, part)

    def keep(self, weights: Weights) -> None:
        """Take the whole model, all of whose parts it has adopted."""
        self.weights = weights

    def put(self, array: Array) -> Array:
        """Bring an array of any library here."""
        return moved(array, self.xp)

    def empty_cache(self, rows: int, capacity: int) -> Cache:
        return [
            self.cache_format.empty(layer.attention, rows, capacity, self.xp) for layer in self.weights.layers
        ]

    def forward(self, cache: Cache, batch: Batch) -> tuple[Array, Cache]:
        return forward(self.config, self.weights, cache, batch)

    def advance(self, cache: Cache, batch: Batch, sampling: Sampling, drawn: Array) -> tuple[Batch, Cache]:
        return advance(self.config, self.weights, cache, batch, sampling, drawn)

    def decoder(self, rows: int, capacity: int) -> "Decoder":
        return Decoder(self, rows, capacity)

    def logits(self, tokens: np.ndarray[Any, Any]) -> Array:
        """Run whole sequences of one length."""
        count, length = tokens.shape
        rows = self.buckets.rows(count)
        cache = self.empty_cache(rows, self.buckets.capacity(rows, length))
        chunks = [map_tensors(self.put, chunk) for chunk in self.buckets.chunks(list(tokens), rows)]
        self.compile_forward(cache, chunks)
        pieces = []
        for chunk in chunks:
            logits, cache = self.forward(cache, chunk)
            pieces.append(logits[:count])
        padding = sum(piece.shape[1] for piece in pieces) - length
        return self.xp.concatenate([pieces[0][:, padding:], *pieces[1:]], axis=1)

    def compile_forward(self, cache: Cache, chunks: Sequence[Batch]) -> None:
        """Get ready to run these, where doing that for all at once saves time."""
        return


class Decoder:
    """A batch of sequences that grow, with their cache. Its calls only queue work, where a device allows."""

    def __init__(self, runner: Runner, rows: int, capacity: int) -> None:
        self.rows, self.capacity = rows, capacity
        self._runner = runner
        self._cache = runner.empty_cache(rows, capacity)
        # The newest tokens, which the next step feeds.
        self._batch = Batch(runner.put(np.zeros((rows, 1), np.int32)), runner.put(np.zeros(rows, np.int32)))

    def start(self, chunks: Sequence[Batch], sampling: Sampling) -> None:
        """Feed the prompts, and draw the first token of each. Both arguments are on the host."""
        self._sampling = map_tensors(self._runner.put, sampling)
        for chunk in chunks:
            self._advance(map_tensors(self._runner.put, chunk))

    def step(self) -> None:
        """Feed the newest tokens, and draw the next."""
        self._advance(self._batch)

    def _advance(self, batch: Batch) -> None:
        self._batch, self._cache = self._runner.advance(
            self._cache, batch, self._sampling, self._batch.tokens
        )

    def fetch(self) -> Callable[[], list[int]]:
        """Send the newest tokens on their way to the host, and give a function that waits for them."""
        tokens: list[int] = to_numpy(self._batch.tokens)[:, 0].tolist()
        return lambda: tokens

    def finish(self) -> None:
        """Wait for the steps that were queued in vain, if later work could overtake them."""
