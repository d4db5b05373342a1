"""Attention over some keys of each sequence, and the way from a key to its slot in a paged cache."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._integers import ceil_div
from .._spec import Array

_MOST_SCORES = 1 << 22  # that exist at one time, unless a single token's queries have more


class Scoring(NamedTuple):
    """Which keys a query sees, and how a dot product becomes a score."""

    scale: float
    causal: bool = True
    window: int | None = None
    soft_cap: float | None = None

    def seen_keys(self, xp: Any, lengths: Array, tokens: Array, count: int) -> tuple[Array, Array]:
        """The first key that each of a sequence's `count` newest tokens sees, and the end of those keys."""
        end = xp.maximum(lengths - (count - 1 - tokens) * self.causal, 0)
        return (xp.maximum(end - self.window, 0) if self.window else xp.zeros_like(end)), end


def attend(
    xp: Any,
    scoring: Scoring,
    q: Array,
    k: Array,
    v: Array,
    keys: Array,
    lengths: Array,
    sinks: Array | None,
) -> Array:
    """Attend in float32. `k` and `v` are (batch, keys, kv heads, width), for the keys with these numbers."""
    batch, count, heads, width = q.shape
    kv_heads = k.shape[2]
    group = heads // kv_heads
    k, v = k.transpose(0, 2, 3, 1), v.transpose(0, 2, 1, 3)
    sinks = np.float32(-np.inf) if sinks is None else sinks.astype(np.float32).reshape(kv_heads, 1, group, 1)

    def of_tokens(tokens: Array) -> Array:
        first, end = scoring.seen_keys(xp, lengths[:, None, None], tokens[:, None], count)
        seen = ((keys >= first) & (keys < end))[:, None, :, None]
        queries = q[:, tokens].reshape(batch, len(tokens), kv_heads, group, width).swapaxes(1, 2)
        by_head = batch, kv_heads, len(tokens) * group

        scores = (queries.reshape(*by_head, width) @ k).reshape(*queries.shape[:-1], len(keys))
        scores = scores * np.float32(scoring.scale)
        if scoring.soft_cap:
            scores = np.float32(scoring.soft_cap) * xp.tanh(scores / np.float32(scoring.soft_cap))
        scores = xp.where(seen, scores, -np.inf)

        top = xp.maximum(scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min), sinks)
        weights = xp.exp(scores - top)
        total = weights.sum(-1, keepdims=True)
        sums = (weights.reshape(*by_head, len(keys)) @ v).reshape(queries.shape)
        y = xp.where(total == 0, 0, sums / (total + xp.exp(sinks - top)))
        return y.swapaxes(1, 2).reshape(batch, len(tokens), heads, width)

    tokens_at_once = max(_MOST_SCORES // max(batch * heads * len(keys), 1), 1)
    return _in_turns(xp, of_tokens, count, tokens_at_once)


def _in_turns(xp: Any, function: Callable[[Array], Array], count: int, step: int) -> Array:
    """Join `function(tokens)` along axis 1, for so many tokens at a time. JAX traces it only once."""
    if count <= step:
        return function(xp.arange(count))
    turns = np.minimum(np.arange(ceil_div(count, step) * step), count - 1).reshape(-1, step)
    parts = np.stack([*map(function, turns)]) if xp is np else sys.modules["jax"].lax.map(function, turns)
    _, batch, _, *rest = parts.shape
    return parts.swapaxes(0, 1).reshape(batch, turns.size, *rest)[:, :count]


def slots_of(xp: Any, keys: Array, page_table: Array, pages: int, page_size: int) -> tuple[Array, ...]:
    """Each sequence's page and slot for each key, and whether that page exists. If not, it is page 0."""
    entries = page_table[:, keys // page_size]
    exists = (entries >= 0) & (entries < pages)
    return xp.where(exists, entries, 0), keys % page_size, exists
