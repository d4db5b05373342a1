"""Device time of a call, and the copy that it is measured against."""

import statistics
import time
from functools import cache
from pathlib import Path

import cupy

from cuquant._backends import backend_of, driver, graphs
from cuquant._launch import Plan, reads, writes
from cuquant._launch.source import KERNELS, source

LARGE = 2**27  # elements: several times the L2 cache
_POOL = 5 * LARGE  # holds the largest input


@cache
def pool(dtype):
    return cupy.random.default_rng(0).standard_normal(_POOL, "float32").astype(dtype)


def inputs(rows, width, dtype):
    """Arrays to take in turn, so that a call does not find its input in the cache."""
    size = rows * width
    step = -(-size // 256) * 256
    starts = [i % (_POOL // step) * step for i in range(max(4, min(2 * LARGE // step, 64)))]
    return [pool(dtype)[start : start + size].reshape(rows, width) for start in starts]


def release(empty_pool=None):
    """Give a pool's spare memory back. For about 2 ms a GB after that, kernels run 14% slower."""
    graphs.release()
    before, _ = cupy.cuda.runtime.memGetInfo()
    (empty_pool or cupy.get_default_memory_pool().free_all_blocks)()
    after, _ = cupy.cuda.runtime.memGetInfo()
    time.sleep(max(after - before, 0) * 5e-12)


def replay_seconds(replay, calls, stream):
    """The median time of one call, over replays of a graph that makes `calls`."""
    events = [cupy.cuda.Event() for _ in range(12)]
    for event in events:
        replay()
        event.record(stream)
    stream.synchronize()
    return statistics.median(map(cupy.cuda.get_elapsed_time, events[2:], events[3:])) / 1e3 / calls


@cache
def stream():
    return cupy.cuda.Stream()


def seconds(call, arguments, timer=replay_seconds):
    with stream():
        call(arguments[0])
        # The results are kept, so that each call has an output of its own.
        graph, results = graphs.capture(lambda: [call(argument) for argument in arguments])
        return timer(graph.launch, len(results), stream())


def copy_bytes_per_second():
    sources = inputs(1, LARGE, "float16")
    size, backend = sources[0].nbytes, backend_of(sources[0], "x")
    plan = Plan(backend.gpu, 2)
    arguments = {"from": reads(0), "to": writes(1), "vectors": size // 16}
    plan.launch("copy", {}, arguments, ctas=size // 16 // 256, threads=256)
    (launch,) = plan.launches
    function = backend.compile(source(launch.kernel, [Path(__file__).parent, KERNELS]), launch.kernel)
    run = driver.launcher(function.ptr, launch, backend.device, backend.gpu.arch >= 90)

    def copy(x):
        y = cupy.empty_like(x)
        run([x.data.ptr, y.data.ptr], cupy.cuda.get_current_stream())
        return y

    assert (copy(sources[0]) == sources[0]).all()
    return 2 * size / seconds(copy, sources)
