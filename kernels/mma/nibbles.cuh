// Decodes 4-bit codes to pairs of float16 or bfloat16 in a few instructions, none of which is a conversion.
//
// A word holds 8 codes, and each of its bytes becomes a pair. Each code goes into the mantissa of a constant,
// so that the float is that constant plus the code. One multiply-add for the pair then takes the constant out
// again. Every step is exact.
//
// `decode_word` gives all four pairs of a word. `decode` is for four lanes that have all read the same two
// words. From each, lane 4g + t takes only byte t, because an MMA's fragment expects columns 2t and 2t + 1
// there.
#pragma once
#include "formats/elements.cuh"

// The bits of a float16 or bfloat16 constant. It must be zero, or normal and exact in that type.
template <class Value>
DEVICE constexpr u32 constant_bits(double number) {
  constexpr int MANTISSA_BITS = SAME<Value, float16> ? 10 : 7;
  constexpr int EXPONENT_BIAS = SAME<Value, float16> ? 15 : 127;
  if (number == 0) return 0;
  u32 sign = number < 0;
  double significand = sign ? -number : number;
  u32 exponent = EXPONENT_BIAS;
  for (; significand >= 2; significand /= 2) exponent++;
  for (; significand < 1; significand *= 2) exponent--;
  return sign << 15 | exponent << MANTISSA_BITS | u32((significand - 1) * (1 << MANTISSA_BITS));
}

// Two such constants in one register.
template <class Value>
DEVICE constexpr u32 constant_pair(double low, double high) {
  return constant_bits<Value>(low) | constant_bits<Value>(high) << 16;
}

// Adding -0 changes no product, not even the sign of a zero.
constexpr u32 MINUS_ZEROS = 0x8000'8000;

// The last argument of `permute`. It names the source of each byte of the result, from the lowest up: 0 to 3
// are the bytes of the first word, and 4 to 7 those of the second.
DEVICE constexpr u32 pick_bytes(u32 byte0, u32 byte1, u32 byte2 = 0, u32 byte3 = 0) {
  return byte0 | byte1 << 4 | byte2 << 8 | byte3 << 12;
}

// Integer codes, as (code - zero point) / GAIN.
//
// Both halves of a register get the byte. The low half keeps the low nibble, which is its code. The
// high half keeps the high nibble where it lies, which is 16 times its code.
template <class Code, class Value, bool HAS_ZERO_POINTS>
struct Nibbles {
  static constexpr bool FLOAT16 = SAME<Value, float16>;
  static constexpr u32 NIBBLE_MASK = 0x00f0'000f;

  // In float16, the last bit of 1024 is worth 1 and that of 64 is worth 1/16. With these bases, the two
  // halves are 1024 + code and 64 + code.
  //
  // bfloat16's mantissa has no room for the high nibble. But from zero up, through the subnormals and the
  // lowest normal exponent, its bits count in even steps of 2^-133. So its bases are zero, and it is
  // multiplied up instead. Its largest power of two is 2^127, which leaves the codes 64 times too small.
  static constexpr double LOW_BASE = FLOAT16 ? 1024 : 0;
  static constexpr double HIGH_BASE = FLOAT16 ? 64 : 0;
  static constexpr u32 MULTIPLIERS =
      FLOAT16 ? constant_pair<Value>(1, 1) : constant_pair<Value>(0x1p127, 0x1p123);
  static constexpr float GAIN = FLOAT16 ? 1 : 64;

  // Codes with no zero point are in two's complement. With the sign bit flipped they are unsigned codes,
  // whose zero point is 8.
  static constexpr u32 SIGN_FLIPS = HAS_ZERO_POINTS ? 0 : 0x0080'0008;

  // `zero_point` is a Value, in both halves.
  static DEVICE u32 pair_of(u32 word, u32 byte, u32 zero_point) {
    constexpr u32 BASES = constant_pair<Value>(LOW_BASE, HIGH_BASE);
    constexpr u32 MINUS_BASES = constant_pair<Value>(-LOW_BASE, -HIGH_BASE);
    constexpr u32 MINUS_ONE_OVER_GAIN = constant_pair<Value>(-1 / GAIN, -1 / GAIN);
    constexpr u32 EIGHTS = constant_pair<Value>(8, 8);
    u32 offsets =
        multiply_add_pairs<Value>(HAS_ZERO_POINTS ? zero_point : EIGHTS, MINUS_ONE_OVER_GAIN, MINUS_BASES);
    u32 byte_in_both_halves = permute(word, 0, byte * pick_bytes(1, 0, 1, 0));
    u32 based = and_xor(byte_in_both_halves, NIBBLE_MASK, BASES | SIGN_FLIPS);
    return multiply_add_pairs<Value>(based, MULTIPLIERS, offsets);
  }

  static DEVICE void decode_word(u32 (&pairs)[4], u32 word, u32 zero_point) {
    UNROLL
    for (int i = 0; i < 4; i++) pairs[i] = pair_of(word, i, zero_point);
  }

  static DEVICE void decode(u32 (&pairs)[2], const u32* words, u32 zero_point) {
    UNROLL
    for (int i = 0; i < 2; i++) pairs[i] = pair_of(words[i], threadIdx.x % 4, zero_point);
  }
};

// Four bytes of a table of E2M1 values. An entry is 2 * (value + 6), a whole number from 0 to 24.
DEVICE constexpr u32 e2m1_entries(double v0, double v1, double v2, double v3) {
  return u32(2 * v0 + 12) | u32(2 * v1 + 12) << 8 | u32(2 * v2 + 12) << 16 | u32(2 * v3 + 12) << 24;
}

// E2M1 codes.
//
// Four codes serve as `permute`'s choices, and so look themselves up in a table of 8 bytes. A code with
// its sign bit set asks for the sign of the entry instead, and gets 0. So one lookup serves the positive
// codes, and another with the signs flipped serves the negative ones.
template <class Value>
struct Nibbles<float4_e2m1fn, Value, false> {
  static constexpr float GAIN = 1;
  static constexpr u32 SIGNS = 0x8888;
  static constexpr u32 POSITIVE_LOW = e2m1_entries(0, 0.5, 1, 1.5);
  static constexpr u32 POSITIVE_HIGH = e2m1_entries(2, 3, 4, 6);
  static constexpr u32 NEGATIVE_LOW = e2m1_entries(-0, -0.5, -1, -1.5);
  static constexpr u32 NEGATIVE_HIGH = e2m1_entries(-2, -3, -4, -6);

  // The last bit of this number is worth 1. With an entry as its low byte it is BASE + 2 * (value + 6).
  static constexpr double BASE = SAME<Value, float16> ? 1024 : 128;

  // Gives two pairs, from the low half of `codes`.
  static DEVICE void look_up(u32* pairs, u32 codes) {
    constexpr u32 BASE_HIGH_BYTE = constant_bits<Value>(BASE) >> 8;
    constexpr u32 HALVES = constant_pair<Value>(0.5, 0.5);
    constexpr u32 OFFSETS = constant_pair<Value>(-BASE / 2 - 6, -BASE / 2 - 6);
    u32 positives = permute(held(POSITIVE_LOW), POSITIVE_HIGH, codes);
    u32 negatives = permute(held(NEGATIVE_LOW), NEGATIVE_HIGH, codes ^ SIGNS);
    u32 entries = positives + negatives;
    UNROLL
    for (int i = 0; i < 2; i++) {
      u32 based = permute(entries, BASE_HIGH_BYTE, pick_bytes(2 * i, 4, 2 * i + 1, 4));
      pairs[i] = multiply_add_pairs<Value>(based, HALVES, OFFSETS);
    }
  }

  static DEVICE void decode_word(u32 (&pairs)[4], u32 word, u32 /*zero_point*/) {
    look_up(pairs, word);
    look_up(pairs + 2, word >> 16);
  }

  static DEVICE void decode(u32 (&pairs)[2], const u32* words, u32 /*zero_point*/) {
    u32 t = threadIdx.x % 4;
    look_up(pairs, permute(words[0], words[1], t * pick_bytes(1, 1) + pick_bytes(0, 4)));  // byte t of each
  }
};
