// kernels/common/ptx_math.cuh for the CPU. Conversions are done by value, unlike the kernels' software paths.
#pragma once
#include "common/types.cuh"

DEVICE float add(float a, float b) { return a + b; }
DEVICE float subtract(float a, float b) { return a - b; }
DEVICE float canonical(float a) { return a != a ? __uint_as_float(0x7fffffff) : a; }  // a GPU has one NaN
DEVICE float multiply(float a, float b) { return canonical(a * b); }
DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float multiply_add_clipped(float a, float b, float c) {
  return fminf(fmaxf(multiply_add(a, b, c), 0), 1);
}
DEVICE void accumulate(float& sum, float a, float b) { sum = multiply_add(a, b, sum); }
inline u32 and_or(u32 a, u32 mask, u32 b) { return (a & mask) | b; }
inline float divide(float a, float b) { return a / b; }
DEVICE float magnitude_of(float a) { return fabsf(a); }
DEVICE float max_or_nan(float a, float b) { return canonical(a != a || a > b ? a : b); }
inline float reciprocal(float a) { return 1 / a; }
inline float rough_reciprocal(float a) { return 1 / a; }
inline float rough_exp2(float a) { return __builtin_exp2f(a); }
inline float rough_log2(float a) { return __builtin_log2f(a); }
inline float rough_rsqrt(float a) { return 1 / __builtin_sqrtf(a); }
inline float rough_sin(float a) { return __builtin_sinf(a); }
inline float rough_cos(float a) { return __builtin_cosf(a); }
inline float f64_to_f32(double a) { return a; }

inline float multiply_toward_zero(float a, float b) {
  float nearest = multiply(a, b);
  return __uint_as_float(__float_as_uint(nearest) - (fabsf(nearest) > __builtin_fabs(double(a) * b)));
}

// A float format of BITS bits. TOP is the code that larger magnitudes get: the largest one, or infinity.
template <int BITS, int MANTISSA, u32 TOP>
struct ByValue {
  static DEVICE u32 encode(float value) { return encode_by_value(value, BITS, MANTISSA, TOP); }
  static DEVICE u32 encode(float low, float high) { return encode(low) | encode(high) << BITS; }
  static DEVICE float decode(u32 code) { return decode_by_value(code, BITS, MANTISSA, TOP); }
};

using Half = ByValue<16, 10, 0x7c00>;
using E4m3 = ByValue<8, 3, 0x7e>;

DEVICE float f16_to_f32(u16 a) { return Half::decode(a); }
inline u32 f32_to_f16x2(float low, float high) { return Half::encode(low, high); }
inline u32 f32_to_bf16x2(float low, float high) { return ByValue<16, 7, 0x7f80>::encode(low, high); }
inline u32 f32_to_finite_f16x2(float low, float high) { return ByValue<16, 10, 0x7bff>::encode(low, high); }
inline u32 f32_to_finite_bf16x2(float low, float high) { return ByValue<16, 7, 0x7f7f>::encode(low, high); }
inline u16 f32_to_e4m3x2(float low, float high) { return E4m3::encode(low, high); }
inline u16 f32_to_e5m2x2(float low, float high) { return ByValue<8, 2, 0x7b>::encode(low, high); }
inline u32 e4m3x2_to_f16x2(u16 a) { return Half::encode(E4m3::decode(a & 0xff), E4m3::decode(a >> 8)); }
inline u32 max_s16x2(u32 a, u32 b) {
  return u16(larger<short>(a, b)) | larger<short>(a >> 16, b >> 16) << 16;
}
inline u32 max_u16x2(u32 a, u32 b) { return larger<u16>(a, b) | larger(a >> 16, b >> 16) << 16; }

inline u32 and_xor(u32 a, u32 mask, u32 b) { return (a & mask) ^ b; }
inline u32 held(u32 constant) { return constant; }
inline auto pinned(auto value) { return value; }
template <class T>
const T* bytes_on(const T* address, u32 strides, u32 stride_bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(address) + u64(strides) * stride_bytes);
}
inline auto here(auto address) { return address; }
inline u32 lane_here() { return threadIdx.x % 32; }
inline u16 half_of_word(u32 word, bool high) { return word >> 16 * high; }
inline u32 both_halves(u32 pair, bool high) { return (pair >> 16 * high & 0xffff) * 0x10001; }

inline u32 permute(u32 low, u32 high, u32 choices) {
  u32 bytes = __byte_perm(low, high, choices);
  for (int i = 0; i < 4; i++) {
    if (choices >> 4 * i & 8)
      bytes = bytes >> 8 * i & 0x80 ? bytes | 0xff << 8 * i : bytes & ~(0xff << 8 * i);
  }
  return bytes;
}

template <class T>
float half_of(u32 pair, int i) {
  return SAME<T, float16> ? f16_to_f32(pair >> 16 * i) : __uint_as_float(pair >> 16 * i << 16);
}

template <class T>
u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  static_assert(SAME<T, float16> || __CUDA_ARCH__ >= 800);
  auto sum = [&](int i) { return multiply_add(half_of<T>(a, i), half_of<T>(b, i), half_of<T>(c, i)); };
  return SAME<T, float16> ? f32_to_f16x2(sum(0), sum(1)) : f32_to_bf16x2(sum(0), sum(1));
}

#if __CUDA_ARCH__ >= 800
template <class T>
void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  Number type = SAME<T, float16> ? Number::Float16 : Number::Bfloat16;
  multiply_in_warp(c, a, type, b, type);
}
#endif
