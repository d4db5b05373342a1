// CuPy's float16, which computes as a float.
#pragma once
#include "cuda_fp16.h"
#include "cupy/carray.cuh"

class float16 {
  half value;

 public:
  float16() = default;
  EMULATED float16(float value) : value(value) {}
  EMULATED explicit float16(emulator::Number auto value) : value(value) {}
  EMULATED explicit float16(half value) : value(value) {}
  EMULATED operator float() const { return value; }

  EMULATED float16 operator-() const { return float16(-value); }
  EMULATED float16& operator+=(float other) { return *this = *this + other; }
  EMULATED float16& operator-=(float other) { return *this = *this - other; }
  EMULATED float16& operator*=(float other) { return *this = *this * other; }
  EMULATED float16& operator/=(float other) { return *this = *this / other; }
};

inline bool isnan(float16 x) { return isnan(float(x)); }
inline bool isinf(float16 x) { return isinf(float(x)); }
inline bool isfinite(float16 x) { return isfinite(float(x)); }
inline bool signbit(float16 x) { return signbit(float(x)); }
inline float16 min(float16 a, float16 b) { return fminf(a, b); }
inline float16 max(float16 a, float16 b) { return fmaxf(a, b); }

template <>
inline constexpr emulator::Element emulator::ELEMENT<float16> = ELEMENT<half>;
