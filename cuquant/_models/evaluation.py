"""Measures how well a model predicts a text, and how far its predictions are from another's."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._backends import backend_of, to_numpy
from .._spec import Array

_ROWS_AT_A_TIME = 128  # of logits, each of which takes several temporaries as wide as the vocabulary


class Evaluation(NamedTuple):
    """What `Model.evaluate` returns. The last two are None unless there was a baseline."""

    tokens: int  # that were scored
    perplexity: float
    kl: float | None = None  # the mean KL(baseline || model), in nats
    agreement: float | None = None  # the share of tokens at which both find the same one likeliest


def windows_of(
    pieces: Iterable[tuple[list[int], int]], window: int, advance: Callable[[int], object]
) -> Iterator[list[int]]:
    """Regroup pieces of a text's ids. Each has a size, which `advance` is given as its ids are used up."""
    held: list[int] = []
    for ids, size in pieces:
        start = 0
        while start < len(ids):
            end = min(start + window - len(held), len(ids))
            held += ids[start:end]
            if len(held) == window:
                yield held
                held = []
            advance(size * end // len(ids) - size * start // len(ids))
            start = end
    if len(held) > 1:
        yield held


class Scores:
    """Sums over the tokens so far."""

    def __init__(self) -> None:
        self._tokens = 0
        self._sums = np.zeros(3)  # of the surprise in nats, the divergence, and the agreements
        self._has_baseline = False

    def add(self, logits: Array, targets: Array, baseline: Array | None) -> None:
        """Both logits are ``(tokens, vocabulary)``, and predict `targets`. All are on one device."""
        backend = backend_of(logits, "logits")
        for start in range(0, len(targets), _ROWS_AT_A_TIME):
            rows = slice(start, start + _ROWS_AT_A_TIME)
            arrays = [each[rows] for each in (logits, targets, baseline) if each is not None]
            sums = to_numpy(backend.compiled(_scores, *arrays)).sum(axis=1, dtype=np.float64)
            self._sums[: len(sums)] += sums
        self._tokens += len(targets)
        self._has_baseline = baseline is not None

    def evaluation(self) -> Evaluation:
        if not self._tokens:
            raise ValueError("text must have at least two tokens, as the first is not scored")
        surprise, kl, agreement = (self._sums / self._tokens).tolist()
        perplexity = math.inf if surprise > math.log(np.finfo(float).max) else math.exp(surprise)
        return Evaluation(self._tokens, perplexity, *((kl, agreement) if self._has_baseline else ()))


def _scores(xp: Any, logits: Array, targets: Array, baseline: Array | None = None) -> Array:
    own = log_softmax(xp, logits)
    surprise = -xp.take_along_axis(own, targets[:, None], axis=-1)[:, 0]
    if baseline is None:
        return surprise[None]
    expected = log_softmax(xp, baseline)
    divergence = (xp.exp(expected) * (expected - own)).sum(axis=-1)
    agrees = logits.argmax(axis=-1) == baseline.argmax(axis=-1)
    return xp.stack([surprise, divergence, agrees.astype(np.float32)])


def log_softmax(xp: Any, logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))
