// A warp's sums, in strips of 16 rows of the tall operand by some rows of the wide one, and their promotion:
// FP8 tensor cores add with few bits, so each step's part is scaled and added in float32.
#pragma once
#include "matmul/operand.cuh"

// Which rows of each side a lane's sum i belongs to. See common/ptx_mma.cuh.
DEVICE int tall_row(int i) { return threadIdx.x % 32 / 4 + (i & 2) * 4; }
DEVICE int wide_row(int i) { return threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2; }

DEVICE int add(int a, int b) { return a + b; }

// How a pair of operands is summed. With EXACT, int32 cannot overflow over the whole depth.
template <class A, class B, bool EXACT>
struct Summing {
  static constexpr bool INTEGERS = SAME<typename A::Element, int8>, INNER = A::INNER || B::INNER;
  static constexpr bool PROMOTED = INNER || (sizeof(typename A::Element) == 1 && !(INTEGERS && EXACT));

  using Part = Either<INTEGERS, int, float>;  // what the tensor cores give
  using Sum = Either<PROMOTED, float, Part>;
};

// One step's inner scales for a lane's sums. `scale_of` takes a row of the strip.
template <class Tall>
struct TallFactors {
  float values[2];

  DEVICE void load(auto scale_of) {
    if constexpr (Tall::INNER) {
      values[0] = scale_of(Tall::UNIFORM ? 0 : tall_row(0));
      values[1] = Tall::UNIFORM ? values[0] : scale_of(tall_row(2));
    }
  }
  DEVICE float of_sum(int i) const { return values[i / 2 % 2]; }
};

template <class Wide, int N>
struct WideFactors {
  static constexpr int COUNT = Wide::UNIFORM ? (2 * N - 1) / Wide::SPACING + 1 : N / 2;
  float values[COUNT];

  DEVICE void load(auto scale_of) {
    UNROLL
    for (int i = 0; i < COUNT && Wide::INNER; i++) {
      values[i] = scale_of(Wide::UNIFORM ? i * Wide::SPACING : wide_row(i / 2 * 4 + i % 2));
    }
  }
  DEVICE float of_sum(int i) const {
    return values[Wide::UNIFORM ? 2 * i / Wide::SPACING : i / 4 * 2 + i % 2];
  }
};

// The compiler multiplies each distinct pair of scales once.
template <class Tall, class Wide, class Part, int N>
DEVICE void promote(float* sums, const Part (&parts)[N], const TallFactors<Tall>& tall,
                    const WideFactors<Wide, N>& wide) {
  UNROLL
  for (int i = 0; i < N; i++) {
    if constexpr (Tall::INNER && Wide::INNER) {
      accumulate(sums[i], parts[i], multiply(tall.of_sum(i), wide.of_sum(i)));
    } else if constexpr (Tall::INNER || Wide::INNER) {
      accumulate(sums[i], parts[i], either<Tall::INNER>(tall, wide).of_sum(i));
    } else {
      sums[i] = add(sums[i], float(parts[i]));
    }
  }
}
