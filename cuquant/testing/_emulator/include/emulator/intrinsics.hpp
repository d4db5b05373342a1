// CUDA's intrinsics for floats, integers and memory.
#pragma once
#include "emulator/math.hpp"
#include "emulator/vectors.hpp"

inline float __expf(float x) { return expf(x); }
inline float __exp10f(float x) { return exp10f(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __log10f(float x) { return log10f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __tanf(float x) { return tanf(x); }
inline float __tanhf(float x) { return tanhf(x); }
inline float __powf(float x, float y) { return exp2f(y * log2f(x)); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * (0 / b) : a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
EMULATED void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }

#define ROUNDED(letter, T)                                \
  inline T __##letter##add_rn(T a, T b) { return a + b; } \
  inline T __##letter##sub_rn(T a, T b) { return a - b; } \
  inline T __##letter##mul_rn(T a, T b) { return a * b; } \
  inline T __##letter##div_rn(T a, T b) { return a / b; } \
  inline T __##letter##rcp_rn(T x) { return 1 / x; }      \
  inline T __##letter##sqrt_rn(T x) { return sqrt(x); }

ROUNDED(f, float)
ROUNDED(d, double)
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

#define EMULATED_TO_INTEGER(name, From, T, mode, rounded) \
  inline T name##_##mode(From x) { return emulator::saturated<T, From>(rounded(double(x))); }
#define EMULATED_DIRECTED(name, From, T)        \
  EMULATED_TO_INTEGER(name, From, T, rz, trunc) \
  EMULATED_TO_INTEGER(name, From, T, ru, ceil)  \
  EMULATED_TO_INTEGER(name, From, T, rd, floor)
#define EMULATED_TO_INTEGERS(name, From, T) \
  EMULATED_TO_INTEGER(name, From, T, rn, rint) EMULATED_DIRECTED(name, From, T)
#define CONVERSIONS(name, T)                          \
  EMULATED_TO_INTEGERS(__double2##name, double, T)    \
  inline float __##name##2float_rn(T x) { return x; } \
  inline double __##name##2double_rn(T x) { return x; }

EMULATED_DIRECTED(__float2int, float, int)
EMULATED_TO_INTEGERS(__float2uint, float, unsigned)
EMULATED_TO_INTEGERS(__float2ll, float, long long)
EMULATED_TO_INTEGERS(__float2ull, float, unsigned long long)
CONVERSIONS(int, int)
CONVERSIONS(uint, unsigned)
CONVERSIONS(ll, long long)
CONVERSIONS(ull, unsigned long long)
inline float __double2float_rn(double x) { return x; }

inline int __float_as_int(float x) { return __float_as_uint(x); }
inline float __int_as_float(int bits) { return __uint_as_float(bits); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double(emulator::Word(high) << 32 | unsigned(low));
}

inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __mulhi(int a, int b) { return static_cast<long long>(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return emulator::Word(a) * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline unsigned __sad(int a, int b, unsigned sum) { return sum + (a > b ? a - b : b - a); }
inline unsigned __usad(unsigned a, unsigned b, unsigned sum) { return sum + (a > b ? a - b : b - a); }

inline unsigned long long __brevll(unsigned long long x) {
  unsigned long long reversed = 0;
  for (int i = 0; i < 64; i++) reversed = reversed << 1 | (x >> i & 1);
  return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

#define DOT_OF_BYTES(T, Byte, Four)                                                               \
  inline T __dp4a(T a, T b, T sum) {                                                              \
    for (int i = 0; i < 32; i += 8) sum += static_cast<Byte>(a >> i) * static_cast<Byte>(b >> i); \
    return sum;                                                                                   \
  }                                                                                               \
  inline T __dp4a(Four a, Four b, T sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

DOT_OF_BYTES(int, signed char, char4)
DOT_OF_BYTES(unsigned, unsigned char, uchar4)

// Hints to a cache, of which there is none.
#define LOAD(name)                    \
  template <class T>                  \
  EMULATED T name(const T* address) { \
    return *address;                  \
  }
#define STORE(name)                                     \
  template <class T>                                    \
  EMULATED void name(T* address, decltype(T()) value) { \
    *address = value;                                   \
  }

template <class T>
EMULATED T __ldg(const T* address) {
  T value = *address;
  emulator::check_unchanged(address);
  return value;
}

LOAD(__ldca);
LOAD(__ldcg);
LOAD(__ldcs);
LOAD(__ldlu);
LOAD(__ldcv);
STORE(__stwb);
STORE(__stcg);
STORE(__stcs);
STORE(__stwt);

#undef ROUNDED
#undef CONVERSIONS
#undef DOT_OF_BYTES
#undef LOAD
#undef STORE
