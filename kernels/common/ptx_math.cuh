// More that only a GPU can do: its special functions, and atomics. The tests' emulator has a twin of this
// file.
#pragma once
#include "common/types.cuh"

// These two are within 2^-20 of the truth, from -pi to pi.
DEVICE float rough_sin(float a) {
  asm("sin.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float rough_cos(float a) {
  asm("cos.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

// Any threads may add to one word of shared memory at the same time.
DEVICE void add_to_shared(u32* address, u32 value) { atomicAdd(address, value); }
