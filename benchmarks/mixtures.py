"""Products for mixtures of experts, beside DeepGEMM and torch, where those are installed."""

from functools import cache, partial
from importlib.util import find_spec

import cupy
import numpy as np

import cuquant
from cuquant import matmul
from cuquant.testing import assert_close

from . import jax_calls, peers, timing
from .cases import BF16
from .products import rested_seconds, values

# Experts, the rows of each, and a weight's (out, in).
GROUPED = [(8, 4096, (4096, 7168)), (32, 256, (4096, 7168))]
MASKED = [(32, 16, (4096, 7168)), (4, 256, (4096, 7168)), (128, 4, (1536, 2048))]
CAPACITIES = 256, 4096
# Experts, how many a token takes, the model's width and an expert's.
MODELS = {"gpt-oss-20b": (32, 4, 2880, 2880), "Qwen3-30B-A3B": (128, 8, 2048, 768)}
TOKENS = 1, 4, 16, 64
_CALLS = 4  # each with weights of its own, or other experts


def normal(shape, scheme=None, start=0):
    """Matrices that overlap in the pool until they are copied."""
    steps = [1024] * (len(shape) - 2) + [shape[-1], 1]
    x = cupy.lib.stride_tricks.as_strided(timing.pool(BF16)[start:], shape, [2 * step for step in steps])
    return cuquant.quantize(x, scheme) if scheme else x.copy()


def _stacks(experts, shape, scheme):
    timing.release()
    return [normal((experts, *shape), scheme, 2**20 * i) for i in range(_CALLS)]


def grouped_seconds(a, jobs, timer=rested_seconds):
    """A job is a stack of weights, and sizes on the host. The last group is checked first."""
    there = [
        (w.mT if isinstance(w, cuquant.Quantized) else w.swapaxes(1, 2), cupy.asarray(s)) for w, s in jobs
    ]
    (w, sizes), call = jobs[0], lambda job: matmul(a, job[0], group_sizes=job[1])
    last = int(np.flatnonzero(sizes)[-1])
    assert_close(values(a[-1:]) @ values(w[last][-128:]).T, call(there[0])[-1:, -128:], verbose=False)
    return timing.seconds(call, there, timer)


def masked_seconds(a, weights, rows):
    counts = cupy.full(len(a), rows, "int32")
    got = matmul(a, weights[0].mT, masked_m=counts)[-1, :rows, -128:]
    assert_close(values(a[-1][:rows]) @ values(weights[0][-1][-128:]).T, got, verbose=False)
    return timing.seconds(lambda w: matmul(a, w.mT, masked_m=counts), weights, rested_seconds)


def deepgemm(a, weights, rows):
    """Its seconds for so many rows an expert, or None without it. It is told how many to expect."""
    if not find_spec("deep_gemm"):
        return None
    import deep_gemm
    import torch

    def pair(q):
        return peers.tensor(q.codes), torch.from_dlpack(q.scales)

    def product(*w):
        out = torch.empty(*a.shape[:-1], weights[0].shape[1], dtype=torch.bfloat16, device="cuda")
        if a.ndim == 3:
            deep_gemm.m_grouped_fp8_gemm_nt_masked(x, w, out, counts, rows)
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(x, w, out, owners)
        return out

    x, counts = pair(a.with_layout("column")), torch.full([len(weights[0])], rows, dtype=torch.int32).cuda()
    owners = torch.arange(len(counts), dtype=torch.int32).repeat_interleave(rows).cuda()
    product(*pair(weights[0]))
    return peers.graph_seconds(product, [*map(pair, weights)], rested_seconds)


def torch_grouped(x, weights, sizes):
    if not find_spec("torch"):
        return None
    import torch

    product = partial(torch._grouped_mm, peers.tensor(x), offs=torch.tensor(sizes.cumsum()).int().cuda())
    product(peers.tensor(weights[0]).mT)
    return peers.graph_seconds(product, [[peers.tensor(w).mT] for w in weights], rested_seconds)


def spreads(experts, rows):
    """Of the same total. The random sizes are anything from none to several times the mean."""
    random, total = np.random.default_rng(0), experts * rows
    sizes = np.full(experts, rows), random.multinomial(total, random.dirichlet([1] * experts))
    return [each.astype(np.int32) for each in (*sizes, total * (np.arange(experts) == 1))]


def _ratio(theirs, ours):
    return f"{theirs / ours:.2f}" if theirs else ""


def many_rows(left="fp8", right="fp8_block"):
    for experts, rows, (n, k) in GROUPED:
        weights, a, sizes = (
            _stacks(experts, (n, k), right),
            normal((experts * rows, k), left),
            spreads(experts, rows),
        )
        even, random, one = (grouped_seconds(a, [(w, each) for w in weights]) for each in sizes)
        dense = timing.seconds(lambda w, a=a: matmul(a, w[1].T), weights, rested_seconds)
        peer = deepgemm(a, weights, rows) if left else torch_grouped(a, weights, sizes[0])
        yield {
            "case": f"{right or 'bfloat16'}, group_sizes, {experts} x {rows}",
            "us": f"{even * 1e6:.1f}",
            "times DeepGEMM" if left else "times torch": _ratio(peer, even),
            "random sizes, time over even": _ratio(random, even),
            "one expert, time over dense": _ratio(one, dense),
        }


def eight_bits():
    yield from many_rows()
    for experts, rows, (n, k) in MASKED:
        weights = _stacks(experts, (n, k), "fp8_block")
        for capacity in CAPACITIES:
            a = normal((experts, capacity, k), "fp8")
            ours = masked_seconds(a, weights, rows)
            yield {
                "case": f"fp8_block, masked_m, {experts} x {rows} of {capacity}",
                "us": f"{ours * 1e6:.1f}",
                "times DeepGEMM": _ratio(deepgemm(a, weights, rows), ours),
            }
    yield from many_rows(None, None)


@cache
def routings(experts, taken, tokens):
    """Group sizes, as a router that chooses at random gives them."""
    chosen = np.random.default_rng(0).random((4 * _CALLS, tokens, experts)).argsort()[..., :taken]
    return [np.bincount(each.ravel(), minlength=experts).astype(np.int32) for each in chosen]


def four_bits(copy):
    for name, (experts, taken, width, inner) in MODELS.items():
        for scheme in "mxfp4", "int4":
            for part, (n, k) in ("gate and up", (2 * inner, width)), ("down", (width, inner)):
                weights, row = _stacks(experts, (n, k), scheme), {"case": f"{name} {part}, {scheme}"}
                for tokens in TOKENS:
                    sizes = routings(experts, taken, tokens)
                    jobs = [(weights[i % _CALLS], each) for i, each in enumerate(sizes)]
                    seconds = grouped_seconds(normal((tokens * taken, k)), jobs, timing.replay_seconds)
                    live = np.mean(np.array(sizes) > 0) * weights[0].nbytes
                    row |= {
                        f"{tokens}, us": f"{seconds * 1e6:.1f}",
                        f"{tokens}, of copy": f"{live / seconds / copy:.0%}",
                    }
                yield row


def _plain_layer(x, router, gate_up, down, top_k):
    """In JAX alone, with the stacks as (experts, in, out)."""
    import jax
    import jax.numpy as jnp

    scores, chosen = jax.lax.top_k(jnp.matmul(x, router.T, preferred_element_type=np.float32), top_k)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(router))
    gate, up = jnp.split(jax.lax.ragged_dot(x[order // top_k], gate_up, sizes), 2, axis=-1)
    y = jax.lax.ragged_dot(jax.nn.silu(gate) * up, down, sizes)[jnp.argsort(order).reshape(chosen.shape)]
    return (jax.nn.softmax(scores)[..., None] * y).sum(1).astype(x.dtype)


def whole_layer():
    """`mixture_of_experts`, and the same layer with `jax.lax.ragged_dot` in bfloat16."""
    import jax

    experts, taken, width, inner = MODELS["Qwen3-30B-A3B"]
    shapes = (experts, width), (experts, 2 * inner, width), (experts, width, inner)
    router, *weights = (jax_calls.to_jax(normal(shape)) * shape[-1] ** -0.5 for shape in shapes)
    layers = {"bfloat16": (_plain_layer, [w.mT for w in weights])}
    layers["fp8_block"] = cuquant.mixture_of_experts, [cuquant.quantize(w, "fp8_block") for w in weights]
    for tokens in 16, 1024:
        x, times = jax_calls.to_jax(normal((tokens, width))), {}
        for name, (layer, stacks) in layers.items():
            program = jax.jit(partial(layer, top_k=taken))
            times[name] = jax_calls.seconds(program, x, router, *stacks, calls=20 if tokens == 16 else 2)
        yield {
            "case": f"Qwen3-30B-A3B, {tokens} tokens",
            "ragged_dot in bfloat16, us": f"{times['bfloat16'] * 1e6:.0f}",
            "fp8_block, us": f"{times['fp8_block'] * 1e6:.0f}",
            "times as fast": _ratio(*times.values()),
        }
