"""The time that a user's kernel takes to build and to run on the CPU. This needs no GPU."""

import os
import tempfile
import time

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cuquant.testing import RawKernel, assert_close

SIZE, EXAMPLES = 4096, 200
SOFTMAX = """
extern "C" __global__ void softmax(const float* x, float* y) {
  __shared__ float part[8];
  int i = blockIdx.x * 256 + threadIdx.x;
  float e = expf(x[i]), sum = e, total = 0;
  for (int d = 16; d; d /= 2) sum += __shfl_down_sync(~0u, sum, d);
  if (threadIdx.x % 32 == 0) part[threadIdx.x / 32] = sum;
  __syncthreads();
  for (int w = 0; w < 8; w++) total += part[w];
  y[i] = e / total;
}"""


def timed(name, function):
    start = time.perf_counter()
    function()
    print(f"{name}: {time.perf_counter() - start:.2f} s")


@settings(max_examples=EXAMPLES, deadline=None, database=None)
@given(st.integers(0, 2**32))
def softmax_holds(seed):
    x = np.random.default_rng(seed).standard_normal((SIZE // 256, 256), np.float32)
    RawKernel(SOFTMAX, "softmax")((len(x),), (256,), (x, y := np.empty_like(x)))
    assert_close(np.exp(x) / np.exp(x).sum(1, keepdims=True), y, 1e-5, 1e-5, verbose=False)


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as os.environ["CUQUANT_CACHE_DIR"]:
        timed("The first build", RawKernel(SOFTMAX, "softmax").compile)
        timed("Another, with cuda_fp8.h", RawKernel(f"#include <cuda_fp8.h>{SOFTMAX}", "softmax").compile)
        timed(f"{EXAMPLES} examples of {SIZE} elements", softmax_holds)
