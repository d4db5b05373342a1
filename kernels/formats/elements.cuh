// Conversions between float32 and every element type, in software where the GPU has no instruction.
//
// A type's Format has:
//   LARGEST               its largest finite value, or what a 4-bit integer's block is scaled to
//   encode(values)        rounds AT_ONCE values to nearest even, side by side. Codes saturate
//   decode(pack, i)       element i, exactly
//   dither(value, noise)  for codes: adds noise / 65536 of a step to the magnitude, and rounds it down
#pragma once
#include "common/ptx.cuh"

enum class float8_e4m3fn : u8 {};
enum class float8_e5m2 : u8 {};
enum class float8_e8m0fnu : u8 {};
enum class float4_e2m1fn : u8 {};  // two codes, the first in the low half
enum class int8 : u8 {};
enum class int4x2 : u8 {};  // CUDA has taken the names int4 and uint4
enum class uint4x2 : u8 {};

template <>
constexpr int BITS_OF<float4_e2m1fn> = 4;
template <>
constexpr int BITS_OF<int4x2> = 4;
template <>
constexpr int BITS_OF<uint4x2> = 4;

// Each block has a code that stands for 0, which `encode` and `decode` leave to their callers.
template <class T>
constexpr bool HAS_ZERO_POINT = SAME<T, uint4x2>;

template <class T>
struct Format;

// Drops the low DROPPED bits, rounding to nearest even.
template <int DROPPED>
DEVICE u32 round_off(u32 bits) {
  return (bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
}

template <>
struct Format<float32> {
  static constexpr float LARGEST = 0x1.fffffep127f;
  static constexpr int AT_ONCE = 1;

  static DEVICE u32 encode(const float* v) { return __float_as_uint(v[0]); }
  static DEVICE float decode(const auto& pack, int i) { return __uint_as_float(pack.get(i)); }
};

template <>
struct Format<float16> {
  static constexpr float LARGEST = 65504.f;
  static constexpr int AT_ONCE = 2;

  static DEVICE u32 encode(const float* v) { return f32_to_f16x2(v[0], v[1]); }
  static DEVICE float decode(const auto& pack, int i) { return f16_to_f32(pack.get(i)); }
};

template <>
struct Format<bfloat16> {
  static constexpr float LARGEST = 0x1.fep127f;
  static constexpr int AT_ONCE = 2;

  static DEVICE u32 encode(const float* v) {
#if __CUDA_ARCH__ >= 800
    return f32_to_bf16x2(v[0], v[1]);
#else
    auto one = [](float value) { return value != value ? 0x7fff : round_off<16>(__float_as_uint(value)); };
    return one(v[0]) | one(v[1]) << 16;
#endif
  }
  static DEVICE float decode(const auto& pack, int i) { return __uint_as_float(pack.get(i) << 16); }
};

template <int MANTISSA, int BIAS, int LARGEST_INTEGER>
struct Float8 {
  static constexpr float LARGEST = LARGEST_INTEGER;
  static constexpr int AT_ONCE = 2;

  static DEVICE u32 encode_one(float value) {
    u32 bits = __float_as_uint(value), magnitude = smaller(bits & MAGNITUDE, __float_as_uint(LARGEST));
    // A float32 whose last bit weighs one subnormal step: adding it rounds, and counts the steps.
    constexpr u32 COUNTER = (127 + 23 + 1 - BIAS - MANTISSA) << 23;
    u32 subnormal = __float_as_uint(add(__uint_as_float(magnitude), __uint_as_float(COUNTER))) - COUNTER;
    u32 normal = round_off<23 - MANTISSA>(magnitude - ((127 - BIAS) << 23));
    u32 code = magnitude < (128 - BIAS) << 23 ? subnormal : normal;
    return (bits & MAGNITUDE) > EXPONENT ? 0x7f : code | (bits >> 24 & 0x80);
  }

  static DEVICE u32 encode(const float* v) { return encode_one(v[0]) | encode_one(v[1]) << 8; }

  // Scaled so that the code's subnormals are float32's, every step is the same bit.
  static DEVICE float dither(float value, u32 noise) {
    constexpr int DROPPED = 23 - MANTISSA;
    u32 bits = __float_as_uint(multiply_toward_zero(value, __uint_as_float(BIAS << 23)));
    bits = (bits + (noise << (DROPPED - 16))) & ~0u << DROPPED;
    float rounded = multiply(__uint_as_float(bits), __uint_as_float((254 - BIAS) << 23));
    return value != value ? value : rounded;
  }
};

template <>
struct Format<float8_e4m3fn> : Float8<3, 7, 448> {
#if __CUDA_ARCH__ >= 890
  static DEVICE u32 encode(const float* v) { return f32_to_e4m3x2(v[0], v[1]); }
  static DEVICE float decode(const auto& pack, int i) {
    return f16_to_f32(e4m3x2_to_f16x2(pack.words[i / 4] >> (i & 2) * 8) >> i % 2 * 16);
  }
#else
  // The same fields in a float16, whose bias is larger by 8.
  static DEVICE float decode(const auto& pack, int i) {
    u32 bits = pack.get(i), half = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    return multiply(f16_to_f32(half), 256.f);
  }
#endif
};

template <>
struct Format<float8_e5m2> : Float8<2, 15, 57344> {
#if __CUDA_ARCH__ >= 890
  static DEVICE u32 encode(const float* v) { return f32_to_e5m2x2(v[0], v[1]); }
#endif
  static DEVICE float decode(const auto& pack, int i) { return f16_to_f32(pack.get(i) << 8); }
};

// For scales, which are powers of two or NaN already.
template <>
struct Format<float8_e8m0fnu> {
  static constexpr int AT_ONCE = 1;

  static DEVICE u32 encode(const float* v) { return __float_as_uint(v[0]) >> 23; }
  static DEVICE float decode(const auto& pack, int i) {
    // Code 0 is 2^-127, a subnormal with only bit 22 set. Code 255 first becomes infinity, which the product
    // with zero makes NaN.
    float power = __uint_as_float(larger(pack.get(i) << 23, 1u << 22));
    return multiply_add(power, 0, power);
  }
};

template <>
struct Format<float4_e2m1fn> {
  static constexpr float LARGEST = 6.f;
  static constexpr int AT_ONCE = 8;

  // As a function of the magnitude, the code is the least of four straight lines, and adding 2^23 rounds each
  // of them to nearest even.
  static DEVICE u32 encode(const float* v) {
    u32 codes = 0, signs = 0;
    UNROLL
    for (int i = 7; i >= 0; i--) {
      float m = magnitude_of(v[i]);
      u32 low = __float_as_uint(multiply_add(m, 2.f, 0x1p23f)), middle = __float_as_uint(add(m, 0x1p23f + 2));
      u32 high = __float_as_uint(multiply_add(m, 0.5f, 0x1p23f + 4)), zero = __float_as_uint(0x1p23f);
      codes = 16 * codes + smaller(smaller(low, middle), smaller(high, zero + 7)) - zero;
      signs = __funnelshift_l(__float_as_uint(v[i]), signs, 4);
    }
    return codes | (signs & 0x88888888);
  }

  // In place of `dither`, since the sum's bits are the code already. NaN has no code, and saturates.
  static DEVICE u32 encode(const float* v, const u32* noise) {
    u32 codes = 0;
    UNROLL
    for (int i = 7; i >= 0; i--) {
      u32 bits = __float_as_uint(multiply_toward_zero(fminf(fabsf(v[i]), LARGEST), 0x1p-126f));
      bits += __byte_perm(noise[i / 2], 0, i % 2 ? 0x4432 : 0x4410) << 6;
      codes = __funnelshift_l(bits << 7, __funnelshift_l(__float_as_uint(v[i]), codes, 1), 3);
    }
    return codes;
  }

  // The same fields in a float32, whose bias is larger by 126.
  static DEVICE float decode(const auto& pack, int i) {
    u32 fields = int(pack.words[i / 8] << (28 - i % 8 * 4)) >> 6 & 0x81c00000;
    return multiply(__uint_as_float(fields), 0x1p126f);
  }
};

template <>
struct Format<int8> {
  static constexpr float LARGEST = 127.f;
  static constexpr int AT_ONCE = 2;

  static DEVICE u32 encode(const float* v) {
    auto one = [](float value) { return larger(smaller(__float2int_rn(value), 127), -127) & 0xffu; };
    return one(v[0]) | one(v[1]) << 8;
  }
  static DEVICE float decode(const auto& pack, int i) { return static_cast<signed char>(pack.get(i)); }
  static DEVICE float dither(float value, u32 noise) {
    u32 fixed = smaller(multiply(magnitude_of(value), 65536.f), 0x1p23f);
    u32 rounded = __float_as_uint(float((fixed + noise) >> 16)) | (__float_as_uint(value) & ~MAGNITUDE);
    return value != value ? value : __uint_as_float(rounded);
  }
};

// Adding it rounds a small value to an integer, which the sum's low bits then hold in two's complement.
constexpr float ROUNDER = 0x1.8p23f;

// Sixteen integers, from LOWEST up. None of this uses the conversion unit, which has an eighth of the speed.
template <int LOWEST>
struct Integer4 {
  static constexpr int AT_ONCE = 8, LOWEST_CODE = LOWEST;
  static constexpr u32 SIGNS = LOWEST < 0 ? 0x88888888 : 0;  // flipped, they make codes count from LOWEST

  // NaN has no code, and saturates.
  static DEVICE u32 encode(const float* v) {
    u32 codes = 0;
    UNROLL
    for (int i = 7; i >= 0; i--) {
      float clipped = fmaxf(fminf(v[i], LOWEST + 15), LOWEST);
      codes = 16 * codes + __float_as_uint(add(clipped, ROUNDER - LOWEST));
    }
    return (codes - 0x11111111 * __float_as_uint(ROUNDER)) ^ SIGNS;
  }

  // Where it lies, a code is the units of a float32 with the right exponent. Four of them need no shift.
  static DEVICE float decode(const auto& pack, int i) {
    u32 four = (pack.words[i / 8] ^ SIGNS) >> (i & 4) * 4, place = i % 4 * 4;
    float base = 1 << (23 - place);
    return subtract(__uint_as_float(and_or(four, 0xf << place, __float_as_uint(base))), base - LOWEST);
  }

  // Scaled into float32's subnormals, a step is bit 16.
  static DEVICE float dither(float value, u32 noise) {
    u32 bits = __float_as_uint(multiply_toward_zero(fminf(value, 16), __uint_as_float(1 << 16)));
    return multiply(multiply(__uint_as_float((bits + noise) & 0xffff0000), 0x1p127f), 0x1p6f);
  }
};

template <>
struct Format<int4x2> : Integer4<-8> {
  static constexpr float LARGEST = 7.5f;
};

template <>
struct Format<uint4x2> : Integer4<0> {
  static constexpr float LARGEST = 15.f;
};

// rint(value) + zero, where that is near the codes. Adding first would move the ties.
DEVICE float round_and_add(float value, float zero) {
  return subtract(add(value, ROUNDER), subtract(ROUNDER, zero));
}

template <class T, int N>
DEVICE float decode(const Pack<T, N>& pack, int i) {
  return Format<T>::decode(pack, i);
}

template <class T, int N>
DEVICE Pack<T, N> encode(const float* values) {
  constexpr int AT_ONCE = Format<T>::AT_ONCE;
  Pack<T, N> pack = {};
  UNROLL
  for (int i = 0; i < N; i += AT_ONCE) {
    float some[AT_ONCE];
    UNROLL
    for (int j = 0; j < AT_ONCE; j++) some[j] = i + j < N ? values[i + j] : 0;
    pack.put(i, Format<T>::encode(some));
  }
  return pack;
}

// `f(value, i)` of each element, rounded to the same type.
template <class T, int N>
DEVICE Pack<T, N> mapped(const Pack<T, N>& pack, auto f) {
  float values[N];
  UNROLL
  for (int i = 0; i < N; i++) values[i] = f(decode(pack, i), i);
  return encode<T, N>(values);
}

// The sum of two packs, rounded to their type.
template <class T, int N>
DEVICE Pack<T, N> added(const Pack<T, N>& a, const Pack<T, N>& b) {
  return mapped(a, [&](float value, int i) { return add(value, decode(b, i)); });
}

// Rounds stochastically, by 16 random bits each.
template <class T, int N>
DEVICE Pack<T, N> encode(float* values, const Pack<u16, N>& noise) {
  if constexpr (requires { Format<T>::encode(values, noise.words); }) {
    Pack<T, N> pack = {};
    UNROLL
    for (int i = 0; i < N; i += Format<T>::AT_ONCE)
      pack.put(i, Format<T>::encode(values + i, noise.words + i / 2));
    return pack;
  } else {
    UNROLL
    for (int i = 0; i < N; i++) values[i] = Format<T>::dither(values[i], noise.get(i));
    return encode<T, N>(values);
  }
}

// Keeps NaN, which fminf would drop.
template <class T>
DEVICE float saturate(float value) {
  return fabsf(value) > Format<T>::LARGEST ? copysignf(Format<T>::LARGEST, value) : value;
}

// For the wider floats, which `encode` lets overflow.
template <class T, int N>
DEVICE Pack<T, N> encode_finite(const float* values) {
  if constexpr (__CUDA_ARCH__ >= 800 && sizeof(T) == 2 && N > 1) {
    Pack<T, N> pack = {};
#if __CUDA_ARCH__ >= 800
    UNROLL
    for (int i = 0; i < N; i += 2) {
      pack.words[i / 2] = SAME<T, float16> ? f32_to_finite_f16x2(values[i], values[i + 1])
                                           : f32_to_finite_bf16x2(values[i], values[i + 1]);
    }
#endif
    return pack;
  } else {
    float finite[N];
    UNROLL
    for (int i = 0; i < N; i++) finite[i] = saturate<T>(values[i]);
    return encode<T, N>(finite);
  }
}
