// What NVRTC knows with no header. The compiler includes this before a user's source.
//
// The narrow floats come this early too, out of reach of the user's macros. Their headers only reveal them.
#pragma once
#include "emulator/atomics.hpp"
#include "emulator/export.hpp"
#include "emulator/float8.hpp"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __CUDA_ARCH__ 900

// keywords.py finds these marks in the preprocessed source, and holds it to CUDA's rules.
#undef __host__
#undef __device__
#undef __global__
#undef __launch_bounds__
#define __host__ __marked_host
#define __device__ __marked_device
#define __global__ __marked_global
#define __launch_bounds__(...) __marked_bounds(__VA_ARGS__)

// Unlike `static`, thread_local may follow `extern`.
#if __x86_64__
#define __shared__ __marked_shared thread_local
#else  // assembly.py cannot leave a gap after each variable, so this alignment does
#define __shared__ __marked_shared thread_local __attribute__((__aligned__(65536)))
#endif

// This flags the variable's section, by which assembly.py knows it.
#undef __constant__
#define __constant__ __attribute__((__used__, __retain__))

// The keyword may not follow __shared__ here, as it may in CUDA.
template <emulator::Size BYTES>
constexpr auto __alignment() {
  return BYTES;
}
template <class T>
constexpr auto __alignment() {
  return alignof(T);
}
#define alignas(...) __attribute__((__aligned__(__alignment<__VA_ARGS__>())))

#define asm _Pragma("GCC error \"the emulator lacks inline PTX\"") asm
#define __asm__ asm
#define __asm asm

using size_t = emulator::Size;
using ptrdiff_t = __PTRDIFF_TYPE__;
constexpr int warpSize = 32;

namespace std {
using ::size_t, ::ptrdiff_t;
}

namespace cuda {
namespace std = ::std;
}

#define NULL __null
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define __builtin_assume(condition) void()
#define assert(...) ((__VA_ARGS__) ? void() : emulator::fail("a failed assert"))

[[noreturn]] EMULATED void __trap() { emulator::fail("a trap"); }
extern "C" EMULATOR_API int printf(const char* format, ...);

EMULATED void* memcpy(void* to, const void* from, size_t size) {
  emulator::check(from, size, emulator::Use::Read);
  emulator::check(to, size, emulator::Use::Write);
  return __builtin_memmove(to, from, size);
}

EMULATED void* memset(void* to, int byte, size_t size) {
  for (size_t i = 0; i < size; i++) static_cast<char*>(to)[i] = byte;
  return to;
}

#define __builtin_memcpy memcpy
#define __builtin_memset memset
