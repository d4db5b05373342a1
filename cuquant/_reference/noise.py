"""The random bits of stochastic rounding. All is in uint32, as JAX may have nothing wider."""

from math import prod
from typing import Any

import numpy as np

from .._spec import Array, Shape


def seed_words(xp: Any, seed: int | Array) -> Array:
    """The high and the low half of a seed: an integer, an array of one, or those two words."""
    if isinstance(seed, int):
        return xp.asarray(np.array(divmod(seed, 2**32), np.uint32))
    seed = seed.reshape(-1)
    if seed.size == 2:
        return seed
    high = seed >> 32 if seed.dtype.itemsize == 8 else xp.zeros_like(seed)
    return xp.concatenate([high, seed]).astype(np.uint32)


def folded(xp: Any, words: Array) -> Array:
    """The two words of a seed, from a longer key. An rbg key repeats its halves, so a XOR would not do."""
    zero, pairs = xp.zeros(1, np.uint32), xp.pad(words, (0, len(words) % 2)).reshape(-1, 2, 1)
    state: tuple[Array, ...] = zero, zero
    for first, second in pairs:
        state = philox((first, second, zero, zero), state)[:2]
    return xp.concatenate(state)


def counters(xp: Any, words: Array, shape: Shape) -> Array:
    """Four words for each row of an array: the seed's, and those of the index of its first element."""
    rows = xp.arange(prod(shape[:-1]), dtype=np.uint32).reshape(*shape[:-1], 1)
    seeds = xp.broadcast_to(words, (*shape[:-1], 2))
    return xp.concatenate([seeds, *_product(shape[-1] % 2**32, rows)], axis=-1)


def advanced(xp: Any, rows: Array, steps: Array, width: int) -> Array:
    """The counters of the same rows, from so many times `width` elements on."""
    high, low = _product(width, steps.astype(np.uint32))
    low = low + rows[..., 3:]
    return xp.concatenate([rows[..., :2], rows[..., 2:3] + high + (low < rows[..., 3:]), low], axis=-1)


def draws(xp: Any, rows: Array, width: int) -> Array:
    """16 bits for each element of the rows whose counters these are. One counter serves eight elements."""
    seed_high, seed_low, high, low = (rows[..., i : i + 1] for i in range(4))
    first = high << 29 | low >> 3
    lows = first + xp.arange(width // 8 + 2, dtype=np.uint32)
    words = philox((lows, (high >> 3) + (lows < first), *[xp.zeros_like(lows)] * 2), (seed_low, seed_high))
    halves = xp.stack([(word >> shift).astype(np.uint16) for word in words for shift in (0, 16)], axis=-1)
    halves = halves.reshape(*lows.shape[:-1], 8 * lows.shape[-1])
    return xp.take_along_axis(halves, (low & 7).astype(np.int32) + xp.arange(width, dtype=np.int32), axis=-1)


def philox(counter: tuple[Array, ...], key: tuple[Array, ...]) -> tuple[Array, ...]:
    """Philox4x32-10 (Salmon et al., 2011)."""
    for _ in range(10):
        a, b = _product(0xD2511F53, counter[0]), _product(0xCD9E8D57, counter[2])
        counter = b[0] ^ counter[1] ^ key[0], b[1], a[0] ^ counter[3] ^ key[1], a[1]
        key = key[0] + np.uint32(0x9E3779B9), key[1] + np.uint32(0xBB67AE85)
    return counter


def _product(factor: int, x: Array) -> tuple[Array, Array]:
    """Its high and its low word."""
    (a, b), c, d = map(np.uint32, divmod(factor, 2**16)), x >> 16, x & 0xFFFF
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + ((b * c + (middle & 0xFFFF)) >> 16), np.uint32(factor) * x
