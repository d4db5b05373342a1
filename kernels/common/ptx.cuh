// How a GPU's threads wait, and reach memory. The tests' emulator has a twin of this file for the CPU.
#pragma once
#include "common/ptx_math.cuh"

// On Hopper a kernel starts while the one before it drains, once that one has called this or ended.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900 && !defined(UNDER_XLA)  // whose own kernels may load before their wait
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Every thread calls this before it writes global memory, or reads any that may change. No pointer is
// __restrict__, which would let the compiler move a load above the wait.
DEVICE void await_previous_kernel(bool let_next_start = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (let_next_start) let_next_kernel_start();
}

// As __syncthreads, for so many threads in whole warps. Each such group has its own barrier, from 1 to 15.
template <int THREADS>
DEVICE void sync_threads(u32 barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

// As __syncthreads, and tells whether any thread's vote is true.
DEVICE bool any_in_cta(bool vote) { return __syncthreads_or(vote); }

// Global memory is reached through these functions alone, so that the CPU build can check every access.
template <class V>
DEVICE V read(const void* address) {
  return *static_cast<const V*>(address);
}

// For bytes that nothing reads again, so the L1 cache keeps other data instead. The L2 cache fetches all the
// 128 bytes around them.
DEVICE Vector<4> read_once(const void* address) {
  Vector<4> v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
               : "l"(address));
  return v;
}

#if __CUDA_ARCH__ >= 800
// Has the L2 cache fetch all the 256 bytes around it, for the CTAs that will want those.
DEVICE Vector<4> read_widely(const void* address) {
  Vector<4> v;
  asm volatile("ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
               : "l"(address));
  return v;
}
#endif

template <class V>
DEVICE void write(void* address, V value) {
  // Left to itself, the compiler sometimes splits a vector into words.
  if constexpr (sizeof(V) == 16) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.words[0]),
                 "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3]));
  } else if constexpr (sizeof(V) == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(value.words[0]), "r"(value.words[1]));
  } else {
    *static_cast<V*>(address) = value;
  }
}

DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Both arguments are multiples of 16.
DEVICE void prefetch_range([[maybe_unused]] const void* address, [[maybe_unused]] u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

template <class T>
DEVICE T* shared_memory() {
  if constexpr (alignof(T) > 16) {
    extern __shared__ __align__(1024) u8 swizzled_bytes[];
    // Through a shuffle, or the compiler reads a special register for each use of a shared address.
    return static_cast<T*>(
        __cvta_shared_to_generic(__shfl_sync(~0u, u32(__cvta_generic_to_shared(swizzled_bytes)), 0)));
  } else {
    extern __shared__ __align__(16) u8 shared_bytes[];
    return reinterpret_cast<T*>(shared_bytes);
  }
}

// Through these two the CPU build sees races.
template <class V>
DEVICE V read_shared(const V* address) {
  return *address;
}

template <class V>
DEVICE void write_shared(V* address, V value) {
  *address = value;
}

// Any threads may add to one word of shared memory at the same time.
DEVICE void add_to_shared(u32* address, u32 value) { atomicAdd(address, value); }

#if __CUDA_ARCH__ >= 800
// Lanes 8i to 8i + 7 each name a row of eight 16-bit values in shared memory, and lane 4g + t gets column g
// of rows 2t and 2t + 1 in `words[i]`.
DEVICE void load_columns(u32 (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(u32(__cvta_generic_to_shared(row)))
               : "memory");
}
#endif
