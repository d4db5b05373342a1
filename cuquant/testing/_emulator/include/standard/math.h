#pragma once

#define M_PI 3.141592653589793
#define M_E 2.718281828459045
#define M_LN2 0.6931471805599453
#define M_LOG2E 1.4426950408889634
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
#define M_2_SQRTPI 1.1283791670955126

namespace std {
using ::abs, ::fabs, ::fmin, ::fmax, ::fma, ::fmod, ::copysign, ::floor, ::ceil, ::trunc, ::round, ::rint;
using ::isnan, ::isinf, ::isfinite, ::signbit, ::ldexp, ::frexp;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh, ::tanh;
using ::sqrt, ::cbrt, ::hypot, ::pow, ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p, ::erf, ::erfc;
}  // namespace std
