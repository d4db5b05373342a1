// Widens a word of codes to pairs of float16, in whatever order takes the fewest instructions. That serves
// where the other operand of the MMA can be given the same order.
//
// AsFloat16<Code> has:
//   pair(word, which, zero_point)   one of the word's pairs, exactly. The zero point is a pair of float16
//   index(which, half)              which of the word's codes the low or high half of that pair is
//   GAIN                            the pairs are so many times too small
#pragma once
#include "mma/nibbles.cuh"

// FP8. Which two codes make a pair depends on the GPU, and not on the type.
template <class Code>
struct AsFloat16 {
#if __CUDA_ARCH__ >= 890
  static constexpr float GAIN = 1;

  static DEVICE constexpr int index(int which, int half) { return 2 * which + half; }

  static DEVICE u32 pair(u32 word, int which, u32 /*zero_point*/ = 0) {
    if constexpr (SAME<Code, float8_e5m2>) {
      return permute(word, 0, pick_bytes(4, 2 * which, 4, 2 * which + 1));  // the high byte of a float16
    } else {
      return e4m3x2_to_f16x2(half_of_word(word, which));
    }
  }
#else
  // The exponent is moved and not adjusted, and E4M3's bias is 7 where float16's is 15.
  static constexpr float GAIN = SAME<Code, float8_e4m3fn> ? 256 : 1;

  static DEVICE constexpr int index(int which, int half) { return 2 * half + 1 - which; }

  static DEVICE u32 pair(u32 word, int which, u32 /*zero_point*/ = 0) {
    constexpr u32 SIGNS = 0x8000'8000, MAGNITUDES = 0x7f00'7f00, LAST_BITS = 0x0100'0100;
    u32 in_odd_bytes = word << 8 * which;
    if constexpr (SAME<Code, float8_e5m2>) {
      return in_odd_bytes & (SIGNS | MAGNITUDES);  // E5M2 is the high byte of a float16
    } else {
      // E4M3's exponent is one bit shorter, so its magnitude moves down by one. Only NaN's magnitude is all
      // ones, and carries when 1 is added. That carry fills the exponent's top bit, which makes a NaN of
      // float16.
      u32 magnitudes = in_odd_bytes & MAGNITUDES;
      u32 nan_bits = (magnitudes + LAST_BITS) & SIGNS;
      return (in_odd_bytes & SIGNS) | (magnitudes | nan_bits) >> 1;
    }
  }
#endif
};

// With its sign bit flipped, a byte is code + 128. As the low byte of 1024, whose last bit is worth 1, it
// makes 1024 + 128 + code.
template <>
struct AsFloat16<int8> {
  static constexpr float GAIN = 1;

  static DEVICE constexpr int index(int which, int half) { return 2 * which + half; }

  static DEVICE u32 pair(u32 word, int which, u32 /*zero_point*/) {
    constexpr u32 SIGNS = 0x8080'8080, BASE_HIGH_BYTE = constant_bits<float16>(1024) >> 8;
    constexpr u32 ONES = constant_pair<float16>(1, 1), OFFSETS = constant_pair<float16>(-1152, -1152);
    u32 based = permute(word ^ SIGNS, BASE_HIGH_BYTE, pick_bytes(2 * which, 4, 2 * which + 1, 4));
    return multiply_add_pairs<float16>(based, ONES, OFFSETS);
  }
};

// 4-bit codes make a pair with the code that has the same place in the word's other half.
struct NibblePairs {
  static DEVICE constexpr int index(int which, int half) { return which + 4 * half; }
};

// As in `Nibbles`, a low nibble goes into the mantissa of 1024, and a high one into that of 64.
template <class Code>
  requires(SAME<Code, int4x2> || SAME<Code, uint4x2>)
struct AsFloat16<Code> : NibblePairs {
  static constexpr float GAIN = 1;

  static DEVICE u32 pair(u32 word, int which, u32 zero_point) {
    constexpr u32 ONES = constant_pair<float16>(1, 1), SIGNS = 0x8000'8000;
    constexpr u32 BASES[] = {constant_pair<float16>(1024, 1024), constant_pair<float16>(64, 64)};
    constexpr u32 SIGN_FLIPS = HAS_ZERO_POINT<Code> ? 0 : 0x0008'0008;  // after which the zero point is 8
    int high = which % 2;
    u32 based = and_xor(word >> which / 2 * 8, 0x000f'000f << 4 * high, BASES[high] | SIGN_FLIPS << 4 * high);
    u32 offsets = HAS_ZERO_POINT<Code>
                      ? multiply_add_pairs<float16>(zero_point, ONES | SIGNS, BASES[high] | SIGNS)
                      : BASES[high] | SIGN_FLIPS << 4 * high | SIGNS;
    return multiply_add_pairs<float16>(based, ONES, offsets);
  }
};

// E2M1's fields go to the low end of float16's exponent and the top of its mantissa. The exponent is not
// adjusted, and its bias is 1 where float16's is 15.
template <>
struct AsFloat16<float4_e2m1fn> : NibblePairs {
  static constexpr float GAIN = 1 << 14;

  static DEVICE u32 pair(u32 word, int which, u32 /*zero_point*/) {
    constexpr u32 SIGNS = 0x8080'8080, MAGNITUDES = 0x0e0e'0e0e;
    u32 high_bytes = which % 2 ? and_or(word, SIGNS, word >> 3 & MAGNITUDES)
                               : and_or(word << 4, SIGNS, word << 1 & MAGNITUDES);
    return permute(high_bytes, 0, pick_bytes(4, which / 2, 4, 2 + which / 2));
  }
};
