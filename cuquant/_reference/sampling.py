"""Drawing tokens from logits, by adding Gumbel noise and taking the largest."""

from typing import Any

import numpy as np

from .._integers import ceil_div
from .._spec import Array
from .noise import philox

NO_TOKEN = -1  # is drawn from a row that has a NaN
_LARGEST_LOGIT = np.float32(1e30)


def finite(xp: Any, logits: Array) -> Array:
    """Keep differences from overflowing. NaN becomes the lowest logit."""
    return xp.minimum(xp.fmax(logits, -_LARGEST_LOGIT), _LARGEST_LOGIT)


def gumbel_noise(xp: Any, seeds: Array, steps: Array, vocabulary: int) -> Array:
    """A value for each token of each row. One counter of Philox serves four tokens."""
    shape = len(seeds), ceil_div(vocabulary, 4)
    quads = xp.broadcast_to(xp.arange(shape[1], dtype=np.uint32), shape)
    zeros = xp.zeros_like(quads)
    words = philox(
        (quads, zeros + steps.astype(np.uint32)[:, None], zeros, zeros), (seeds[:, :1], seeds[:, 1:])
    )
    bits = xp.stack(words, axis=-1).reshape(shape[0], 4 * shape[1])[:, :vocabulary]
    uniform = xp.minimum((bits.astype(np.float32) + 0.5) * np.float32(2**-32), np.float32(1 - 2**-24))
    return -xp.log(-xp.log1p(-uniform))


def least_kept(xp: Any, logits: Array, temperature: Array, top_k: Array, top_p: Array) -> Array:
    """The lowest logit of each row that top-k and then top-p leave. The settings are columns."""
    ranked, vocabulary = -xp.sort(-logits, axis=1), logits.shape[1]
    count = xp.where(top_k > 0, xp.minimum(top_k, vocabulary), vocabulary)
    is_kept = ranked >= xp.take_along_axis(ranked, count - 1, axis=1)

    depth = ranked[:, :1] - ranked
    masses = xp.where(is_kept, xp.exp(-xp.where(depth > 0, depth / temperature, 0)), 0)
    mass_above = xp.cumsum(masses, axis=1) - masses
    is_kept &= (top_p >= 1) | (depth == 0) | (mass_above < top_p * masses.sum(1, keepdims=True))
    return xp.where(is_kept, ranked, np.inf).min(1, keepdims=True)
