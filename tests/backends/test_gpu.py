"""What only a real GPU shows: streams, graphs, threads, caches, huge arrays and CuPy's float8."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuquant
from cuquant import dequantize, quantize, to_numpy
from cuquant._formats.schemes import SCHEMES
from cuquant.testing import assert_close, assert_equal

from ..support.checks import BF16, TRANSFORMS, assert_same_bits, assert_same_quantized, normal
from ..support.targets import GpuTarget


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


def test_a_gpu_that_is_newer_than_nvrtc(cupy):
    from cuquant._backends.cuda import Cuda

    gpu, x = cuquant._backends.cuda_backend(0).gpu, normal((4, 256))
    with GpuTarget(Cuda(0, gpu._replace(arch=gpu.arch + 4)), cupy.ndarray).active() as target:
        assert_same_quantized(quantize(x), quantize(target.put(x)))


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


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dead_rows_are_not_read(cupy, scheme):
    """All but the first row lie gigabytes beyond the allocation, where a read would fault."""
    x, counts = normal((3, 1, 512)), cupy.asarray([1, 0, 1])
    memory = cupy.asarray(x)
    phantom = cupy.lib.stride_tricks.as_strided(memory, (3, 64, 512), (1024, 1 << 38, 2))
    y = dequantize(quantize(phantom, scheme, masked_m=counts))
    assert_same_bits(dequantize(quantize(x, scheme, masked_m=counts.get())), y[:, :1])


def test_more_than_65535_experts(cupy):
    x, counts = normal((70_000, 2, 16)), np.arange(70_000) % 3
    y = dequantize(quantize(cupy.asarray(x), masked_m=cupy.asarray(counts)))
    assert_same_bits(dequantize(quantize(x, masked_m=counts)), y)


def test_a_second_device(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    x = normal((64, 256))
    with cupy.cuda.Device(1):
        there = cupy.asarray(x)
    q = quantize(there)
    assert (q.codes.device.id, cupy.cuda.Device().id) == (1, 0)
    assert_same_quantized(quantize(x), q)
    with pytest.raises(ValueError, match=r"GPU 0.*GPU 1"):
        quantize(cupy.asarray(x), out=q)


def test_first_calls_from_several_threads(cupy):
    x, scheme = normal((48, 2064), np.float16), cuquant.Scheme("e5m2", (16, 64))
    on_device = cupy.asarray(x)
    with ThreadPoolExecutor(8) as pool:
        for q in pool.map(lambda _: quantize(on_device, scheme), range(64)):
            assert_same_quantized(quantize(x, scheme), q)
    out = quantize(cupy.zeros_like(on_device), scheme)
    quantize(cupy.zeros_like(on_device), scheme, out=out)
    with ThreadPoolExecutor(1) as pool:  # a thread whose first CUDA call is the launch
        assert_same_quantized(quantize(x, scheme), pool.submit(quantize, on_device, scheme, out=out).result())


def test_a_threads_first_cuda_call_may_complete_a_tensor_map(cupy):
    a = quantize(cupy.asarray(normal((16, 256), np.float16)))
    b = a.T
    expected = a @ b
    out = cuquant.matmul(a, b, out=cupy.empty_like(expected))
    out.fill(0)
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(cuquant.matmul, a, b, out=out).result() == expected).all()


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_threads_that_make_the_very_first_calls(cupy, tmp_path, scheme):
    setup = f"""from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(8).map(lambda _: cuquant.dequantize(cuquant.quantize(x, "{scheme}")), range(8)))"""
    assert start_process(tmp_path, setup).communicate()[0] == "4.0\n"


def start_process(cache, setup=""):
    code = f"""import cupy, cuquant, numpy, os, shutil
x = cupy.asarray(numpy.full((4, 128), 448, "f4"))
{setup}
print(cuquant.quantize(x).scales.get().sum())"""
    environment = os.environ | {"CUPY_CACHE_DIR": str(cache)}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True)


def test_processes_share_the_disk_cache(cupy, tmp_path):
    assert [p.communicate()[0] for p in [start_process(tmp_path) for _ in range(4)]] == ["4.0\n"] * 4
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.cubin")}
    assert start_process(tmp_path).communicate()[0] == "4.0\n"
    assert written
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.cubin")}


def test_a_cache_that_cannot_be_written(cupy, tmp_path):
    # A file in the folder's place stops root too.
    setup = "cache = os.environ['CUPY_CACHE_DIR']; shutil.rmtree(cache, True); open(cache, 'w').close()"
    assert start_process(tmp_path / "cache", setup).communicate()[0] == "4.0\n"


def test_only_the_outputs_are_allocated(cupy):
    x, sizes = cupy.asarray(normal((256, 4096))), []
    q = quantize(x)

    def allocate(size):
        sizes.append(size)
        return cupy.get_default_memory_pool().malloc(size)

    with cupy.cuda.using_allocator(allocate):
        results = [quantize(x, scheme) for scheme in ("fp8", "fp8_block", "fp8_row")]
        arrays = [array for r in results for array in (r.codes, r.scales)]
        arrays += [dequantize(q), cuquant.hadamard_transform(x)]
        quantize(x, out=q)
    assert sizes == [array.nbytes for array in arrays]


@pytest.fixture
def huge(cupy):
    """More than 2^31 elements: 257 rows over and over, so that a wrapped index lands on other values."""
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.Device().mem_info[0] < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    rows = normal((257, 4096))
    x = cupy.asarray(rows.view(np.uint16))[cupy.arange(524289) % 257].view(BF16)
    yield x
    del x
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("scheme", [*SCHEMES, cuquant.Scheme(block=(128, 1))], ids=str)
def test_casts_of_more_than_2_to_the_31_elements(huge, scheme):
    huge[-1, -1] = 1000
    q = quantize(huge, scheme)
    y = dequantize(q)
    for rows in slice(0, 256), slice(2**18 - 128, 2**18 + 128), slice(2**19 - 256, None):
        largest = {"fp8_tensor": 448, "nvfp4": 2688}.get(scheme)
        given = {"tensor_scale": np.float32(1000) * np.float32(1 / largest)} if largest else {}
        ref = quantize(to_numpy(huge[rows]), scheme, **given)
        assert_same_bits(ref.codes, q.codes[rows])
        assert_same_bits(dequantize(ref), y[rows])


@pytest.mark.parametrize(("order", "width"), [(1, 4096), (1, 4095), (28, 3584)])
def test_transforms_of_more_than_2_to_the_31_elements(huge, order, width):
    y = TRANSFORMS[order](huge[:, :width])
    assert_close(TRANSFORMS[order](to_numpy(huge[-257:, :width])), y[-257:])
    assert (y[257:].view(np.uint16) == y[:-257].view(np.uint16)).all()


@pytest.mark.parametrize(("block", "width"), [(128, 4096), (3584, 3584), (2880, 2880)])
def test_rotations_of_more_than_2_to_the_31_elements(huge, block, width):
    rotation = cuquant.Rotation(block, 1)
    for function in cuquant.rotate, lambda x, rotation: cuquant.fake_quantize(x, rotation=rotation):
        y = function(huge[:, :width], rotation)
        assert_close(function(to_numpy(huge[-257:, :width]), rotation), y[-257:])
        assert (y[257:].view(np.uint16) == y[:-257].view(np.uint16)).all()
        del y


@pytest.mark.parametrize(
    ("order", "width"), [(1, 128), (1, 8192), (1, 32768), (12, 768), (28, 28672), (40, 40960)]
)
def test_transforms_of_many_rows_do_not_race(cupy, order, width):
    rows = normal((3, width))
    y = TRANSFORMS[order](cupy.asarray(rows.view(np.uint16))[cupy.arange(8196) % 3].view(BF16))
    assert_close(TRANSFORMS[order](rows), y[:3])
    assert (y[3:].view(np.uint16) == y[:-3].view(np.uint16)).all()


@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_row", cuquant.Scheme(block=(None, 1))], ids=str)
def test_more_than_65535_batches(cupy, scheme):
    x = normal((70_000, 2, 16))
    assert_same_quantized(quantize(x, scheme), quantize(cupy.asarray(x), scheme))


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_float8_codes_behave_as_arrays(cupy, element):
    x, scheme = normal((6, 40)), cuquant.Scheme(element)
    ref, codes = quantize(x, scheme).codes, quantize(cupy.asarray(x), scheme).codes
    for change in [
        lambda a: a[1:4, ::3],
        lambda a: a[[4, 0]],
        lambda a: a.T,
        lambda a: a.T.copy(),
        lambda a: a.T.reshape(-1),
        lambda a: a.T.ravel(),
        lambda a: a.T.astype(np.float32),
        lambda a: a.astype(BF16),
        lambda a: a.astype(a.dtype),
        lambda a: a.view(np.uint8),
        lambda a: a.view(),
        copy.deepcopy,
        lambda a: pickle.loads(pickle.dumps(a)),
    ]:
        assert_same_bits(change(ref), change(codes).get())
        assert_same_bits(change(ref), change(codes))
    assert repr(codes) == repr(ref)
    assert type(codes.view(np.uint8)) is cupy.ndarray
    codes[0], ref[0] = codes[1], ref[1]
    assert_same_bits(ref, codes)
