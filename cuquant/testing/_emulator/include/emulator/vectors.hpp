// CUDA's vector types, with its alignments.
#pragma once
#include "emulator/export.hpp"

#define VECTOR_OF(V, T)                                                                  \
  template <>                                                                            \
  inline constexpr emulator::Element emulator::ELEMENT<V> = {ELEMENT<T>.kind, sizeof(T), \
                                                             sizeof(V) / sizeof(T)};

#define VECTORS(name, T)                                                                                 \
  struct name##1 { T x; };                                                                               \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                                     \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };                          \
  VECTOR_OF(name##2, T) VECTOR_OF(name##3, T) VECTOR_OF(name##4, T) inline name##1 make_##name##1(T x) { \
    return {x};                                                                                          \
  }                                                                                                      \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                             \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                                     \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

#define ALL_VECTORS(name, T)     \
  struct name##3 { T x, y, z; }; \
  VECTORS(name, T)

ALL_VECTORS(char, signed char)
ALL_VECTORS(uchar, unsigned char)
ALL_VECTORS(short, short)
ALL_VECTORS(ushort, unsigned short)
ALL_VECTORS(int, int)
VECTORS(uint, unsigned)
ALL_VECTORS(long, long)
ALL_VECTORS(ulong, unsigned long)
ALL_VECTORS(longlong, long long)
ALL_VECTORS(ulonglong, unsigned long long)
ALL_VECTORS(float, float)
ALL_VECTORS(double, double)

#undef ALL_VECTORS
#undef VECTORS
#undef VECTOR_OF
