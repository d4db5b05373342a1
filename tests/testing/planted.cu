// Kernels for test_sanitizer.py. The caller chooses whether each has its fault.

// Overruns if `count` exceeds the array's size.
extern "C" __global__ void fill(int* out, int count) {
  if (threadIdx.x < count) out[threadIdx.x] = threadIdx.x;
}

// Of 128 threads, so that every thread reads what another warp wrote.
template <bool kBarrier>
__device__ void reverse(int* values) {
  __shared__ int staged[128];
  staged[threadIdx.x] = values[threadIdx.x];
  if (kBarrier) __syncthreads();
  values[threadIdx.x] = staged[127 - threadIdx.x];
}

extern "C" __global__ void reverse_with_barrier(int* values) { reverse<true>(values); }
extern "C" __global__ void reverse_without_barrier(int* values) { reverse<false>(values); }
