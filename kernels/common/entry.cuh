// What a kernel's entry point needs. cuquant/_launch/entry.py writes one for each kernel, after its Config.
//
// A kernel is a struct, templated on a Config, whose members are its arguments. The entry point takes the
// buffers and the scalars that the plan named, assigns each to its member, and calls run().
#pragma once
#include "common/types.cuh"

// As the driver encodes it.
struct alignas(64) TensorDescriptor {
  u32 words[32];
};

// An array as TMA sees it: (batch, rows, bytes), moved a box at a time.
struct TensorMap {
  const TensorDescriptor* descriptor;
  TensorDescriptor* spare;  // under XLA, where this CTA puts a copy that has the array's address
};

template <int COUNT, int MAPS = 0>
struct Scalars {
  TensorDescriptor maps[MAPS];
  i64 words[COUNT];
};

template <int COUNT>
struct Scalars<COUNT, 0> {
  i64 words[COUNT];
};

// A buffer that the plan only reads fits no pointer that can write.
template <class T>
DEVICE void bind(const T*& member, const void* buffer) {
  member = static_cast<const T*>(buffer);
}

template <class T>
DEVICE void bind(T*& member, void* buffer) {
  member = static_cast<T*>(buffer);
}

#define GLOBAL extern "C" __global__ void __launch_bounds__(Config::THREADS, Config::MIN_CTAS)

// XLA passes nothing but buffers, so there the scalars are constant memory, which is filled in the PTX.
#ifdef UNDER_XLA
#define ENTRY(name, count, ...)        \
  __constant__ Scalars<count> scalars; \
  GLOBAL name(__VA_ARGS__)
#define ENTRY_WITH_MAPS(name, count, maps, ...) \
  __constant__ Scalars<count, maps> scalars;    \
  GLOBAL name(__VA_ARGS__, TensorDescriptor(*spares)[maps])
#define TENSOR_MAP(index) {scalars.maps + index, spares[blockIdx.x] + index}
#else
#define ENTRY(name, count, ...) GLOBAL name(__VA_ARGS__, Scalars<count> scalars)
#define ENTRY_WITH_MAPS(name, count, maps, ...) \
  GLOBAL name(__VA_ARGS__, const __grid_constant__ Scalars<count, maps> scalars)
#define TENSOR_MAP(index) {scalars.maps + index}
#endif
