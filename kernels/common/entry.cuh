// What a kernel's entry point needs. cuquant/_launch/entry.py writes one for each kernel, after its Config.
//
// A kernel is a struct, templated on a Config, whose members are its arguments. The entry point takes the
// buffers and the scalars that the plan named, assigns each to its member, and calls run().
#pragma once
#include "common/types.cuh"

template <int COUNT>
struct Scalars {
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
#else
#define ENTRY(name, count, ...) GLOBAL name(__VA_ARGS__, Scalars<count> scalars)
#endif
