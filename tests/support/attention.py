"""Caches for attention, and the check against float64."""

import numpy as np

from cuquant import Quantized, attention, quantize, to_numpy

from .checks import BF16, normal
from .products import exact, placed


def cache(shape, scheme=None, dtype=BF16, seed=0, **options):
    """On the host. Rows and parts of rows differ in size, so that a scale in the wrong place shows."""
    random, x = np.random.default_rng([seed, *shape]), normal(shape, np.float32, seed + 1)
    x *= 2 ** random.uniform(-2, 0.5, (*shape[:-1], 1))
    x *= np.repeat(2 ** random.uniform(-1, 1, shape[-1] // 16), 16)
    return quantize(x.astype(dtype), scheme, **options) if scheme else x.astype(dtype)


def shuffled_pages(batch, each, pages, dtype=np.int32):
    return np.random.default_rng(0).permutation(pages)[: batch * each].reshape(batch, each).astype(dtype)


def expected(
    q, k, v, lengths=None, page_table=None, causal=True, window=None, scale=None, soft_cap=None, sinks=None
):
    """One query at a time, from the definition."""
    q, k, v = (exact(x).astype(np.float64) for x in (q, k, v))
    batch, count, heads, width = q.shape
    page_size, y = k.shape[1], np.zeros(q.shape)
    table = np.arange(batch)[:, None] if page_table is None else page_table
    capacity = table.shape[1] * page_size
    lengths = np.full(batch, capacity) if lengths is None else np.clip(lengths, 0, capacity)
    kv_head = np.arange(heads) // (heads // k.shape[2])
    for b, t in np.ndindex(batch, count):
        position = int(lengths[b]) - (count - t if causal else 1)
        keys = np.arange(max(position - window + 1, 0) if window else 0, position + 1)
        if not keys.size:
            continue
        own_k, own_v = (x[table[b, keys // page_size], keys % page_size][:, kv_head] for x in (k, v))
        scores = (own_k * q[b, t]).sum(2) * (width**-0.5 if scale is None else scale)
        scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
        weights = np.exp(scores - scores.max(0))
        total = weights.sum(0) + (0 if sinks is None else np.exp(sinks.astype(np.float64) - scores.max(0)))
        y[b, t] = ((weights / total)[..., None] * own_v).sum(0)
    return y


def attend(target, *arrays, **options):
    """Attention of host arrays, on a target."""

    def put(x):
        return placed(target, x) if isinstance(x, np.ndarray | Quantized) else x

    return to_numpy(attention(*map(put, arrays), **{name: put(x) for name, x in options.items()}))


def assert_close(want, got):
    """Each query's row is within 1%."""
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (got.astype(np.float64) - want, want))
    assert got.shape == want.shape
    assert (errors <= 0.01 * sizes).all(), (
        f"{np.argwhere(~(errors <= 0.01 * sizes))[:5]}: {np.nanmax(errors / sizes)}"
    )


def check_attention(target, q, k, v, **options):
    got = attend(target, q, k, v, **options)
    assert got.dtype == q.dtype
    assert_close(expected(q, k, v, **options), got)
    return got
