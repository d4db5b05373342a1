// CUDA's math functions. They are the host's, so their last bits may differ from a GPU's.
#pragma once
#include "emulator/core.hpp"

namespace emulator {

template <class... T>
concept Floats = (__is_same(T, float) && ...);

inline constexpr double PI = 0x1.921fb54442d18p1;

}  // namespace emulator

// As in <cmath>, a function of floats alone gives a float, and any other a double.
#define OF_FLOATS(name)            \
  template <emulator::Floats... T> \
  auto name(T... values) {         \
    return name##f(values...);     \
  }
#define FROM_C(name, ...)                                    \
  extern "C" EMULATOR_API double name(__VA_ARGS__(double));  \
  extern "C" EMULATOR_API float name##f(__VA_ARGS__(float)); \
  OF_FLOATS(name)
#define ONE(T) T
#define TWO(T) T, T
#define THREE(T) T, T, T
#define AND_INT(T) T, int
#define EACH(kind, a, b, c, d) FROM_C(a, kind) FROM_C(b, kind) FROM_C(c, kind) FROM_C(d, kind)

EACH(ONE, sin, cos, tan, sqrt)
EACH(ONE, asin, acos, atan, cbrt)
EACH(ONE, sinh, cosh, tanh, fabs)
EACH(ONE, asinh, acosh, atanh, logb)
EACH(ONE, exp, exp2, exp10, expm1)
EACH(ONE, log, log2, log10, log1p)
EACH(ONE, erf, erfc, lgamma, tgamma)
EACH(ONE, floor, ceil, trunc, round)
EACH(TWO, pow, atan2, hypot, copysign)
EACH(TWO, fmod, remainder, fdim, nextafter)
FROM_C(rint, ONE)
FROM_C(nearbyint, ONE)
FROM_C(fma, THREE)
FROM_C(ldexp, AND_INT)
FROM_C(scalbn, AND_INT)

#define OF_ONE(name, result)                                \
  inline double name(double x) { return result; }           \
  inline float name##f(float x) { return name(double(x)); } \
  OF_FLOATS(name)

OF_ONE(rsqrt, 1 / sqrt(x))
OF_ONE(rcbrt, 1 / cbrt(x))
OF_ONE(normcdf, erfc(-x / sqrt(2.0)) / 2)
OF_ONE(sinpi, x == rint(x) ? 0 * x : sin(emulator::PI * remainder(x, 2.0)))
OF_ONE(cospi, sinpi(0.5 - fabs(remainder(x, 2.0))))

// A NaN loses, whether or not it signals, and -0 is less than 0.
#define OF_EITHER_WIDTH(T, f)                                                                        \
  inline T fmin##f(T a, T b) { return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b; } \
  inline T fmax##f(T a, T b) { return b != b || a > b || (a == b && __builtin_signbit(b)) ? a : b; } \
  inline T nan##f(const char*) { return __builtin_nan(""); }                                         \
  inline int ilogb##f(T x) { return __builtin_ilogb(x); }                                            \
  inline long lrint##f(T x) { return emulator::saturated<long>(rint(x)); }                           \
  inline long lround##f(T x) { return emulator::saturated<long>(round(x)); }                         \
  inline long long llrint##f(T x) { return lrint##f(x); }                                            \
  inline long long llround##f(T x) { return lround##f(x); }                                          \
  EMULATED void sincos##f(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }             \
  EMULATED void sincospi##f(T x, T* sine, T* cosine) { *sine = sinpi(x), *cosine = cospi(x); }       \
  EMULATED T modf##f(T x, T* whole) {                                                                \
    return *whole = trunc(x), copysign(__builtin_isinf(x) ? 0 : x - trunc(x), x);                    \
  }                                                                                                  \
  EMULATED T frexp##f(T x, int* exponent) {                                                          \
    int own;                                                                                         \
    return x = __builtin_frexp##f(x, &own), *exponent = own, x;                                      \
  }                                                                                                  \
  inline T abs(T x) { return fabs(x); }                                                              \
  inline bool isnan(T x) { return x != x; }                                                          \
  inline bool isinf(T x) { return __builtin_isinf(x); }                                              \
  inline bool isfinite(T x) { return __builtin_isfinite(x); }                                        \
  inline bool signbit(T x) { return __builtin_signbit(x); }

OF_EITHER_WIDTH(float, f)
OF_EITHER_WIDTH(double, )
OF_FLOATS(fmin)
OF_FLOATS(fmax)

inline float pow(float x, int n) { return pow(double(x), double(n)); }
inline float ldexp(float x, int n) { return ldexpf(x, n); }
EMULATED float modf(float x, float* whole) { return modff(x, whole); }
EMULATED void sincospi(float x, float* sine, float* cosine) { sincospif(x, sine, cosine); }
EMULATED float frexp(float x, int* exponent) { return frexpf(x, exponent); }
EMULATED void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline float fdividef(float a, float b) { return a / b; }

inline int abs(int x) { return x < 0 ? -x : x; }
inline long abs(long x) { return x < 0 ? -x : x; }
inline long long abs(long long x) { return x < 0 ? -x : x; }
inline long labs(long x) { return abs(x); }
inline long long llabs(long long x) { return abs(x); }

#define EXTREMES(A, B, least, most)                          \
  inline decltype(A() + B()) min(A a, B b) { return least; } \
  inline decltype(A() + B()) max(A a, B b) { return most; }
#define OF_INTEGERS(A, B) EXTREMES(A, B, (a < b ? a : b), (b < a ? a : b))
#define OF_REALS(A, B) EXTREMES(A, B, fmin(a, b), fmax(a, b))
#define PAIRS(OF, A, B) OF(A, A) OF(A, B) OF(B, A) OF(B, B)

PAIRS(OF_INTEGERS, int, unsigned)
PAIRS(OF_INTEGERS, long, emulator::Size)
PAIRS(OF_INTEGERS, decltype(0ll), emulator::Word)
PAIRS(OF_REALS, float, double)

#undef OF_FLOATS
#undef FROM_C
#undef ONE
#undef TWO
#undef THREE
#undef AND_INT
#undef EACH
#undef OF_ONE
#undef OF_EITHER_WIDTH
#undef EXTREMES
#undef OF_INTEGERS
#undef OF_REALS
#undef PAIRS
