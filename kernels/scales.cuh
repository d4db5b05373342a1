// From a block's largest magnitude to its scale.
//
// A magnitude is kept as its float32 bits: as integers they order the same way, and NaN comes out on top.
#pragma once
#include "formats.cuh"

enum class Rule { float32, pow2 };

// The larger magnitude of each pair of elements in two words.
template <class T>
DEVICE u32 max_magnitudes(u32 magnitudes, u32 word) {
  if constexpr (sizeof(T) == 4) return larger(magnitudes, word & MAGNITUDE);
  word &= 0x7fff7fff;
#if __CUDA_ARCH__ >= 900
  return max_u16x2(magnitudes, word);
#else
  return larger(magnitudes & 0xffff, word & 0xffff) | larger(magnitudes >> 16, word >> 16) << 16;
#endif
}

// Zero and infinity stay, and a subnormal becomes the smallest normal.
DEVICE u32 ceil_to_pow2(u32 magnitude) { return (magnitude + 0x7fffff) & EXPONENT; }

constexpr u32 SMALLEST_NORMAL = 0x00800000;

template <class Code, Rule ROUNDING>
DEVICE float scale_for(u32 amax, u32 floor) {
  constexpr float STEP = 1.f / LARGEST<Code>;
  u32 scale = larger(__float_as_uint(multiply(__uint_as_float(larger(amax, floor)), STEP)), SMALLEST_NORMAL);
  if constexpr (ROUNDING == Rule::pow2) scale = ceil_to_pow2(scale);
  return __uint_as_float(amax >= EXPONENT ? QUIET_NAN : scale);
}
