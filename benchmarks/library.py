"""Products by the platform's library, as compute capability 10.x takes them. Any GPU is forced to do so."""

import statistics
import time
from unittest import mock

import cuquant
from cuquant import _backends
from cuquant._backends.cuda import Cuda

from . import jax_calls, products, timing
from .cases import BF16

PAIRS = [(None, "int4"), ("fp8", "fp8_block")]
ROW_COUNTS = [256, 1024, 4096]
SHAPE = products.SHAPES["B"]
_JAX_LAYERS = 4  # in one program
_REST = 0.1  # seconds, so that no sample starts at the card's power limit


def _row(left, right, rows, seconds, plain_seconds):
    return {
        "case": f"{products.name_of(left)} x {right}, B, M = {rows}",
        "us": f"{seconds * 1e6:.1f}",
        "times bfloat16": f"{plain_seconds / seconds:.2f}" if plain_seconds else "",
    }


def through_cupy():
    """Beside cuBLAS through torch. There are no rows if cuBLAS is not installed."""
    forced = Cuda(0, _backends.cuda_backend(0).gpu._replace(prefers_library=True))
    if not forced.gpu.prefers_library:
        return []
    with mock.patch.dict(_backends._CUDA, {0: forced}):
        return [
            _row(*pair, rows, seconds, products.bfloat16(SHAPE, rows))
            for pair in PAIRS
            for rows, seconds in zip(ROW_COUNTS, products.ours(*pair, SHAPE, ROW_COUNTS), strict=True)
        ]


def through_jax():
    """Beside XLA's dot of the plain operands."""
    import jax

    from cuquant._backends.xla import calls

    def layer_seconds(xs, weights):
        program = jax.jit(lambda xs, weights: [x @ w.T for x, w in zip(xs, weights, strict=True)])

        def total(count):
            time.sleep(_REST)
            start = time.perf_counter()
            jax.block_until_ready([program(xs, weights) for _ in range(count)])
            return time.perf_counter() - start

        total(2)
        # What a second call adds leaves out starting and waiting.
        return statistics.median(total(2) - total(1) for _ in range(5)) / _JAX_LAYERS

    def quantized(arrays, scheme):
        return [cuquant.quantize(x, scheme) if scheme else x for x in arrays]

    rows, gpu = ROW_COUNTS[-1], calls.gpu()._replace(prefers_library=True)
    xs, weights = (
        [jax_calls.to_jax(x) for x in timing.inputs(*shape, BF16)[:_JAX_LAYERS]]
        for shape in ((rows, SHAPE[1]), SHAPE)
    )
    plain_seconds = layer_seconds(xs, weights)
    with mock.patch.object(calls, "gpu", return_value=gpu):
        return [
            _row(
                left,
                right,
                rows,
                layer_seconds(quantized(xs, left), quantized(weights, right)),
                plain_seconds,
            )
            for left, right in PAIRS
        ]
