// Floats of 8 bits: alone, in pairs and in fours.
#pragma once
#include "emulator/narrow.hpp"

namespace __cuda_fp8 {

using namespace __cuda_fp16;
using namespace __cuda_bf16;

using __nv_fp8_storage_t = unsigned char;
using __nv_fp8x2_storage_t = unsigned short;
using __nv_fp8x4_storage_t = unsigned;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace __parts {

using namespace emulator;

using Float8Kind = __nv_fp8_interpretation_t;

inline Format format_of(Float8Kind kind) { return {8, kind == __NV_E4M3 ? 3 : 2, kind == __NV_E5M2}; }

// A byte for each value, the first one lowest.
inline unsigned bytes_of(Float8Kind kind, __nv_saturation_t saturation, double value, auto... more) {
  unsigned code = encode(value, format_of(kind), Rounding::Nearest, saturation == __NV_SATFINITE);
  if constexpr (sizeof...(more) > 0) code |= bytes_of(kind, saturation, more...) << 8;
  return code;
}

inline float byte_value(Float8Kind kind, unsigned bytes, int i) {
  return decode(bytes >> 8 * i & 0xff, format_of(kind));
}

template <Float8Kind KIND>
struct Float8 {
  __nv_fp8_storage_t __x;

  Float8() = default;
  EMULATED explicit Float8(Number auto value) : __x(bytes_of(KIND, __NV_SATFINITE, value)) {}
  template <Format FORMAT>
  EMULATED explicit Float8(Narrow<FORMAT> value) : Float8(value.exact()) {}

  template <Number T>
  EMULATED explicit operator T() const {
    float value = byte_value(KIND, __x, 0);
    if constexpr (T(0.5) == 0) return saturated<T>(truncf(value));
    return value;
  }
  template <Format FORMAT>
  EMULATED explicit operator Narrow<FORMAT>() const {
    return byte_value(KIND, __x, 0);
  }
};

template <Float8Kind KIND>
struct Float8x2 {
  __nv_fp8x2_storage_t __x;

  Float8x2() = default;
  EMULATED explicit Float8x2(float2 v) : __x(bytes_of(KIND, __NV_SATFINITE, v.x, v.y)) {}
  template <Format FORMAT>
  EMULATED explicit Float8x2(Pair<FORMAT> v) : Float8x2(float2{v.x, v.y}) {}

  EMULATED explicit operator float2() const { return {byte_value(KIND, __x, 0), byte_value(KIND, __x, 1)}; }
  EMULATED explicit operator __half2() const { return __float22half2_rn(float2(*this)); }
};

template <Float8Kind KIND>
struct Float8x4 {
  __nv_fp8x4_storage_t __x;

  Float8x4() = default;
  EMULATED explicit Float8x4(float4 v) : __x(bytes_of(KIND, __NV_SATFINITE, v.x, v.y, v.z, v.w)) {}
  template <Format FORMAT>
  EMULATED explicit Float8x4(Pair<FORMAT> low, Pair<FORMAT> high)
      : Float8x4(float4{low.x, low.y, high.x, high.y}) {}

  EMULATED explicit operator float4() const {
    return {byte_value(KIND, __x, 0), byte_value(KIND, __x, 1), byte_value(KIND, __x, 2),
            byte_value(KIND, __x, 3)};
  }
};

}  // namespace __parts

using __nv_fp8_e4m3 = __parts::Float8<__NV_E4M3>;
using __nv_fp8_e5m2 = __parts::Float8<__NV_E5M2>;
using __nv_fp8x2_e4m3 = __parts::Float8x2<__NV_E4M3>;
using __nv_fp8x2_e5m2 = __parts::Float8x2<__NV_E5M2>;
using __nv_fp8x4_e4m3 = __parts::Float8x4<__NV_E4M3>;
using __nv_fp8x4_e5m2 = __parts::Float8x4<__NV_E5M2>;

#define TO_FLOAT8(one, two, One, Two)                                                                       \
  inline __nv_fp8_storage_t __nv_cvt_##one##_to_fp8(One v, __nv_saturation_t s, __parts::Float8Kind kind) { \
    return __parts::bytes_of(kind, s, v);                                                                   \
  }                                                                                                         \
  inline __nv_fp8x2_storage_t __nv_cvt_##two##_to_fp8x2(Two v, __nv_saturation_t s,                         \
                                                        __parts::Float8Kind kind) {                         \
    return __parts::bytes_of(kind, s, v.x, v.y);                                                            \
  }

TO_FLOAT8(float, float2, float, float2)
TO_FLOAT8(double, double2, double, double2)
TO_FLOAT8(halfraw, halfraw2, __half, __half2)
TO_FLOAT8(bfloat16raw, bfloat16raw2, __nv_bfloat16, __nv_bfloat162)
#undef TO_FLOAT8

inline __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t code, __parts::Float8Kind kind) {
  return __half(__parts::byte_value(kind, code, 0));
}

inline __half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t codes, __parts::Float8Kind kind) {
  return __half2(__parts::byte_value(kind, codes, 0), __parts::byte_value(kind, codes, 1));
}

}  // namespace __cuda_fp8

template <__cuda_fp8::__parts::Float8Kind KIND>
constexpr emulator::Element emulator::ELEMENT<__cuda_fp8::__parts::Float8<KIND>> = {'f', 1, 1};
