// From doubles to integers, and to and from floats of 8 or 16 bits, whose subnormals are all normal doubles.
#pragma once
#include "emulator/runtime.hpp"

namespace emulator {

double widened(float value) {
  unsigned bits = __builtin_bit_cast(unsigned, value);
  return bits & 0x7f800000 ? value : __builtin_ldexp(bits & 0x7fffff, -149) * (bits >> 31 ? -1 : 1);
}

Word to_integer(double value, bool from_double, int bits, bool is_signed) {
  Word top_bit = Word(1) << (bits - 1), most = is_signed ? top_bit - 1 : 2 * top_bit - 1;
  Word least = is_signed ? -top_bit : 0;
  if (value != value) return from_double || bits == 64 ? top_bit : 0;
  if (value >= double(most)) return most;
  if (value <= static_cast<long long>(least)) return least;
  return is_signed ? Word(static_cast<long long>(value)) : Word(value);
}

struct Limits {
  unsigned sign, largest;  // codes
  int lowest;              // the exponent of the smallest normal

  Limits(Format format)
      : sign(1 << (format.bits - 1)),
        largest(sign - 1 - (format.has_infinity ? 1 << format.mantissa : 1)),
        lowest(2 - (1 << (format.bits - format.mantissa - 2))) {}
};

unsigned encode(double value, Format format, Rounding rounding, bool saturating) {
  auto [sign, largest, lowest] = Limits(format);
  if (value != value) return sign - 1;
  bool negative = __builtin_signbit(value), away = rounding == (negative ? Rounding::Down : Rounding::Up);
  double magnitude = __builtin_fmin(__builtin_fabs(value), 0x1p200);
  int exponent = __builtin_ilogb(__builtin_fmax(magnitude, __builtin_ldexp(1, lowest)));
  double steps = __builtin_ldexp(magnitude, format.mantissa - exponent);
  steps = rounding == Rounding::Nearest ? __builtin_rint(steps) : away ? __builtin_ceil(steps) : steps;
  unsigned code = ((exponent - lowest) << format.mantissa) + unsigned(steps);
  bool overflows = !saturating && (rounding == Rounding::Nearest || away || __builtin_isinf(value));
  return (code > largest ? largest + overflows : code) | (negative ? sign : 0);
}

double decode(unsigned code, Format format) {
  auto [sign, largest, lowest] = Limits(format);
  unsigned magnitude = code % sign, field = magnitude >> format.mantissa, binade = field ? field - 1 : 0;
  double value =
      __builtin_ldexp(magnitude - (binade << format.mantissa), lowest + int(binade) - format.mantissa);
  if (magnitude > largest)
    value = format.has_infinity && magnitude == largest + 1 ? __builtin_inf() : __builtin_nan("");
  return code & sign ? -value : value;
}

}  // namespace emulator
