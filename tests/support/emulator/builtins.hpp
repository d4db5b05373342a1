// CUDA's built-ins, for the CPU. The compiler includes this before a kernel's source.
#pragma once
#include "runtime.hpp"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static  // so a kernel with clusters must keep to dynamic shared memory
#define __syncthreads block_barrier
#define __syncwarp warp_barrier
#define __popc __builtin_popcount
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define fabsf __builtin_fabsf
#define copysignf __builtin_copysignf

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline int __float2int_rn(float value) {
  if (value != value) return 0;
  return value >= 0x1p31f ? 0x7fffffff : value <= -0x1p31f ? -0x7fffffff - 1 : int(__builtin_rintf(value));
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) >> shift % 32;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) << shift % 32 >> 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline unsigned read_lane(unsigned value, unsigned lane) { return exchange(&value, 1)[lane][0]; }

inline unsigned __shfl_sync(unsigned, unsigned value, int lane) { return read_lane(value, lane % 32); }

inline unsigned __shfl_xor_sync(unsigned, unsigned value, int mask) {
  return read_lane(value, threadIdx.x % 32 ^ mask);
}

inline unsigned __shfl_down_sync(unsigned, unsigned value, int delta) {
  unsigned lane = threadIdx.x % 32;
  return read_lane(value, lane + delta < 32 ? lane + delta : lane);
}

inline unsigned __shfl_up_sync(unsigned, unsigned value, int delta) {
  int lane = threadIdx.x % 32;
  return read_lane(value, lane >= delta ? lane - delta : lane);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  unsigned votes = unsigned(vote) << threadIdx.x % 32;
  for (int distance = 1; distance < 32; distance *= 2) votes |= __shfl_xor_sync(~0u, votes, distance);
  return votes;
}

// Calls a kernel with parameters that lie end to end. Each is a multiple of 8 bytes.
template <class... Parameters>
struct Signature {
  static constexpr int BYTES = (sizeof(Parameters) + ...);

  template <class P>
  static P next(const char*& packed) {
    P value;
    __builtin_memcpy(&value, packed, sizeof value);
    packed += sizeof value;
    return value;
  }

  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };

  // Braces evaluate from left to right.
  static void call(void (*kernel)(Parameters...), const char* packed) {
    Call{kernel, next<Parameters>(packed)...};
  }
};

template <class... Parameters>
Signature<Parameters...> signature_of(void (*)(Parameters...));

#define EXPORT(kernel)                                                               \
  extern "C" __attribute__((visibility("default"))) int parameter_bytes() {          \
    return decltype(signature_of(kernel))::BYTES;                                    \
  }                                                                                  \
  extern "C" __attribute__((visibility("default"))) void entry(const char* packed) { \
    decltype(signature_of(kernel))::call(kernel, packed);                            \
  }
