// Maxima of magnitudes. One is kept as its bits: as integers they order the same way, and NaN comes out on
// top.
#pragma once
#include "common/ptx.cuh"

// The larger magnitude of each pair of elements in two words.
template <class T>
DEVICE u32 max_magnitudes(u32 magnitudes, u32 word) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    return __float_as_uint(max_or_nan(__uint_as_float(magnitudes), magnitude_of(__uint_as_float(word))));
  }
#endif
  if constexpr (sizeof(T) == 4) return larger(magnitudes, word & MAGNITUDE);
  word &= 0x7fff7fff;
#if __CUDA_ARCH__ >= 900
  return max_u16x2(magnitudes, word);
#else
  return larger(magnitudes & 0xffff, word & 0xffff) | larger(magnitudes >> 16, word >> 16) << 16;
#endif
}

// The same, of the elements on one side of zero. As signed integers, those on the other side are negative.
template <class T>
DEVICE u32 max_on_side(u32 magnitudes, u32 word, bool below) {
  if constexpr (sizeof(T) == 4) return larger<int>(magnitudes, below ? word ^ ~MAGNITUDE : word);
  if (below) word ^= 0x80008000;
#if __CUDA_ARCH__ >= 900
  return max_s16x2(magnitudes, word);
#else
  return larger<short>(magnitudes, word) | larger(int(magnitudes) >> 16, int(word) >> 16) << 16;
#endif
}

// Of this lane and the one whose number differs by the bit `distance`.
DEVICE u32 max_with_lane(u32 amax, int distance) {
  return larger(amax, __shfl_xor_sync(~0u, amax, distance));
}
