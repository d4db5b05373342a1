// One warp's MMA, for any pair of types that the tensor cores take as they are or as float16.
#pragma once
#include "common/ptx_mma.cuh"
#include "mma/nibbles.cuh"

// Widens a word of four FP8 codes to two pairs of float16. Which two codes make a pair depends on the GPU,
// and not on the type. The results are GAIN times too small.
template <class Code>
struct Float8AsFloat16 {
#if __CUDA_ARCH__ >= 890
  static constexpr float GAIN = 1;

  static DEVICE u32 pair(u32 word, int which) {
    if constexpr (SAME<Code, float8_e5m2>) {
      return permute(word, 0, pick_bytes(4, 2 * which, 4, 2 * which + 1));  // the high byte of a float16
    } else {
      return e4m3x2_to_f16x2(half_of_word(word, which));
    }
  }
#else
  // The exponent is moved and not adjusted, and E4M3's bias is 7 where float16's is 15.
  static constexpr float GAIN = SAME<Code, float8_e4m3fn> ? 256 : 1;

  static DEVICE u32 pair(u32 word, int which) {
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

// Without NATIVE_MMA the operands are FP8, and are widened. The sums are then GAIN times too small.
template <class Lhs, class Rhs, bool NATIVE_MMA>
struct TensorCores {
  static constexpr float GAIN = NATIVE_MMA ? 1 : Float8AsFloat16<Lhs>::GAIN * Float8AsFloat16<Rhs>::GAIN;

  // c += lhs @ rhs.T, for 32 bytes of 16 rows of the lhs and of 8 rows of the rhs.
  template <class Partial>
  static DEVICE void multiply(Partial (&c)[4], const u32 (&lhs)[4], const u32 (&rhs)[2]) {
    if constexpr (NATIVE_MMA) {
      warp_mma<Lhs, Rhs>(c, lhs, rhs);
    } else {
      UNROLL
      for (int which = 0; which < 2; which++) {
        auto x = [&](int i) { return Float8AsFloat16<Lhs>::pair(lhs[i], which); };
        auto y = [&](int i) { return Float8AsFloat16<Rhs>::pair(rhs[i], which); };
        warp_mma<float16, float16>(c, {x(0), x(1), x(2), x(3)}, {y(0), y(1)});
      }
    }
  }
};
