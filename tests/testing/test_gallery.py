"""Typical kernels give NumPy's results on the CPU and on a GPU, and a fault planted in each is caught."""

import re
from pathlib import Path

import numpy as np
import pytest

from cuquant import Quantized, quantize, testing, to_numpy
from cuquant.testing import KernelFault, assert_close, assert_equal, assert_quantized_equal

from ..support import targets
from ..support.checks import BF16, E4M3, normal

TEXT = "".join(path.read_text() for path in sorted(Path(__file__).parent.glob("gallery*.cu")))
_, *PARTS = re.split(r"^// == (\w+)\n", TEXT, flags=re.M)
SOURCES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
CASES = {}
F32, I32, RACE = np.float32, np.int32, "a race in shared memory"
GLOBAL_RACE = "a race in global memory"


def planted(right, wrong, kind, line=None):
    """The fault is at the line that has the text `line`, by default the wrong text."""
    return lambda case: CASES.setdefault(case.__name__, (case, right, wrong, kind, line or wrong))


def integers(low, high, shape, dtype=I32):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def close(want, got, tolerance=1e-5):
    assert_close(want, got, tolerance, tolerance, verbose=False)


@planted("i < n", "i <= n", "a read outside the arrays", "y[i] =")
def saxpy(run):
    x, y = normal((2, 1000), F32)
    close(3 * x + y, run((3,), (100,), F32(3), x, y.copy(), I32(1000))[2])


@planted("__syncthreads();  // before", "//", RACE, "sum +=")
def tiled_product(run):
    a, b = normal((20, 40), F32), normal((40, 35), F32)
    close(a @ b, run((3, 2), (16, 16), a, b, np.zeros((20, 35), F32), *I32([20, 35, 40]))[2])


@planted("tree[n - 1]", "tree[n]", "a write outside shared memory")
def scan(run):
    x = integers(0, 9, 256)
    assert_equal(x.cumsum() - x, run((1,), (128,), x, 0 * x, I32(256), shared_mem=1024)[1])


@planted("bins[i] = 0", "bins[i / 2 * 2] = 0", "a read of shared memory that nothing wrote", "&bins[data")
def histogram(run):
    x = integers(0, 256, 5000, np.uint8)
    assert_equal(np.bincount(x), run((4,), (96,), x, np.uint64(5000), np.zeros(256, np.uint32))[2])


@planted("< blockDim.x / 32", "<= blockDim.x / 32", "a read of shared memory that nothing wrote")
def softmax(run):
    x = normal((3, 300), F32)
    close(np.exp(x) / np.exp(x).sum(1, keepdims=True), run((3,), (128,), x, 0 * x, I32(300))[1])


@planted("partial[blockIdx.x]", "partial[blockIdx.x + 1]", "a write outside the arrays")
def last_block_sums(run):
    x = normal(150, np.float64)
    for _ in range(2):  # the counter wraps around
        close(x.sum(keepdims=True), run((5,), (32,), x, I32(150), np.zeros(5), np.zeros(1))[3], 1e-12)


@planted("int i = 4 *", "int i = 2 *", "a misaligned access", "__ldg")
def vector_relu(run):
    x = normal(1001, F32)
    assert_equal(x.clip(0), run((2,), (128,), x, 0 * x, I32(1001))[1])


@planted("k % 5 == 0", "k == 0", "a read outside shared memory", "tile[k + 1]")
def stencil(run):
    x = normal((6, 7, 11), F32)
    padded = np.pad(x, 1)
    want = sum(np.roll(padded, step, axis) for step in (1, -1) for axis in range(3))[1:-1, 1:-1, 1:-1] - 6 * x
    close(want, run((2, 2, 2), (10, 6, 6), x, 0 * x, *I32([11, 7, 6]))[1])


@planted("__syncthreads();", "__syncwarp();", RACE, "= in[")
def transpose(run):
    x = normal((37, 50), np.float16)
    assert_equal(x.T, run((2, 2), (32, 8), x, np.zeros((50, 37), np.float16), *I32([37, 50]))[1])


@planted(
    "__syncthreads();  // a", "if (other > t) __syncthreads(); else __syncwarp();  //", "only some threads"
)
def bitonic_sort(run):
    x = integers(-99, 99, 128)
    assert_equal(np.sort(x), run((1,), (128,), x.copy())[0])


@planted("__shfl_sync(active,", "__shfl_sync(1,", "a mask that lacks")
def keep_positive(run):
    x = integers(-9, 9, 300)
    _, _, kept, count = run((3,), (128,), x, I32(300), 0 * x, np.zeros(1, I32))
    assert_equal(np.sort(x[x > 0]), np.sort(kept[: count[0]]))


@planted("v[i] = ", "v[i * 99999] = ", "an index outside its array")
def layer_norm(run):
    x = normal((3, 256))
    wide = x.astype(F32)
    want = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    close(want, run((3,), (32,), x, np.zeros(x.shape, BF16))[1], 2**-8)


@planted("scales[i / 32]", "scales[i / 16]", "a write outside the arrays")
def to_fp8(run):
    x = normal((4, 256), F32)
    _, codes, scales = run((2,), (128,), x, np.zeros(x.shape, np.uint8), np.zeros((4, 2), F32))
    assert_quantized_equal(quantize(x), Quantized(codes.view(E4M3), scales, "fp8"), exact=False)


@planted("max(first + i, 0)", "first + i", "a read outside the arrays")
def convolve(run):
    x = normal(150, F32)
    want = np.convolve(np.pad(x, 2, "edge"), [1, 4, 6, 4, 1], "valid")
    close(want, run((3,), (64,), x, 0 * x, I32(150), shared_mem=68 * 4)[1])


@planted("row >= rows", "row > rows", "a read outside the arrays", "starts[row + 1]")
def sparse_product(run):
    a, x = normal((13, 40), F32).clip(0), normal(40, F32)
    rows, cols = a.nonzero()
    sparse = I32(np.searchsorted(rows, range(14))), I32(cols), a[rows, cols]
    close(a @ x, run((2,), (64,), *sparse, x, np.zeros(13, F32), I32(13))[4])


@planted("__syncwarp();", "", RACE, "best[t] = best[t + d]")
def argmax(run):
    x = normal(500, F32)
    assert_equal(x.argmax(), run((1,), (64,), x, I32(500), np.zeros(1, I32))[2])


@planted("__syncthreads();\n  for", "\n  for", RACE, "int old =")
def segment_max(run):
    x, segments = normal(400, F32), integers(0, 7, 400, np.int64)
    assert_equal(
        F32([x[segments == i].max() for i in range(7)]), run((1,), (96,), x, segments, I32(400), x[:7] * 0)[3]
    )


@planted("__syncthreads();  // the", "//", RACE, "changed = true")
def spread_labels(run):
    joined = integers(0, 5, 50) > 0
    want = np.maximum.accumulate(np.where(joined, 0, np.arange(50)))
    assert_equal(want, run((1,), (50,), joined, np.zeros(50, I32))[1])


@planted("threadIdx.x * width", "threadIdx.x * (width - 4)", "a misaligned access", "row[i]")
def int8_product(run):
    a, x = integers(-128, 128, (20, 64), np.int8), integers(-128, 128, 64, np.int8)
    assert_equal(I32(a) @ x, run((1,), (20,), a, x, np.zeros(20, I32), I32(64))[2])


@planted("i % shape.pairs", "i % token", "an integer division by zero")
def rotary(run):
    x, shape = normal((9, 32), np.float16), np.array((9, 16, 100), "i4, i4, f4")[()]
    want = x.astype(F32).view(np.complex64) * np.exp(1j * np.outer(range(9), 100 ** -(np.arange(16) / 16)))
    close(want.view(np.float64), run((2,), (128,), x.copy(), shape)[0], 3e-3)


@planted("group.sync();  // the", "//", RACE, "slots[group.thread_rank()")
def tile_sums(run):
    x = integers(-99, 99, (16, 8))
    odd, lane, tile = x % 2, np.arange(8), np.arange(16)[:, None]
    alike = odd[:, :, None] == odd[:, None, :]
    columns = np.broadcast_arrays(
        x.sum(1, keepdims=True),
        x.max(1, keepdims=True),
        x.cumsum(1) - x,
        x[:, lane ^ 1] + x[:, np.where(lane, lane, 7)],
        (odd << lane).sum(1, keepdims=True),
        40 + tile % 4,
        10 * alike.sum(2) + np.tril(alike, -1).sum(2),
        np.where(8 * (tile % 8) + lane, 0, x.reshape(2, 64).sum(1)[tile // 8]),
    )
    assert_equal(np.stack(columns, -1), run((2,), (64,), x, np.zeros((16, 8, 8), I32))[1])


@planted("wmma::fill_fragment(sums, 0.f);", "", "a variable that nothing set", "mma_sync")
def tensor_product(run):
    a, b = normal((2, 32, 48), np.float16)
    close(2 * F32(a) @ F32(b).T, run((2,), (64,), a, b, np.zeros((32, 32), F32), I32(32), I32(48))[2], 1e-4)


@planted("(f, f + 512,", "(f, f + 513,", "a misaligned matrix", "load_matrix_sync(right")
def tensor_shapes(run):
    x, want = integers(-9, 9, (32, 32)), np.ones((2, 32, 32), I32)
    want[0, :8] += x[16:, :8].T @ x[:16]
    want[0, 16:, :16] += x[16:24, :16].T @ x[:8, :16]
    want[1, :, :8] += x[16:].T @ x[:16, :8]
    sums = np.ones((32, 32), F32), np.ones((32, 32), I32)
    assert_equal(want, np.stack(run((1,), (32,), F32(x).astype(BF16), np.int8(x), F32(x), *sums)[3:]))


@planted("t % 16 == 0", "t % 16 == 1", "a variable that nothing set", "BlockReduce(storage).Sum")
def block_statistics(run):
    x = integers(-99, 99, (3, 32))
    *_, of_block, of_warps, running = run((1,), (96,), x, I32(70), np.zeros(3, I32), np.zeros(6, I32), 0 * x)
    assert_equal(I32([x.ravel()[:70].sum(), x.max(), x.argmin()]), of_block)
    assert_equal(x.reshape(6, 16).sum(1), of_warps)
    assert_equal(x.cumsum(1) - x, running)


@planted("__syncthreads();  // for", "//", RACE, ".Load(x")
def sort_and_scan(run):
    x = integers(-9, 9, 190)
    _, _, order, sums, total = run((1,), (64,), x, I32(190), 0 * x, 0 * x, np.zeros(1, I32))
    assert_equal(np.argsort(-x, kind="stable"), order)
    assert_equal(x[order].cumsum() - x[order], sums)
    assert_equal(x.sum() - 200, total)


@planted("i < 10", "i < 11", "a read outside a local array", "terms[i]")
def complex_functions(run):
    z, w = normal((20, 2), np.float64).view(np.complex128), 1 + 2j
    functions = np.sqrt, np.exp, np.log, np.sin, np.cos, np.tanh
    want = np.hstack([z * np.conj(w) - 2, w / z, *(f(z) for f in functions), z**w, abs(z)])
    close(want.view(float), run((1,), (20,), z, 0 * want)[1].view(float), 1e-12)


@planted("y[3 * t + 2] =", "y[3 * t + 3] =", GLOBAL_RACE, "y[3 * t] =")
def clamp_to_types(run):
    x, most = np.array([-1e300, -200.5, 0.5, 300, 1e300]), float(np.finfo(F32).max)
    want = np.trunc(x).clip(-128, 127), np.trunc(x).clip(0, 65535), x.clip(-most, most) + 2**-23
    assert_equal(np.stack(want, 1), run((1,), (5,), x, np.zeros((5, 3)))[1])


@planted("__syncwarp();  // all", "//", RACE, "s[t] = own")
def volatile_halves(run):
    x = normal(32, np.float16)
    assert_equal(x.max(), run((1,), (32,), x, 0 * x)[1])


@planted("__threadfence();  // before", "//", GLOBAL_RACE, "total[1] += 1")
def locked_sum(run):
    x = integers(0, 99, 192)
    assert_equal(I32([x[::16].sum(), 12]), run((3,), (64,), x, np.zeros(1, I32), np.zeros(2, I32))[2])


@planted("__threadfence();", "", GLOBAL_RACE, "__ldcg")
def last_block_gathers(run):
    x = integers(0, 99, (4, 64))
    _, _, done, out = run((4,), (64,), x, 0 * x, np.zeros(1, np.uint32), 0 * x[0])
    assert_equal((x * x).sum(0), out)
    assert_equal(0, done)


@planted("atomicAdd(&counts[v], 1)", "counts[v] += 1", GLOBAL_RACE)
def global_histogram(run):
    x = 2 * integers(0, 9, 192)
    _, counts, top, seen = run((3,), (64,), x, np.zeros(17, I32), np.zeros(1, I32), np.zeros(17, bool))
    assert_equal(np.bincount(x), counts)
    assert_equal(counts > 0, seen)
    assert_equal(x.max(), top)


@planted("j < size", "j <= size", "a read outside a local array")
def moving_median(run):
    x = normal(36, F32)
    want = np.median(np.lib.stride_tricks.sliding_window_view(x, 5), 1)
    assert_equal(want, run((1,), (32,), x, np.zeros(32, F32))[1])


def on_cpu(source, name):
    targets.need_compiler()

    def run(grid, block, *args, **options):
        testing.RawKernel(source, name)(grid, block, args, **options)
        return args

    return run


def options_for(source):
    """None if it cannot be compiled: mma.h needs a header that only nvcc's package or a whole toolkit has."""
    from cuda.pathfinder import find_nvidia_header_directory

    if "<mma.h>" not in source:
        return ()
    folders = [*map(find_nvidia_header_directory, ["cudart", "nvcc"]), "/usr/local/cuda/include"]
    return next(((f"-I{f}",) for f in folders if f and Path(f, "crt/mma.h").is_file()), None)


def on_gpu(source, name):
    cupy = targets.need_gpu()
    if (flags := options_for(source)) is None:
        pytest.skip("this installation of CUDA lacks crt/mma.h")

    def run(grid, block, *args, **options):
        there = [testing.to_device(a) if isinstance(a, np.ndarray) else a for a in args]
        there = [np.array(a) if isinstance(a, np.void) else a for a in there]
        cupy.RawKernel(source, name, flags)(grid, block, tuple(there), **options)
        return [to_numpy(a) if isinstance(a, cupy.ndarray) else a for a in there]

    return run


def test_every_kernel_has_a_case():
    assert list(CASES) == list(SOURCES)


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    CASES[name][0](on_cpu(SOURCES[name], name))


@pytest.mark.parametrize("name", CASES)
def test_through_cupy(cupy, name):
    CASES[name][0](on_gpu(SOURCES[name], name))


@testing.compute_sanitizer(tools_to_check=["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_agrees_that_they_are_sound(cupy):
    for name, (case, *_) in CASES.items():
        if options_for(SOURCES[name]) is not None:
            case(on_gpu(SOURCES[name], name))


@pytest.mark.parametrize("name", CASES)
def test_a_planted_fault_is_caught_at_its_line(name):
    case, right, wrong, kind, line = CASES[name]
    assert SOURCES[name].count(right) == 1
    source = SOURCES[name].replace(right, wrong)
    with pytest.raises(KernelFault, match=kind) as caught:
        case(on_cpu(source, name))
    assert line in source.splitlines()[caught.value.line - 1], caught.value
