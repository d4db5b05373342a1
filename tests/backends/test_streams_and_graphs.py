"""The order of work on a real GPU's streams, and what a CUDA graph replays and keeps alive."""

import gc
import time

import numpy as np
import pytest

import cuquant
from cuquant import dequantize, quantize, to_numpy
from cuquant._formats.schemes import SCHEMES
from cuquant.testing import assert_equal

from ..support.checks import assert_same_bits, assert_same_quantized, normal


def chain(x):
    """Each kernel reads what the one before it has just written."""
    for scheme in SCHEMES:
        x = dequantize(quantize(x, scheme))
    return x


def test_work_follows_the_current_stream(cupy):
    x = normal((512, 1024))
    source = cupy.asarray(x)
    chain(source)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        late = cupy.zeros_like(source)
        chain(late)
        busy = cupy.zeros(2**28, np.float32)
        for _ in range(200):
            busy += 1
        late[...] = source
        y = chain(late)
        assert not stream.done  # so nothing synchronised
        assert_same_bits(chain(x), y)


def test_a_graph_replays_on_new_input(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(normal((512, 1024)))
        chain(x)
        stream.begin_capture()
        y = chain(x)
        graph = stream.end_capture()
        for seed in 1, 2:
            x.set(normal(x.shape, seed=seed))
            graph.launch()
            assert_same_bits(chain(normal(x.shape, seed=seed)), y)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: quantize(x, "fp8_tensor"),
        lambda x: cuquant.per_custom_dims_cast_to_fp8(x, [1]),
        lambda x: dequantize(quantize(x)),
        lambda x: quantize(x, "mxfp8")[:, 1:].with_layout("swizzled"),
    ],
)
def test_a_graph_keeps_its_temporaries_and_results(cupy, call):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(normal((4, 8, 1024)))  # more than a tile, so in two passes
        call(x)
        stream.begin_capture()
        call(x)
        graph = stream.end_capture()
        bystanders = [cupy.zeros(size, np.uint8) for size in (4, 1024, 2**15, 2**16) * 16]
        graph.launch()
        assert_equal(0, cupy.concatenate(bystanders))


def test_a_graph_reuses_its_own_memory_and_owns_what_cupy_allocates(cupy):
    from cuquant._backends import graphs

    def work():
        y = x
        for _ in range(16):
            y = cuquant.rotate(y) * 2
        return y

    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(normal((64, 1024), np.float32))
        expected, before = work().get(), cupy.get_default_memory_pool().used_bytes()
        graph, y = graphs.capture(work)
        assert cupy.get_default_memory_pool().used_bytes() - before <= 3 * x.nbytes
        bystanders = [cupy.zeros_like(x) for _ in range(8)]
        graph.launch()
        assert_same_bits(expected, y)
        assert_equal(0, cupy.concatenate(bystanders))


_WAIT = r"""extern "C" __global__ void wait(volatile int* go) {
  for (long long start = clock64(); !*go && clock64() - start < 60000000000;) {}
}"""


def test_a_queued_launch_keeps_its_constants(cupy):
    x = cupy.asarray(normal((4, 1024)))
    want = to_numpy(cuquant.rotate(x, cuquant.Rotation(seed=1)))
    blocked, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    memory = cupy.cuda.alloc_pinned_memory(4)
    (go := np.frombuffer(memory, np.int32, 1))[0] = 0
    with blocked:
        cupy.RawKernel(_WAIT, "wait")((1,), (1,), (np.uint64(memory.ptr),))
        y = cuquant.rotate(x, cuquant.Rotation(seed=1))
    with other:
        used = []
        for seed in range(2, 8500):
            cuquant.rotate(x, cuquant.Rotation(seed=seed))
            used.append(cupy.get_default_memory_pool().used_bytes())
    assert not blocked.done
    go[0] = 1
    blocked.synchronize()
    assert_same_bits(want, y)
    assert used[-1] <= used[4300]


def test_a_graph_keeps_its_constants_and_scratch_only_while_it_lives(cupy):
    from cuquant._backends import graphs

    x, rotation = cupy.asarray(normal((64, 1024))), cuquant.Rotation(seed=1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        want = to_numpy(cuquant.fake_quantize(x, "nvfp4", rotation=rotation))
        stream.begin_capture()
        y = cuquant.fake_quantize(x, "nvfp4", rotation=rotation)
        graph = stream.end_capture()
        backend = cuquant._backends.cuda_backend(0)
        backend._program.cache_clear()
        backend._tables.cache_clear()
        graphs.release()
        bystanders = [cupy.full(size, 7, np.uint8) for size in (128, 4096, 2**15) * 16]
        graph.launch()
        assert_same_bits(want, y)
        assert_equal(7, cupy.concatenate(bystanders))
        kept = len(graphs._memories)
        del graph
        for _ in range(100):  # the driver lets go on a thread of its own
            time.sleep(0.01)
            graphs.release()
            if len(graphs._memories) < kept:
                break
        assert len(graphs._memories) < kept


def test_a_graphs_memory_comes_back_once_the_graph_and_its_results_are_gone(cupy):
    from cuquant._backends import graphs

    def used_after_release(at_most):
        for _ in range(100):  # the driver lets go on a thread of its own
            gc.collect()
            if (used := cupy.get_default_memory_pool().used_bytes()) <= at_most:
                break
            time.sleep(0.01)
        return used

    def work():
        quantize(x)  # which is dropped, so that the next result is split off its block
        return quantize(x[:8])

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.asarray(normal((4096, 1024)))
        expected = work().to(np)
        before = used_after_release(np.inf)
        graph, result = graphs.capture(work)
        graph.launch()
        stream.synchronize()
        del graph
        assert used_after_release(before) > before
        assert_same_quantized(expected, result)
        del result
        assert used_after_release(before) <= before


def test_a_graph_follows_a_changed_mask(cupy):
    x, options = normal((40, 64, 1024)), {"layout": "column"}
    with cupy.cuda.Stream(non_blocking=True) as stream:
        on_device, counts = cupy.asarray(x), cupy.zeros(40, np.int32)
        dequantize(quantize(on_device, masked_m=counts, **options))
        stream.begin_capture()
        y = dequantize(_kept := quantize(on_device, masked_m=counts, **options))
        graph = stream.end_capture()
        for seed in 1, 2:
            counts.set(np.random.default_rng(seed).integers(0, 65, 40, np.int32))
            graph.launch()
            assert_same_bits(dequantize(quantize(x, masked_m=counts.get())), y)
