"""`attention` over shuffled pages of 16, for one query a sequence and for prompts, beside cuDNN."""

from functools import lru_cache
from importlib.util import find_spec
from statistics import geometric_mean
from typing import NamedTuple

import cupy
import numpy as np

import cuquant
from cuquant import Rotation

from . import jax_calls, peers, timing
from .cases import BF16

PAGE = 16
_CACHE_VALUES = 2**29  # of the keys, and as many of the values
_MOST_CALLS = 128  # that take turns, each on pages of its own, so that none finds its keys in the L2 cache

CACHES = {
    "bfloat16": None,
    **{name: {"scheme": name} for name in ("fp8_row", "int8_row", "fp8_tensor", "nvfp4", "mxfp4")},
    **{f"{name}, rotated": {"scheme": name, "rotation": Rotation(seed=1)} for name in ("int4", "uint4")},
}


class Case(NamedTuple):
    lengths: tuple[int, ...]
    tokens: int = 1
    heads: int = 32
    kv_heads: int = 8
    width: int = 128
    window: int | None = None


DECODING = {
    f"{batch} x {keys}": Case((keys,) * batch)
    for batch, keys in [(1, 1024), (1, 32768), (16, 4096), (64, 1024), (64, 8192)]
}
_SPREAD = tuple(np.random.default_rng(0).permutation(np.geomspace(100, 16000, 32).astype(int)).tolist())
SHAPES = {
    "32 sequences of 100 to 16000 keys": Case(_SPREAD),
    "32 even ones, of the same total": Case((sum(_SPREAD) // 32,) * 32),
    "one of 100000 and 31 of 100": Case((100_000,) + (100,) * 31),
    "16 x 4096, width 64": Case((4096,) * 16, width=64),
    "16 x 4096, 1 query to a KV head": Case((4096,) * 16, heads=8),
    "16 x 4096, 7 queries to a KV head": Case((4096,) * 16, heads=28, kv_heads=4),
    "16 x 4096, 16 queries to a KV head": Case((4096,) * 16, heads=64, kv_heads=4),
    "16 x 4096, 4 tokens": Case((4096,) * 16, tokens=4),
    "16 x 32768, a window of 128": Case((32768,) * 16, window=128),
    "16 x 128": Case((128,) * 16),
}
PROMPTS = {f"{tokens}": Case((tokens,), tokens) for tokens in (1024, 4096, 16384)}


@lru_cache(maxsize=1)
def caches(name, kv_heads, width):
    pool, options = timing.pool(BF16), CACHES[name]
    plain = (pool[start : start + _CACHE_VALUES].reshape(-1, PAGE, kv_heads, width) for start in (0, 2**26))
    # The two overlap in the pool, so plain ones are copied: keys must not bring values into the L2 cache.
    return [cuquant.quantize(x, **options) if options else x.copy() for x in plain]


def calls(name, case):
    """The arguments of calls that take turns."""
    k, v = caches(name, case.kv_heads, case.width)
    pages_of_each = [-(-length // PAGE) for length in case.lengths]
    is_used = np.arange(max(pages_of_each)) < np.array(pages_of_each)[:, None]
    count = min(len(k) // is_used.sum(), _MOST_CALLS if case.tokens < 128 else 2)
    tables = np.full((count, *is_used.shape), -1, np.int32)
    tables[:, is_used] = (
        np.random.default_rng(0).permutation(len(k))[: count * is_used.sum()].reshape(count, -1)
    )
    shape = len(case.lengths), case.tokens, case.heads, case.width
    q = timing.pool(BF16)[-np.prod(shape) :].reshape(shape)
    fixed = {"q": q, "k": k, "v": v, "lengths": cupy.asarray(case.lengths, np.int32), "window": case.window}
    return [{**fixed, "page_table": table} for table in cupy.asarray(tables)] * -(-4 // count)


def error(call):
    """Of the last token of the first sequence, against float32 on the dequantized cache."""
    length = int(call["lengths"][0])
    pages, seen = (
        call["page_table"][0, : -(-length // PAGE)],
        slice(max(length - (call["window"] or length), 0), length),
    )
    k, v = (
        (
            cuquant.dequantize(x[pages], np.float32)
            if isinstance(x, cuquant.Quantized)
            else x[pages].astype(np.float32)
        )
        .reshape(-1, *x.shape[2:])[seen]
        .get()
        for x in (call["k"], call["v"])
    )
    q = call["q"][0, -1].astype(np.float32).get().reshape(k.shape[1], -1, k.shape[2])
    weights = np.exp(q @ k.transpose(1, 2, 0) * k.shape[2] ** -0.5)
    want = (weights / weights.sum(2, keepdims=True) @ v.swapaxes(0, 1)).ravel()
    got = cuquant.attention(**call)[0, -1].astype(np.float32).get().ravel()
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def seconds(name, case):
    return timing.seconds(lambda call: cuquant.attention(**call), calls(name, case))


def _cudnn_seconds(case):
    """On plain keys and values with no pages, through torch."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    batch, length = len(case.lengths), case.lengths[0]
    q = peers.tensor(timing.pool(BF16)[: batch * case.tokens * case.heads * case.width])
    q = q.view(batch, case.tokens, case.heads, case.width).transpose(1, 2)
    shape = batch, length, case.kv_heads, case.width
    k, v = (
        peers.tensor(x).view(-1, *shape).transpose(2, 3)
        for x in caches("bfloat16", case.kv_heads, case.width)
    )
    arguments = [
        (k[i % len(k)], v[i % len(v)])
        for i in range(max(min(len(k), _MOST_CALLS if case.tokens == 1 else 2), 4))
    ]

    def attend(k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=case.tokens > 1, enable_gqa=True
            )

    attend(*arguments[0])
    return peers.graph_seconds(attend, arguments)


def _row(name, times):
    return {"cache": name} | {label: f"{time * 1e6:.1f}" for label, time in times.items()}


def _table(names, cases, with_peers):
    """Each cache's times, and its error in the first case."""
    if with_peers and find_spec("torch"):
        yield "bfloat16, cuDNN", {label: _cudnn_seconds(case) for label, case in cases.items()}, ""
    for name in names:
        first_call = calls(name, next(iter(cases.values())))[0]
        yield name, {label: seconds(name, case) for label, case in cases.items()}, f"{error(first_call):.2%}"


def decoding_rows(with_peers):
    for name, times, relative_error in _table(CACHES, DECODING, with_peers):
        yield _row(name, times | {"geometric mean": geometric_mean(times.values())}) | {
            "error": relative_error
        }


def prompt_rows(with_peers):
    for name, times, relative_error in _table(["bfloat16", "fp8_row", "int4, rotated"], PROMPTS, with_peers):
        yield _row(name, times) | {"error": relative_error}


def jax_rows():
    """A program makes the calls that a graph makes for CuPy, or the first 32 of them."""
    import jax

    def program(q, k, v, lengths, tables):
        return [cuquant.attention(q, k, v, lengths=lengths, page_table=table) for table in tables]

    for name in "fp8_row", "int4, rotated":
        times = {}
        k, v = (x.to(jax.numpy) for x in caches(name, 8, 128))
        for label, case in (DECODING | {"prompt of 4096": PROMPTS["4096"]}).items():
            each = calls(name, case)[:32]
            lengths, *tables = (
                jax.numpy.asarray(x.get()) for x in (each[0]["lengths"], *(c["page_table"] for c in each))
            )
            arguments = jax_calls.to_jax(each[0]["q"].copy()), k, v, lengths, tables
            times[label] = jax_calls.seconds(jax.jit(program), *arguments, calls=10) / len(each)
        yield _row(name, times)


def shape_rows(copy):
    rows = {label: {"batch": label} for label in SHAPES}
    for name in "bfloat16", "fp8_row", "int4, rotated":
        for label, case in SHAPES.items():
            time, (k, v) = seconds(name, case), caches(name, case.kv_heads, case.width)
            keys = sum(min(length, case.window or length) for length in case.lengths)
            moved = (k.nbytes + v.nbytes) * keys / (len(k) * PAGE)
            rows[label][name] = f"{time * 1e6:.1f} ({moved / time / copy:.0%})"
    return rows.values()
