"""The same calls from JAX, under jit. Timed from the host, with many calls in flight."""

import statistics
import time
from functools import partial, reduce

import cupy

import cuquant

from . import cases, timing
from .cases import BF16

_CHAIN = 64


def seconds(function, *arguments, calls=30, wait=None):
    """The time that one more call adds, which leaves out starting and waiting."""
    import jax

    def total(count):
        start = time.perf_counter()
        for _ in range(count):
            result = function(*arguments)
        (wait or jax.block_until_ready)(result)
        return time.perf_counter() - start

    total(1)
    return (min(total(calls + 2) for _ in range(5)) - min(total(2) for _ in range(5))) / calls


def to_jax(value):
    import jax.numpy as jnp

    if isinstance(value, cuquant.Quantized):
        return value.to(jnp)
    return jnp.from_dlpack(value.view("int16")).view(value.dtype).block_until_ready()


def _each(call, arguments):
    return [*map(call, arguments)]


def large(copy):
    """Eight calls to a program, as a model has many. CuPy makes the same calls, and is timed alike."""
    import jax

    chosen = {case.name: case for group in (cases.casts, cases.serving, cases.transforms) for case in group()}
    names = ["FP8 1 x 128", "FP8 128 x 1", "FP8 128 x 128", "FP8 row", "FP8 tensor", "dequantize 1 x 128"]
    for name in [*names, "FP8 1 x 128, row, SiLU", "Hadamard 128", "Hadamard 4096", "Hadamard 7168 (28n)"]:
        case = chosen[name]
        timing.release()
        ours = [
            case.prepare(x.copy())
            for x in timing.inputs(max(timing.LARGE // case.width, 16384), case.width, BF16) * 2
        ][:8]
        theirs, expected = [to_jax(argument) for argument in ours], case.call(ours[0])
        eager = partial(_each, case.call)
        program = jax.jit(eager)
        got = cases.arrays_of(program(theirs)[0])[0]
        cases.assert_equal(cases.arrays_of(expected)[0][-256:], got[-256:])
        moved = case.bytes_moved(ours[0], expected)
        timers = {
            "CuPy": partial(seconds, eager, ours, calls=24, wait=lambda _: cupy.cuda.Device().synchronize()),
            "JAX": partial(seconds, program, theirs, calls=24),
        }
        rounds = [
            [timer() / len(ours) for timer in timers.values()] for _ in range(3)
        ]  # in turn, as clocks drift
        times = dict(zip(timers, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        shares = {library: f"{moved / t / copy:.1%}" for library, t in times.items()}
        yield {"operation": name} | shares | {"JAX over CuPy, time": f"{times['JAX'] / times['CuPy']:.3f}"}


def chains():
    """XLA overlaps the launches of its own kernels, which its target for custom PTX cannot ask for."""
    import jax

    def chained(step, count=_CHAIN, **options):
        return jax.jit(lambda x: reduce(lambda x, _: step(x), range(count), x), compiler_options=options)

    def native(x):
        return jax.lax.optimization_barrier(x + 1)

    programs = {
        "XLA's x + 1": chained(native),
        "XLA's x + 1, without overlapped launches": chained(native, xla_gpu_enable_pdl=False),
        "hadamard_transform": chained(partial(cuquant.hadamard_transform, scale=1 / 16)),
        "quantize and dequantize in turn": chained(cuquant.fake_quantize, _CHAIN // 2),
    }
    x = to_jax(timing.inputs(4, 256, BF16)[0])
    times = {name: seconds(program, x, calls=200) for name, program in programs.items()}
    for name, t in times.items():
        yield {
            "operation": name,
            "us": f"{t * 1e6:.0f}",
            "times XLA's": f"{t / next(iter(times.values())):.2f}",
        }
