// <cuda/std/limits>, for integers and for floats of 16, 32 and 64 bits.
#pragma once
#include "standard/type_traits.hpp"

namespace emulator {

template <class T>
struct IntegerLimits {
  static constexpr bool is_specialized = true, is_integer = true, is_exact = true, is_signed = T(-1) < T(0);
  static constexpr bool has_infinity = false, has_quiet_NaN = false;
  static constexpr int radix = 2, digits = __is_same(T, bool) ? 1 : 8 * sizeof(T) - is_signed;

  static constexpr T max() { return ~0ull >> (64 - digits); }
  static constexpr T min() { return is_signed ? -max() - 1 : 0; }
  static constexpr T lowest() { return min(); }
  static constexpr T epsilon() { return 0; }
  static constexpr T infinity() { return 0; }
  static constexpr T quiet_NaN() { return 0; }
};

// Each value is made from its bits, so that no conversion rounds or flushes it.
template <class T, class Bits, int MANTISSA>
struct FloatLimits {
  static constexpr bool is_specialized = true, is_integer = false, is_exact = false, is_signed = true;
  static constexpr bool has_infinity = true, has_quiet_NaN = true;
  static constexpr int radix = 2, digits = MANTISSA + 1;
  static constexpr int max_exponent = 1 << (8 * sizeof(T) - MANTISSA - 2), min_exponent = 3 - max_exponent;

  static constexpr T max() { return from_bits(INFINITE - 1); }
  static constexpr T min() { return from_bits(BINADE); }
  static constexpr T lowest() { return from_bits(SIGN | (INFINITE - 1)); }
  static constexpr T denorm_min() { return from_bits(1); }
  static constexpr T epsilon() { return from_bits((max_exponent - 1 - MANTISSA) * BINADE); }
  static constexpr T infinity() { return from_bits(INFINITE); }
  static constexpr T quiet_NaN() { return from_bits(INFINITE | BINADE / 2); }

 private:
  static constexpr Word SIGN = Word(1) << (8 * sizeof(T) - 1), BINADE = Word(1) << MANTISSA,
                        INFINITE = SIGN - BINADE;

  static constexpr T from_bits(Bits bits) { return __builtin_bit_cast(T, bits); }
};

}  // namespace emulator

namespace std {

template <class T>
struct numeric_limits {
  static constexpr bool is_specialized = false;
};

template <class T>
  requires(is_integral_v<T> && !is_const_v<T>)
struct numeric_limits<T> : emulator::IntegerLimits<T> {};

template <class T>
struct numeric_limits<const T> : numeric_limits<T> {};

template <>
struct numeric_limits<float> : emulator::FloatLimits<float, uint32_t, 23> {};

template <>
struct numeric_limits<double> : emulator::FloatLimits<double, uint64_t, 52> {};

template <emulator::Format FORMAT>
struct numeric_limits<emulator::Narrow<FORMAT>>
    : emulator::FloatLimits<emulator::Narrow<FORMAT>, uint16_t, FORMAT.mantissa> {};

}  // namespace std
