// What NVRTC knows with no header. The compiler includes this before a user's source.
#pragma once
#include "emulator/atomics.hpp"
#include "emulator/export.hpp"
#include "emulator/intrinsics.hpp"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#ifndef __CUDA_ARCH__
#define __CUDA_ARCH__ 900
#endif

// Unlike `static`, thread_local may follow `extern`. The alignment leaves a gap after each variable.
#define __shared__ thread_local __attribute__((aligned(65536)))

#define asm _Pragma("GCC error \"the emulator lacks inline PTX\"") asm
#define __asm__ asm
#define __asm asm

using size_t = emulator::Size;
using ptrdiff_t = __PTRDIFF_TYPE__;
constexpr int warpSize = 32;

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
