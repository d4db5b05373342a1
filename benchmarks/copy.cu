// The yardstick: a plain copy, 16 bytes a thread, launched as the library's kernels are.
#include "common/ptx.cuh"

template <class Config>
struct Copy {
  const Vector<4>* from;
  Vector<4>* to;
  i64 vectors;

  DEVICE void run() const {
    i64 i = i64(blockIdx.x) * Config::THREADS + threadIdx.x;
    await_previous_kernel();
    if (i < vectors) to[i] = from[i];
  }
};
