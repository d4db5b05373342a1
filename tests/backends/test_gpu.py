"""What only a real GPU shows: threads, caches, huge arrays and CuPy's float8."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuquant
from cuquant import dequantize, quantize, to_numpy
from cuquant._formats.schemes import SCHEMES
from cuquant.testing import assert_close

from ..support.checks import BF16, TRANSFORMS, assert_same_bits, assert_same_quantized, normal
from ..support.targets import GpuTarget


def test_a_gpu_that_is_newer_than_nvrtc(cupy):
    from cuquant._backends.cuda import Cuda

    gpu, x = cuquant._backends.cuda_backend(0).gpu, normal((4, 256))
    with GpuTarget(Cuda(0, gpu._replace(arch=gpu.arch + 4)), cupy.ndarray).active() as target:
        assert_same_quantized(quantize(x), quantize(target.put(x)))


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
