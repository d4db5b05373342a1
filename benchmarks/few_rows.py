"""Products of few rows, as a model runs them to generate: one after another, each with other weights."""

import statistics
from itertools import cycle, islice

import cupy

import cuquant
from cuquant import matmul
from cuquant.testing import assert_close

from . import products, timing
from .cases import BF16
from .products import INT4_IN_32S, name_of, operand, values

# Weights, as (out, in). The first four are a layer of Llama-3-8B.
SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
SHAPES += [(4096, 7168), (7168, 16384), (5120, 13824), (18944, 3584)]
LAYER = SHAPES[:4]
# Twenty more of about that size.
OTHER_SHAPES = {
    "Llama-2-7B": [(12288, 4096), (22016, 4096), (4096, 11008)],
    "Llama-3-70B": [(10240, 8192), (8192, 8192)],
    "Qwen2.5-7B": [(4608, 3584), (3584, 18944)],
    "Qwen3-14B": [(7168, 5120), (5120, 5120), (5120, 17408)],
    "Qwen3-32B": [(10240, 5120), (5120, 8192)],
    "Gemma-2-9B": [(8192, 3584), (28672, 3584), (3584, 14336)],
    "Phi-3-mini": [(9216, 3072), (16384, 3072), (3072, 8192)],
    "DeepSeek-V3": [(24576, 1536), (18432, 7168)],
}
_OTHERS = [shape for shapes in OTHER_SHAPES.values() for shape in shapes]
SMALL_SHAPES = {
    "SmolLM2-135M": [(960, 576), (576, 576), (3072, 576), (576, 1536)],
    "Qwen2.5-0.5B": [(1152, 896), (896, 896), (9728, 896), (896, 4864)],
    "Llama-3.2-1B": [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)],
}
# The activations' scheme, the weights', whether those are frozen, and the counts of rows.
CASES = [
    (None, "int4", True, [1, 8, 16, 32]),
    (None, "int4", False, [1, 8, 16]),
    ("fp8", "fp8_block", True, [1, 8, 16]),
    (None, "fp8_block", True, [1, 8, 16]),
    *((None, scheme, True, [1, 8, 16]) for scheme in ("uint4", INT4_IN_32S, "mxfp4", "nvfp4")),
    (None, None, False, [1, 8]),
]
_CALLS = 48  # in a graph, so that its start counts for little
_FRESH_BYTES = 2**28  # weights take turns until they have so many, which no L2 cache holds


def weights_of(shape, scheme, frozen, least_bytes=_FRESH_BYTES):
    """Equal weights in different memory, transposed."""
    source = timing.inputs(*shape, BF16)[0]
    weights = []
    while len(weights) < _CALLS and sum(w.nbytes for w in weights) < least_bytes:
        w = cuquant.quantize(source, scheme) if scheme else source.copy()
        weights.append(w.freeze().T if frozen else w.T)
    return weights


def _activations(rows, width, scheme):
    return operand(timing.inputs(rows, width, BF16)[-1], scheme)


def _measure(left, right, frozen, shape, row_counts):
    """Give the seconds for each count of rows, after checking the result, and the weights' bytes."""
    weights, times = weights_of(shape, right, frozen), []
    for rows in row_counts:
        a, last = _activations(rows, shape[1], left), (shape[0] - 1) // 128 * 128
        assert_close(values(a) @ values(weights[0][:, last:]), matmul(a, weights[0])[:, last:], verbose=False)
        times.append(timing.seconds(lambda w, a=a: matmul(a, w), [*islice(cycle(weights), _CALLS)]))
    return times, weights[0].nbytes


def _case(left, right, frozen):
    return f"{name_of(left)} x {'frozen ' * frozen}{name_of(right)}"


def compile_for(left, right, frozen, row_counts):
    """In a worker process, so that the kernels compile side by side. Timing finds them in CuPy's cache."""
    for shape in SHAPES + _OTHERS:
        w = operand(cupy.zeros(shape, BF16), right)
        for rows in row_counts:
            matmul(operand(cupy.zeros((rows, shape[1]), BF16), left), (w.freeze() if frozen else w).T)


def rows(copy):
    for left, right, frozen, row_counts in CASES:
        main, other = (
            [_measure(left, right, frozen, shape, row_counts) for shape in shapes]
            for shapes in (SHAPES, _OTHERS)
        )
        for i, count in enumerate(row_counts):
            share, other_share = (
                statistics.geometric_mean(size / times[i] / copy for times, size in measured)
                for measured in (main, other)
            )
            micros = [times[i] * 1e6 for times, _ in main]
            yield {
                "case": f"{_case(left, right, frozen)}, M = {count}",
                "us": f"{statistics.geometric_mean(micros):.2f}",
                "of copy": f"{share:.0%}",
                "other layers, of copy": f"{other_share:.0%}",
                "each shape, us": " ".join(f"{each:.1f}" for each in micros),
            }


def chains(copy):
    """The four products of a layer, in turn, for 32 layers."""
    for left, right, frozen in (
        (None, "int4", True),
        ("fp8", "fp8_block", True),
        (None, "fp8_block", True),
        (None, None, False),
    ):
        stacks = [weights_of(shape, right, frozen, _FRESH_BYTES // 2) for shape in LAYER]
        layers = [*islice(zip(*map(cycle, stacks), strict=True), 32)]
        limit = sum(w.nbytes for w in layers[0]) / copy
        row = {"case": _case(left, right, frozen), "at the speed of copy, us": f"{limit * 1e6:.1f}"}
        for count in 1, 8, 16:
            inputs = [_activations(count, width, left) for _, width in LAYER]
            seconds = timing.seconds(lambda layer, xs=inputs: [*map(matmul, xs, layer)], layers)
            row[f"M = {count}, us"] = f"{seconds * 1e6:.1f}"
        yield row


def small_layers():
    """One row. 48 of the smallest weights fit the L2 cache, for cuBLAS as for us."""
    for model, shapes in SMALL_SHAPES.items():
        for shape in shapes:
            row = {"case": f"{model}, {shape[0]} x {shape[1]}"}
            if theirs := products.bfloat16(shape, 1):
                row["cuBLAS, us"] = f"{theirs * 1e6:.1f}"
            for scheme in None, "fp8_block", "int4", "nvfp4":
                (seconds,), _ = _measure(None, scheme, scheme is not None, shape, [1])
                row[f"{name_of(scheme)}, us"] = f"{seconds * 1e6:.1f}"
            yield row
