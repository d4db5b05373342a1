// One warp's MMA, for any pair of types that the tensor cores take as they are or as float16.
#pragma once
#include "common/ptx_mma.cuh"
#include "mma/widening.cuh"

// Without NATIVE_MMA the operands are FP8, and are widened. The sums are then GAIN times too small.
template <class Lhs, class Rhs, bool NATIVE_MMA>
struct TensorCores {
  static constexpr float GAIN = NATIVE_MMA ? 1 : AsFloat16<Lhs>::GAIN * AsFloat16<Rhs>::GAIN;

  // c += lhs @ rhs.T, for 32 bytes of 16 rows of the lhs and of 8 rows of the rhs.
  template <class Partial>
  static DEVICE void multiply(Partial (&c)[4], const u32 (&lhs)[4], const u32 (&rhs)[2]) {
    if constexpr (NATIVE_MMA) {
      warp_mma<Lhs, Rhs>(c, lhs, rhs);
    } else {
      UNROLL
      for (int which = 0; which < 2; which++) {
        auto x = [&](int i) { return AsFloat16<Lhs>::pair(lhs[i], which); };
        auto y = [&](int i) { return AsFloat16<Rhs>::pair(rhs[i], which); };
        warp_mma<float16, float16>(c, {x(0), x(1), x(2), x(3)}, {y(0), y(1)});
      }
    }
  }

  // The same for two words of a lane's chunks, from `word` on: of rows g and g + 8 of the lhs, and row g of
  // the rhs. An MMA expects other columns there. But a sum does not depend on the order of its columns, so it
  // is enough that both operands have the same ones.
  template <class Partial>
  static DEVICE void multiply(Partial (&c)[4], const Vector<4>& upper, const Vector<4>& lower,
                              const Vector<4>& rhs, int word) {
    u32 fragment[4] = {upper.words[word], lower.words[word], upper.words[word + 1], lower.words[word + 1]};
    multiply(c, fragment, {rhs.words[word], rhs.words[word + 1]});
  }
};
