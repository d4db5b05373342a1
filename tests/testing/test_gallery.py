"""Twenty kernels give NumPy's results on the CPU and on a GPU, and a fault planted in each is caught."""

import re
from pathlib import Path

import numpy as np
import pytest

from cuquant import Quantized, quantize, testing, to_numpy
from cuquant.testing import KernelFault, assert_close, assert_equal, assert_quantized_equal

from ..support import targets
from ..support.checks import BF16, E4M3, normal

_, *PARTS = re.split(r"^// == (\w+)\n", Path(__file__).with_name("gallery.cu").read_text(), flags=re.M)
SOURCES = dict(zip(PARTS[::2], PARTS[1::2], strict=True))
CASES = {}
F32, I32, RACE = np.float32, np.int32, "a race in shared memory"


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


@planted("v[i] = ", "v[i * 99999] = ", "a write outside")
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


def on_cpu(source, name):
    targets.need_compiler()

    def run(grid, block, *args, **options):
        testing.RawKernel(source, name)(grid, block, args, **options)
        return args

    return run


def test_every_kernel_has_a_case():
    assert list(CASES) == list(SOURCES)


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    CASES[name][0](on_cpu(SOURCES[name], name))


@pytest.mark.parametrize("name", CASES)
def test_through_cupy(cupy, name):
    def run(grid, block, *args, **options):
        there = [testing.to_device(a) if isinstance(a, np.ndarray) else a for a in args]
        there = [np.array(a) if isinstance(a, np.void) else a for a in there]
        cupy.RawKernel(SOURCES[name], name)(grid, block, tuple(there), **options)
        return [to_numpy(a) if isinstance(a, cupy.ndarray) else a for a in there]

    CASES[name][0](run)


@pytest.mark.parametrize("name", CASES)
def test_a_planted_fault_is_caught_at_its_line(name):
    case, right, wrong, kind, line = CASES[name]
    assert SOURCES[name].count(right) == 1
    source = SOURCES[name].replace(right, wrong)
    with pytest.raises(KernelFault, match=kind) as caught:
        case(on_cpu(source, name))
    assert line in source.splitlines()[caught.value.line - 1], caught.value
