// From a block's largest magnitude to its scale. Magnitudes are float32 bits, as in common/reduce.cuh.
#pragma once
#include "formats/elements.cuh"

constexpr u32 SMALLEST_NORMAL = 0x00800000;

// Zero and infinity stay, and a subnormal becomes the smallest normal.
DEVICE u32 ceil_to_pow2(u32 magnitude) { return (magnitude + 0x7fffff) & EXPONENT; }

// Values are multiplied by `inverse` on the way in.
struct Scale {
  float value, inverse;
  float zero = 0;  // the zero point
};

DEVICE Scale plain_scale(float value) { return {value, reciprocal(value)}; }

// The magnitudes that decide a block's scale: the largest or, for a zero point, the largest above 0 and
// below.
template <int SIDES>
struct Extent {
  u32 sides[SIDES];

  DEVICE bool is_zero() const { return (sides[0] | sides[SIDES - 1]) == 0; }
};

template <class Code>
constexpr int SIDES_OF = 1 + HAS_ZERO_POINT<Code>;

// What a rule knows of a block.
template <class Code>
struct Range {
  u32 amax;
  u32 ideal;  // the scale that takes amax, or a floor under it, to the largest code

  DEVICE Range(Extent<SIDES_OF<Code>> extent, u32 floor) : amax(extent.sides[0]) {
    auto share = [&](u32 side) {
      return multiply(__uint_as_float(larger(side, floor)), 1.f / Format<Code>::LARGEST);
    };
    ideal = __float_as_uint(share(amax));
    if constexpr (HAS_ZERO_POINT<Code>) {
      ideal = __float_as_uint(add(share(amax), share(extent.sides[1])));
      amax = larger(amax, extent.sides[1]);
    }
  }

  // A block that is not finite has a NaN scale.
  DEVICE float or_nan(u32 bits) const { return __uint_as_float(amax >= EXPONENT ? QUIET_NAN : bits); }
};

// Named as in Python. A rule has `scale(range, tensor)`, and one with two levels has `tensor_scale(amax)`
// too.
namespace rules {

struct float32 {
  static DEVICE Scale scale(auto range, Scale) {
    return plain_scale(range.or_nan(larger(range.ideal, SMALLEST_NORMAL)));
  }
};

// Clipped from LEAST, which is float32 bits, to the largest T, and rounded to that.
template <class T, u32 LEAST>
struct Rounded {
  static DEVICE Scale scale(auto range, Scale) {
    float wanted = __uint_as_float(smaller(larger(range.ideal, LEAST), __float_as_uint(Format<T>::LARGEST)));
    return plain_scale(range.or_nan(__float_as_uint(decode(encode<T, 1>(&wanted), 0))));
  }
};

using bfloat16 = Rounded<::bfloat16, SMALLEST_NORMAL>;
using float16 = Rounded<::float16, (127 - 24) << 23>;

struct pow2 {
  static DEVICE Scale scale(auto range, Scale) {
    return plain_scale(range.or_nan(ceil_to_pow2(larger(range.ideal, SMALLEST_NORMAL))));
  }
};

// An exponent field of 0 stands for 2^-127.
DEVICE Scale from_exponent(auto range, u32 field) {
  return {range.or_nan(larger(field, SMALLEST_NORMAL / 2)), range.or_nan((254 << 23) - field)};
}

struct mx {
  template <class Code>
  static DEVICE Scale scale(Range<Code> range, Scale) {
    u32 top = (__float_as_uint(Format<Code>::LARGEST) & EXPONENT) - __float_as_uint(1.f);
    return from_exponent(range, larger(range.amax & EXPONENT, top) - top);
  }
};

struct mx_up {
  static DEVICE Scale scale(auto range, Scale) {
    return from_exponent(range, range.ideal > SMALLEST_NORMAL / 2 ? ceil_to_pow2(range.ideal) : 0);
  }
};

struct nvfp4 {
  // It brings the blocks' scales into e4m3's range. Zeros get 1, as in `scale_of_zeros`.
  static DEVICE float tensor_scale(u32 amax) {
    constexpr float STEP = 1.f / (Format<float4_e2m1fn>::LARGEST * Format<float8_e4m3fn>::LARGEST);
    return amax ? larger(multiply(__uint_as_float(amax), STEP), 0x1p-120f) : 1;
  }

  static DEVICE Scale scale(auto range, Scale tensor) {
    float wanted = larger(divide(__uint_as_float(range.ideal), tensor.value), 0x1p-6f);
    float value = range.or_nan(__float_as_uint(decode(encode<float8_e4m3fn, 1>(&wanted), 0)));
    return {value, divide(tensor.inverse, value)};
  }
};

}  // namespace rules

template <class Rule>
constexpr bool HAS_TWO_LEVELS = requires { Rule::tensor_scale(0); };

// The zero point of a block that reaches so many steps below 0. NaN gives 0.
template <class Code>
DEVICE float zero_point(float steps) {
  return round_and_add(fminf(fmaxf(steps, 0), Format<Code>::LARGEST), 0);
}

// For a whole array of zeros. A cache is made of zeros and keeps its scale, so that must suit other values.
template <class Code>
DEVICE Scale scale_of_zeros() {
  return {1, 1, HAS_ZERO_POINT<Code> ? 8.f : 0.f};
}

// A given scale lies on the device, where a bad one cannot be refused. NaN makes the results show it.
DEVICE float valid_or_nan(float scale) {
  u32 bits = __float_as_uint(scale);
  return bits - 1 < EXPONENT - 1 ? scale : __uint_as_float(QUIET_NAN);
}

template <class Rule, class Code>
DEVICE Scale scale_for(Extent<SIDES_OF<Code>> extent, float floor, Scale tensor) {
  Scale scale = Rule::scale(Range<Code>(extent, __float_as_uint(floor)), tensor);
  if constexpr (HAS_ZERO_POINT<Code>) {
    scale.zero = zero_point<Code>(multiply(__uint_as_float(extent.sides[1]), scale.inverse));
  }
  return scale;
}
