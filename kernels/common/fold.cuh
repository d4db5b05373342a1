// Sums and maxima over threads. Each of those threads must call the function, and all get the same bits.
#pragma once
#include "common/ptx.cuh"

// Over each run of LANES lanes, which is a power of two.
template <int LANES, class T>
DEVICE T fold_lanes(T value, auto join) {
  UNROLL
  for (int distance = 1; distance < LANES; distance *= 2)
    value = join(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

template <int LANES>
DEVICE float sum_over_lanes(float value) {
  return fold_lanes<LANES>(value, [](float a, float b) { return add(a, b); });
}

template <int LANES, class T>
DEVICE T max_over_lanes(T value) {
  return fold_lanes<LANES>(value, [](T a, T b) { return larger(a, b); });
}

// Over a CTA, through 32 places in shared memory. Joining with zero must change nothing. The places may be
// used again after one more barrier.
template <int THREADS, class T>
DEVICE T fold_cta(T value, T* of_warps, auto join) {
  u32 lane = threadIdx.x % 32;
  value = fold_lanes<32>(value, join);
  if (lane == 0) write_shared(of_warps + threadIdx.x / 32, value);
  __syncthreads();
  return fold_lanes<32>(lane < THREADS / 32 ? read_shared(of_warps + lane) : T(0), join);
}

template <int THREADS>
DEVICE float sum_over_cta(float value, float* of_warps) {
  return fold_cta<THREADS>(value, of_warps, [](float a, float b) { return add(a, b); });
}

// Of unsigned integers.
template <int THREADS, class T>
DEVICE T max_over_cta(T value, T* of_warps) {
  return fold_cta<THREADS>(value, of_warps, [](T a, T b) { return larger(a, b); });
}
