// CUDA's keywords, barriers, shuffles and work on bits. cuquant's own kernels need no more.
#pragma once
#include "emulator/runtime.hpp"

#define __device__
#define __host__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))

EMULATED void __syncthreads() { emulator::block_barrier(); }
EMULATED void __syncwarp(unsigned mask = ~0u) { emulator::warp_barrier(mask); }
EMULATED unsigned __ballot_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote); }

namespace emulator {

template <class T>
union Offered {
  static_assert(sizeof(T) <= sizeof(Word), "lanes exchange at most 8 bytes");
  Word word;
  T value;

  EMULATED Offered(T offer) : word(0) { value = offer; }
};

// From the lane so far into this one's segment, or from itself if that lies outside.
template <class T>
EMULATED T shuffled(unsigned mask, T value, int width, auto place) {
  if (width < 1 || width > 32 || width & (width - 1))
    fail("a shuffle whose width is not a power of 2 up to 32");
  int own = lane(), first = own & -width, source = first + place(own - first);
  Offered<T> offer(value);
  offer.word = shuffle(mask, offer.word, source >= 0 && source < first + width ? source : own);
  return offer.value;
}

}  // namespace emulator

template <class T>
EMULATED T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return emulator::shuffled(mask, value, width, [=](int) { return lane & (width - 1); });
}

template <class T>
EMULATED T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  int first = emulator::lane() & -width;
  return emulator::shuffled(mask, value, width,
                            [=](int own) { return ((first + own) ^ (bits & 31)) - first; });
}

template <class T>
EMULATED T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return emulator::shuffled(mask, value, width, [=](int own) { return own + int(delta % 32); });
}

template <class T>
EMULATED T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  int step = delta % 32;
  return emulator::shuffled(mask, value, width, [=](int own) { return own >= step ? own - step : own; });
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (emulator::Word(high) << 32 | low) >> shift % 32;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (emulator::Word(high) << 32 | low) << shift % 32 >> 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  emulator::Word bytes = emulator::Word(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

namespace emulator {

template <class T, class From = float>
T saturated(double value) {
  return to_integer(value, sizeof(From) == 8, 8 * sizeof(T), T(-1) < 0);
}

}  // namespace emulator

inline int __float2int_rn(float value) { return emulator::saturated<int>(__builtin_rintf(value)); }
