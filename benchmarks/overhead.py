"""What a call costs the host: when warm, and the first time."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import cupy

import cuquant

from . import timing
from .cases import BF16

_FIRST_CALL = """
import time, cupy, cuquant, ml_dtypes, numpy
x = cupy.asarray(numpy.ones((16, {width}), ml_dtypes.bfloat16))
input("ready\\n")
start = time.perf_counter()
cuquant.{call}
cupy.cuda.Device().synchronize()
input(f"{{time.perf_counter() - start}}\\n")
"""


def _microseconds(call):
    times = []
    for _ in range(10):
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(400):
            call()
        times.append((time.perf_counter() - start) / 400)
    return min(times) * 1e6


def warm_calls():
    x = timing.inputs(16, 1024, BF16)[0]
    calls = {"CuPy's a + 1": partial(x.astype("float32").__add__, 1)}
    for name in "fp8", "fp8_block", "fp8_row", "fp8_tensor":
        calls[f"quantize, {name}"] = partial(cuquant.quantize, x, name)
    taller = timing.inputs(64, 1024, BF16)[0]  # too much for one launch
    calls["quantize, fp8_tensor, 64 rows"] = partial(cuquant.quantize, taller, "fp8_tensor")
    calls["quantize, fp8, with out="] = partial(cuquant.quantize, x, out=cuquant.quantize(x))
    calls["dequantize"] = partial(cuquant.dequantize, cuquant.quantize(x))
    calls["per_token_group_quant_8bit"] = partial(cuquant.per_token_group_quant_8bit, x, 128)
    for function in cuquant.per_token_cast_to_fp8, cuquant.hadamard_transform:
        calls[function.__name__] = partial(function, x)
    cache = cuquant.quantize(x.reshape(1, 16, 8, 128), "fp8_row")
    calls["attention"] = partial(cuquant.attention, x[:1].reshape(1, 1, 8, 128), cache, cache)
    times = {name: _microseconds(call) for name, call in calls.items()}
    base = times["CuPy's a + 1"]
    return [{"call": name, "us": f"{t:.1f}", "times a + 1": f"{t / base:.2f}"} for name, t in times.items()]


def _first_seconds(calls, caches):
    """Each in a process of its own. They start together, which is quicker, and are timed one at a time."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", _FIRST_CALL.format(call=call, width=width)],
            # The driver keeps a cache of its own, which NVRTC uses too.
            env=os.environ | {"CUPY_CACHE_DIR": f"{caches}/{i}", "CUDA_CACHE_DISABLE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for i, (call, width) in enumerate(calls)
    ]
    for process in processes:
        process.stdout.readline()
    times = []
    for process in processes:
        print(file=process.stdin, flush=True)
        times.append(float(process.stdout.readline()))
    for process in processes:
        print(file=process.stdin, flush=True)
    for process in processes:
        process.communicate()
    return times


def first_calls():
    calls = [
        ("quantize(x)", 7168),
        ("quantize(x, 'fp8_tensor')", 7168),
        ("hadamard_transform(x)", 4096),
        ("hadamard_transform_28n(x)", 28672),
        ("hadamard_transform_40n(x)", 40960),
        ("hadamard_transform(x)", 4095),
        *(("rotate(x, cuquant.Rotation(seed=0))", width) for width in (11008, 18944, 29568, 53248)),
        *(("quantize(x, rotation=cuquant.Rotation(seed=0))", width) for width in (14336, 18944, 29568)),
        ("quantize(x, 'nvfp4', rotation=cuquant.Rotation(seed=0), stochastic_seed=1)", 14336),
        (
            "quantize(x[None], 'nvfp4', rotation=cuquant.Rotation(seed=0), stochastic_seed=1, "
            "layout='swizzled', activation='silu_and_mul', masked_m=cupy.asarray([9]))",
            2 * 14336,
        ),
    ]
    with tempfile.TemporaryDirectory() as caches:
        times = [_first_seconds(calls, caches) for _ in range(2)]
    for (call, width), cold, cached in zip(calls, *times, strict=True):
        yield {
            "call": f"`{call}`",
            "width": width,
            "empty cache, s": f"{cold:.2f}",
            "new process, s": f"{cached:.2f}",
        }
