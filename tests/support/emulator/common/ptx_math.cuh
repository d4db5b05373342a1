// kernels/common/ptx_math.cuh for the CPU.
#pragma once
#include "common/types.cuh"

inline float rough_sin(float a) { return __builtin_sinf(a); }
inline float rough_cos(float a) { return __builtin_cosf(a); }

// It counts as a read, which races with any plain write but not with another addition.
inline void add_to_shared(u32* address, u32 value) {
  check_shared(address, sizeof(u32), false);
  *address += value;
}
