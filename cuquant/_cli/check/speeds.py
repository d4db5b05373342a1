"""Times a few products on the GPU, beside the same product of plain 16-bit values."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from ..._api.matmul import matmul
from ..._api.quantize import quantize
from ..._backends import cublas, cuda_backend, graphs
from ..._formats.dtypes import BFLOAT16, FLOAT16
from ..._integers import ceil_div
from ..._launch import LibraryProduct, Matrix
from ..._ops.matmul.arguments import has_mma
from ..._spec import Array

_SIDE = 8192  # of the square weight
_ROW_COUNTS = 1, 64, 2048
_PAIRS = (None, "int4"), ("fp8", "fp8_block")
_DISTINCT_ROWS = 256  # drawing more would take longer than the timing
_CACHE_FILLS = 3  # the copies of a weight fill L2 so many times, so that a call finds none of them there
_REPLAYS = 5


def table() -> list[list[str]]:
    """The headings, and then the microseconds for each pair of formats."""
    backend = cuda_backend(cupy.cuda.Device().id)
    dtype = BFLOAT16 if has_mma(backend.gpu, BFLOAT16) else FLOAT16
    values = np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, _SIDE), np.float32).astype(dtype)
    plain = cupy.asarray(np.tile(values, (_SIDE // _DISTINCT_ROWS, 1)))

    with backend.rehearsing():  # which compiles their kernels side by side
        for left, right in _PAIRS:
            for rows in _ROW_COUNTS:
                _ours(_in_scheme(plain[:rows], left), _in_scheme(plain, right))

    def times(multiply: Callable[[Any, Any], object], left: str | None, right: str | None) -> list[float]:
        weights = [_in_scheme(plain, right)]
        count = ceil_div(_CACHE_FILLS * cupy.cuda.Device().attributes["L2CacheSize"], weights[0].nbytes)
        weights += [quantize(plain, right) if right else plain.copy() for _ in range(max(count, 2) - 1)]
        activations = [_in_scheme(plain[:rows], left) for rows in _ROW_COUNTS]
        return [_microseconds(partial(multiply, a), weights) for a in activations]

    by, multiply = ("cuBLAS", _by_cublas) if cublas.is_usable() else ("cuquant", _ours)
    baseline = times(multiply, None, None)
    rows_of_table = [
        [f"{_SIDE} x {_SIDE}, microseconds", *(f"M = {rows}" for rows in _ROW_COUNTS)],
        [f"{dtype}, by {by}", *(f"{time:.1f}" for time in baseline)],
    ]
    for left, right in _PAIRS:
        pairs = zip(times(_ours, left, right), baseline, strict=True)
        cells = (f"{time:.1f} ({plain_time / time:.2f}x)" for time, plain_time in pairs)
        rows_of_table.append([f"{left or dtype} x {right}", *cells])
    return rows_of_table


def _in_scheme(x: Array, scheme: str | None) -> Any:
    return quantize(x, scheme) if scheme else x


def _ours(a: Any, weight: Any) -> Array:
    return matmul(a, weight.T)


def _by_cublas(a: Array, weight: Array) -> Array:
    arrays = a, weight, cupy.empty((len(a), len(weight)), a.dtype)
    left, right, out = (Matrix(slot, x.dtype, len(x), _SIDE, pitch=_SIDE) for slot, x in enumerate(arrays))
    multiplier = cublas.Multiplier(LibraryProduct(left, right, None, out), a.device.id)
    multiplier([x.data.ptr for x in arrays], cupy.cuda.get_current_stream())
    return arrays[-1]


def _microseconds(multiply: Callable[[Any], object], weights: list[Any]) -> float:
    """The median time of a call, in replays of a graph that takes each weight in turn."""
    cupy.cuda.Device().synchronize()  # the operands were made on another stream
    with cupy.cuda.Stream() as stream:
        multiply(weights[0])
        graph, _ = graphs.capture(lambda: [multiply(weight) for weight in weights])
        events = [cupy.cuda.Event() for _ in range(_REPLAYS + 1)]
        for event in events:
            graph.launch()
            event.record(stream)
        stream.synchronize()
    milliseconds: float = statistics.median(map(cupy.cuda.get_elapsed_time, events, events[1:]))
    return 1000 * milliseconds / len(weights)
