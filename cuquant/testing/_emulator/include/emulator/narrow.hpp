// Floats of 16 bits, alone and in pairs. Each result is computed as a double, and rounded once.
#pragma once
#include "emulator/atomics.hpp"
#include "emulator/intrinsics.hpp"

namespace emulator {

constexpr Format FLOAT16 = {16, 10, true}, BFLOAT16 = {16, 7, true};

template <Format FORMAT>
struct Raw {
  unsigned short x;
};

template <Format FORMAT>
struct alignas(4) RawPair {
  unsigned short x, y;
};

template <class T>
concept Number = !__is_class(T) && requires(T value) { double(value); };

template <class T>
concept Integer = Number<T> && !__is_enum(T) && T(0.5) == 0;

template <Format FORMAT>
struct Narrow {
  unsigned short __x;

  Narrow() = default;
  constexpr Narrow(Raw<FORMAT> raw) : __x(raw.x) {}
  EMULATED Narrow(float value, Rounding rounding = Rounding::Nearest)
      : __x(encode(widened(value), FORMAT, rounding, false)) {}
  EMULATED Narrow(Number auto value) : __x(encode(value, FORMAT, Rounding::Nearest, false)) {}
  template <Format OTHER>
  EMULATED explicit Narrow(Narrow<OTHER> other) : Narrow(other.exact()) {}

  EMULATED double exact() const { return decode(__x, FORMAT); }
  EMULATED operator Raw<FORMAT>() const { return {__x}; }
  EMULATED operator float() const {
    return FORMAT.mantissa == 7 ? __uint_as_float(__x << 16) : float(exact());
  }
  template <Integer T>
  EMULATED operator T() const {
    return saturated<T>(exact());
  }

  // As in CUDA, what is volatile is read and written by way of its raw bits.
  EMULATED operator Raw<FORMAT>() const volatile { return {__x}; }
  EMULATED void operator=(const Raw<FORMAT>& raw) volatile { __x = raw.x; }
  EMULATED Narrow& operator=(const Raw<FORMAT>& raw) { return __x = raw.x, *this; }

  friend EMULATED Narrow operator+(Narrow a) { return a; }
  friend EMULATED Narrow operator-(Narrow a) { return -a.exact(); }
  friend bool operator==(Narrow a, Narrow b) { return a.exact() == b.exact(); }
  friend bool operator<(Narrow a, Narrow b) { return a.exact() < b.exact(); }
  friend bool operator<=(Narrow a, Narrow b) { return a.exact() <= b.exact(); }
  friend bool operator>(Narrow a, Narrow b) { return b < a; }
  friend bool operator>=(Narrow a, Narrow b) { return b <= a; }
};

template <Format FORMAT>
struct alignas(4) Pair {
  Narrow<FORMAT> x, y;

  Pair() = default;
  constexpr Pair(Narrow<FORMAT> x, Narrow<FORMAT> y) : x(x), y(y) {}
  constexpr Pair(RawPair<FORMAT> raw) : x(Raw<FORMAT>{raw.x}), y(Raw<FORMAT>{raw.y}) {}
  EMULATED operator RawPair<FORMAT>() const { return {x.__x, y.__x}; }

  friend EMULATED Pair operator-(Pair a) { return {-a.x, -a.y}; }
  friend bool operator==(Pair a, Pair b) { return a.x == b.x && a.y == b.y; }
  friend bool operator<(Pair a, Pair b) { return a.x < b.x && a.y < b.y; }
  friend bool operator>(Pair a, Pair b) { return b < a; }
};

template <Format FORMAT>
constexpr Element ELEMENT<Narrow<FORMAT>> = {FORMAT.mantissa == 7 ? 'E' : 'f', 2, 1};
template <Format FORMAT>
constexpr Element ELEMENT<Pair<FORMAT>> = {ELEMENT<Narrow<FORMAT>>.kind, 2, 2};

}  // namespace emulator

#define EMULATED_ARITHMETIC(H, P, name, sign)                               \
  inline H operator sign(H a, H b) { return a.exact() sign b.exact(); }     \
  inline P operator sign(P a, P b) { return {a.x sign b.x, a.y sign b.y}; } \
  EMULATED H& operator sign## = (H & a, H b) { return a = a sign b; }       \
  EMULATED P& operator sign## = (P & a, P b) { return a = a sign b; }       \
  inline H __h##name(H a, H b) { return a sign b; }                         \
  inline H __h##name##_rn(H a, H b) { return a sign b; }                    \
  inline P __h##name##2(P a, P b) { return a sign b; }                      \
  inline P __h##name##2_rn(P a, P b) { return a sign b; }

#define EMULATED_BINARY(H, P, name, result)       \
  inline H __h##name(H a, H b) { return result; } \
  inline P __h##name##2(P a, P b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }

#define EMULATED_COMPARISON(H, P, name, result)                                                \
  inline bool __h##name(H a, H b) { return result; }                                           \
  inline P __h##name##2(P a, P b) { return {H(__h##name(a.x, b.x)), H(__h##name(a.y, b.y))}; } \
  inline bool __hb##name##2(P a, P b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); }

#define EMULATED_FUNCTION(H, P, one, two, result) \
  inline H one(H a) { return result(a.exact()); } \
  inline P two(P a) { return {one(a.x), one(a.y)}; }
#define EMULATED_MATH(H, P, name) EMULATED_FUNCTION(H, P, h##name, h2##name, name)

#define EMULATED_INTEGER(H, name, integer, T)      \
  EMULATED_TO_INTEGERS(__##name##2##integer, H, T) \
  inline H __##integer##2##name##_rn(T value) { return value; }

// Everything for the type H and its pair P. CUDA's functions call them `name` and `name`2.
#define EMULATED_NARROW(H, P, name)                                                          \
  EMULATED_ARITHMETIC(H, P, add, +);                                                         \
  EMULATED_ARITHMETIC(H, P, sub, -);                                                         \
  EMULATED_ARITHMETIC(H, P, mul, *);                                                         \
  EMULATED_ARITHMETIC(H, P, div, /);                                                         \
  EMULATED_BINARY(H, P, max, fmax(a.exact(), b.exact()));                                    \
  EMULATED_BINARY(H, P, min, fmin(a.exact(), b.exact()));                                    \
  EMULATED_COMPARISON(H, P, eq, a == b);                                                     \
  EMULATED_COMPARISON(H, P, ne, (a < b) || (b < a));                                         \
  EMULATED_COMPARISON(H, P, lt, a < b);                                                      \
  EMULATED_COMPARISON(H, P, le, a <= b);                                                     \
  EMULATED_COMPARISON(H, P, gt, a > b);                                                      \
  EMULATED_COMPARISON(H, P, ge, a >= b);                                                     \
  EMULATED_FUNCTION(H, P, __habs, __habs2, fabs);                                            \
  EMULATED_FUNCTION(H, P, __hneg, __hneg2, -);                                               \
  EMULATED_FUNCTION(H, P, hrcp, h2rcp, 1 /);                                                 \
  EMULATED_MATH(H, P, sqrt);                                                                 \
  EMULATED_MATH(H, P, rsqrt);                                                                \
  EMULATED_MATH(H, P, tanh);                                                                 \
  EMULATED_MATH(H, P, exp);                                                                  \
  EMULATED_MATH(H, P, exp2);                                                                 \
  EMULATED_MATH(H, P, exp10);                                                                \
  EMULATED_MATH(H, P, log);                                                                  \
  EMULATED_MATH(H, P, log2);                                                                 \
  EMULATED_MATH(H, P, log10);                                                                \
  EMULATED_MATH(H, P, sin);                                                                  \
  EMULATED_MATH(H, P, cos);                                                                  \
  EMULATED_MATH(H, P, rint);                                                                 \
  EMULATED_MATH(H, P, floor);                                                                \
  EMULATED_MATH(H, P, ceil);                                                                 \
  EMULATED_MATH(H, P, trunc);                                                                \
  EMULATED_INTEGER(H, name, short, short);                                                   \
  EMULATED_INTEGER(H, name, ushort, unsigned short);                                         \
  EMULATED_INTEGER(H, name, ll, long long);                                                  \
  EMULATED_INTEGER(H, name, ull, unsigned long long);                                        \
  EMULATED_INTEGER(H, name, int, int);                                                       \
  EMULATED_INTEGER(H, name, uint, unsigned);                                                 \
  EMULATED_ATOMIC(atomicAdd, H, old + value);                                                \
  EMULATED_ATOMIC(atomicAdd, P, old + value);                                                \
  EMULATED H& operator++(H& a) { return a += H(1); }                                         \
  EMULATED H& operator--(H& a) { return a -= H(1); }                                         \
  EMULATED H operator++(H& a, int) {                                                         \
    H old = a;                                                                               \
    return ++a, old;                                                                         \
  }                                                                                          \
  EMULATED H operator--(H& a, int) {                                                         \
    H old = a;                                                                               \
    return --a, old;                                                                         \
  }                                                                                          \
  inline H __hfma(H a, H b, H c) { return a.exact() * b.exact() + c.exact(); }               \
  inline P __hfma2(P a, P b, P c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  inline P __h2div(P a, P b) { return a / b; }                                               \
  inline bool __hisnan(H a) { return isnan(a.exact()); }                                     \
  inline int __hisinf(H a) { return __builtin_isinf_sign(a.exact()); }                       \
  inline float __##name##2float(H a) { return a; }                                           \
  inline H __double2##name(double a) { return a; }                                           \
  inline H __float2##name(float a) { return a; }                                             \
  inline H __float2##name##_rn(float a) { return a; }                                        \
  inline H __float2##name##_rz(float a) { return {a, emulator::Rounding::TowardZero}; }      \
  inline H __float2##name##_ru(float a) { return {a, emulator::Rounding::Up}; }              \
  inline H __float2##name##_rd(float a) { return {a, emulator::Rounding::Down}; }            \
  inline P __float2##name##2_rn(float a) { return {a, a}; }                                  \
  inline P __floats2##name##2_rn(float a, float b) { return {a, b}; }                        \
  inline P __float22##name##2_rn(float2 a) { return {a.x, a.y}; }                            \
  inline float2 __##name##22float2(P a) { return {a.x, a.y}; }                               \
  inline P __##name##2##name##2(H a) { return {a, a}; }                                      \
  inline P __halves2##name##2(H a, H b) { return {a, b}; }                                   \
  inline P make_##name##2(H a, H b) { return {a, b}; }                                       \
  inline H __low2##name(P a) { return a.x; }                                                 \
  inline H __high2##name(P a) { return a.y; }                                                \
  inline P __low2##name##2(P a) { return {a.x, a.x}; }                                       \
  inline P __high2##name##2(P a) { return {a.y, a.y}; }                                      \
  inline P __lows2##name##2(P a, P b) { return {a.x, b.x}; }                                 \
  inline P __highs2##name##2(P a, P b) { return {a.y, b.y}; }                                \
  inline P __lowhigh2highlow(P a) { return {a.y, a.x}; }                                     \
  inline float __low2float(P a) { return a.x; }                                              \
  inline float __high2float(P a) { return a.y; }                                             \
  inline short __##name##_as_short(H a) { return a.__x; }                                    \
  inline unsigned short __##name##_as_ushort(H a) { return a.__x; }                          \
  inline H __short_as_##name(short bits) { return __builtin_bit_cast(H, bits); }             \
  inline H __ushort_as_##name(unsigned short bits) { return __builtin_bit_cast(H, bits); }

namespace __cuda_fp16 {

using __half = emulator::Narrow<emulator::FLOAT16>;
using __half2 = emulator::Pair<emulator::FLOAT16>;
using __half_raw = emulator::Raw<emulator::FLOAT16>;
using __half2_raw = emulator::RawPair<emulator::FLOAT16>;
using half = __half;
using half2 = __half2;
using nv_half = __half;
using nv_half2 = __half2;

EMULATED_NARROW(__half, __half2, half)

}  // namespace __cuda_fp16

namespace __cuda_bf16 {

using __nv_bfloat16 = emulator::Narrow<emulator::BFLOAT16>;
using __nv_bfloat162 = emulator::Pair<emulator::BFLOAT16>;
using __nv_bfloat16_raw = emulator::Raw<emulator::BFLOAT16>;
using __nv_bfloat162_raw = emulator::RawPair<emulator::BFLOAT16>;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

EMULATED_NARROW(__nv_bfloat16, __nv_bfloat162, bfloat16)

}  // namespace __cuda_bf16
