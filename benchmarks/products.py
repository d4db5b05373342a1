"""Matrix products, beside cuBLAS in bfloat16 and DeepGEMM, where those are installed."""

import statistics
import time
from functools import cache
from importlib.util import find_spec
from math import prod
from unittest import mock

import cupy

import cuquant
from cuquant import _backends
from cuquant._backends import nvrtc
from cuquant._backends.cuda import Cuda
from cuquant.testing import assert_close

from . import jax_calls, peers, timing
from .cases import BF16

# Weights, as (out, in).
SHAPES = {"A": (4096, 7168), "B": (7168, 16384), "C": (28672, 4096)}
ROW_COUNTS = [1, 16, 64, 256, 4096]
MODELS = {
    "DeepSeek-V3 kv_a": (576, 7168),
    "DeepSeek-V3 q_a and kv_a": (2112, 7168),
    "DeepSeek-V3 q_b": (24576, 1536),
    "DeepSeek-V3 kv_b": (32768, 512),
    "DeepSeek-V3 expert down": (7168, 2048),
    "Llama-3.2-1B gate and up": (16384, 2048),
    "Llama-3-8B qkv": (6144, 4096),
    "Llama-3-8B o": (4096, 4096),
    "Llama-3-8B down": (4096, 14336),
    "Llama-3-70B qkv": (10240, 8192),
    "Llama-3-70B down": (8192, 28672),
    "Qwen2.5-7B qkv": (4608, 3584),
    "Qwen2.5-7B gate and up": (37888, 3584),
    "Qwen2.5-7B down": (3584, 18944),
    "Qwen3-32B o": (5120, 8192),
    "Qwen3-32B down": (5120, 25600),
    "Gemma-2-9B gate and up": (28672, 3584),
    "Phi-3-mini qkv": (9216, 3072),
    "gpt-oss qkv": (5120, 2880),
    "Mistral-7B head": (32000, 4096),
}
MODEL_ROW_COUNTS = [3, 100, 777, 3000]
PAIRS = [("fp8", "fp8_block"), ("fp8", "fp8"), *((s, s) for s in ("fp8_row", "fp8_tensor", "int8_row"))]
INT4_IN_32S = cuquant.Scheme("int4", (1, 32), "bfloat16")
FLOAT16 = "float16"  # in a scheme's place: plain activations of that dtype
WEIGHTS = ["int4", "uint4", INT4_IN_32S, "mxfp4", "nvfp4", "mxfp8", "fp8_block", "fp8_row", "int8_row"]
DECODED = [*((None, scheme) for scheme in WEIGHTS), (FLOAT16, "int4")]
DECODED += [("nvfp4", "nvfp4"), ("mxfp8", "mxfp4"), ("fp8", "int4")]
OLDER_SHARED_KB = {80: 163, 89: 99}
OLDER_PAIRS = [*((None, s) for s in ("int4", "uint4", "mxfp4", "nvfp4", None)), PAIRS[0], PAIRS[-1]]
OLDER_ROW_COUNTS = [16, 64, 256, 4096]
_REST = 0.02  # seconds


def rested_seconds(replay, calls, stream):
    """A product at full speed soon meets the card's power limit, so each sample starts after a rest."""
    samples = []
    for _ in range(3):
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        time.sleep(_REST)
        replay()
        start.record(stream)
        replay()
        end.record(stream)
        end.synchronize()
        samples.append(cupy.cuda.get_elapsed_time(start, end) / 1e3 / calls)
    return statistics.median(samples)


def _matrices(rows, width):
    return timing.inputs(rows, width, BF16)


def operand(x, scheme):
    return x.astype(scheme) if scheme == FLOAT16 else cuquant.quantize(x, scheme) if scheme else x


def name_of(scheme):
    return "int4 in 32s" if scheme == INT4_IN_32S else scheme or "bfloat16"


def compile_for(left, right):
    """In a worker process, so that the kernels compile side by side. Timing finds them in CuPy's cache."""
    for n, k in SHAPES.values():
        w = operand(cupy.zeros((n, k), BF16), right)
        for m in ROW_COUNTS:
            operand(cupy.zeros((m, k), BF16), left) @ w.T


def values(x):
    """In float64, on the host."""
    x = cuquant.dequantize(x, "float32") if isinstance(x, cuquant.Quantized) else x
    return x.astype("float32").get().astype("float64")


def ours(left, right, shape, row_counts):
    """Seconds for each count of rows, after checking the result."""
    weights = [operand(w, right) for w in _matrices(*shape)]
    for rows in row_counts:
        a = operand(_matrices(rows, shape[1])[-1], left)
        last = (shape[0] - 1) // 128 * 128  # where a ragged tile is
        got = cuquant.matmul(a, weights[0].T)[-8:, last:]
        assert_close(values(a[-8:]) @ values(weights[0][last:]).T, got, verbose=False)
        yield timing.seconds(lambda w, a=a: cuquant.matmul(a, w.T), weights, rested_seconds)


@cache
def bfloat16(shape, rows):
    """cuBLAS's seconds, through torch, or None without it."""
    if not find_spec("torch"):
        return None
    x, weights = peers.tensor(_matrices(rows, shape[1])[-1]), [[peers.tensor(w)] for w in _matrices(*shape)]
    x @ weights[0][0].T
    return peers.graph_seconds(lambda w: x @ w.T, weights, rested_seconds)


def deepgemm(shape, rows):
    """Its seconds, with the activations' scales already in the layout that it wants, or None without it."""
    if not find_spec("deep_gemm"):
        return None
    import deep_gemm
    import torch

    def pair(x, scheme, layout):
        q = cuquant.quantize(x, scheme, layout=layout)
        return peers.tensor(q.codes), torch.from_dlpack(q.scales)

    def product(*w):
        out = torch.empty(rows, shape[0], dtype=torch.bfloat16, device="cuda")
        deep_gemm.fp8_gemm_nt(a, w, out)
        return out

    a = pair(_matrices(rows, shape[1])[-1], "fp8", "column")
    weights = [pair(w, "fp8_block", "row") for w in _matrices(*shape)]
    product(*weights[0])
    return peers.graph_seconds(product, weights, rested_seconds)


def _speed_up(peer, shape, rows, seconds):
    return f"{theirs / seconds:.2f}" if (theirs := peer(shape, rows)) else ""


def _rows(left, right, copy, rival=None):
    for name, (n, k) in SHAPES.items():
        weight = operand(_matrices(n, k)[0], right).nbytes
        for m, t in zip(ROW_COUNTS, ours(left, right, (n, k), ROW_COUNTS), strict=True):
            yield {
                "case": f"{name_of(left)} x {name_of(right)}, {name}, M = {m}",
                "us": f"{t * 1e6:.1f}",
                "weights, of copy": f"{weight / t / copy:.0%}" if m <= 64 else "",
                "TFLOPS": f"{2e-12 * m * n * k / t:.0f}" if m > 64 else "",
                "times bfloat16": _speed_up(bfloat16, (n, k), m, t),
                "times DeepGEMM": _speed_up(rival, (n, k), m, t) if rival else "",
            }


def eight_bits(copy):
    for pair in PAIRS:
        yield from _rows(*pair, copy, deepgemm if pair == PAIRS[0] else None)


def decoded(copy):
    for pair in DECODED:
        yield from _rows(*pair, copy)


def models(left, right, row_counts):
    for name, shape in MODELS.items():
        for m, t in zip(row_counts, ours(left, right, shape, row_counts), strict=True):
            yield {
                "case": f"{name}, {shape[0]} x {shape[1]}, M = {m}",
                "us": f"{t * 1e6:.1f}",
                "times bfloat16": _speed_up(bfloat16, shape, m, t),
                "times DeepGEMM": _speed_up(deepgemm, shape, m, t) if left else "",
            }


class _AsOlder(Cuda):
    """This GPU, running PTX for an older one within that one's shared memory."""

    def compile(self, code, kernel):
        module = cupy.cuda.Module()
        module.load(nvrtc.compile_source(code, f"compute_{self.gpu.arch}")[0])
        return module.get_function(kernel.name)


@cache
def older_backend(arch):
    own = _backends.cuda_backend(0).gpu
    return _AsOlder(0, own._replace(arch=arch, shared_bytes=OLDER_SHARED_KB[arch] * 1024, largest_cluster=1))


def older_row(arch, left, right):
    """Microseconds on shape B and, in brackets, on A and C: their geometric mean, scaled to the size of B."""
    with mock.patch.dict(_backends._CUDA, {0: older_backend(arch)}):
        times = {name: [*ours(left, right, shape, OLDER_ROW_COUNTS)] for name, shape in SHAPES.items()}
    row = {"case": f"{name_of(left)} x {name_of(right)}, for {arch / 10}"}
    for index, rows in enumerate(OLDER_ROW_COUNTS):
        scaled = [times[name][index] * prod(SHAPES["B"]) / prod(SHAPES[name]) for name in "AC"]
        row[f"M = {rows}"] = f"{times['B'][index] * 1e6:.1f} ({statistics.geometric_mean(scaled) * 1e6:.1f})"
    return row


def older_gpus():
    return (older_row(arch, *pair) for arch in OLDER_SHARED_KB for pair in OLDER_PAIRS)


def from_jax():
    """Eight layers to a program, each with its own input, so that each casts it."""
    import jax

    n, k = SHAPES["B"]
    plain = [jax_calls.to_jax(w) for w in _matrices(n, k)] * 2
    quantized = [cuquant.quantize(w, "fp8_block") for w in plain]
    layers = [(lambda x, w: x @ w.T, plain), (lambda x, w: cuquant.quantize(x) @ w.T, quantized)]
    for m in 16, 4096:
        xs, times = [jax_calls.to_jax(x) + i for i, x in enumerate(_matrices(m, k)[:4] * 2)], []
        for layer, weights in layers:
            program = jax.jit(lambda xs, ws, layer=layer: [*map(layer, xs, ws)])
            times.append(jax_calls.seconds(program, xs, weights, calls=24 if m == 16 else 2) / len(xs))
        yield {
            "case": f"B, M = {m}",
            "x @ w.T in bfloat16, us": f"{times[0] * 1e6:.1f}",
            "quantize(x) @ w.T, us": f"{times[1] * 1e6:.1f}",
            "times as fast": f"{times[0] / times[1]:.2f}",
        }
