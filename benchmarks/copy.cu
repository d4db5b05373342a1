// The yardstick: a plain copy, 16 bytes a thread, launched as the library's kernels are.
#include "ptx.cuh"

struct Args {
  i64 vectors;
};

extern "C" __global__ void copy(const Vector<4>* from, Vector<4>* to, Args args) {
  i64 i = i64(blockIdx.x) * THREADS + threadIdx.x;
  await_previous_kernel();
  if (i < args.vectors) to[i] = from[i];
}
