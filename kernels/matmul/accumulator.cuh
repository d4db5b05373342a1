// A warp's accumulators, and their promotion.
//
// An MMA computes lhs @ rhs.T, and either of a product's operands can be the lhs. The tensor cores take the
// lhs 16 rows to a warp, and can take it from registers. They take the rhs 8 rows at a time, which wastes
// less of an operand with few rows. The kernels therefore often make b the lhs, and compute the transpose of
// a tile.
//
// FP8 tensor cores add with too few bits for a long sum, and inner scales change from step to step. So there
// the tensor cores sum at most one step at a time. Promotion scales these partial sums, and adds them to
// accumulators in float32.
#pragma once
#include "matmul/operand.cuh"

// For 16 rows of the lhs and 2N of the rhs, a lane has N accumulators. Each four of them belong to the next 8
// rows of the rhs, as common/ptx_mma.cuh lays them out. These give the two rows that accumulator i
// multiplies.
DEVICE int lhs_row(int i) { return threadIdx.x % 32 / 4 + (i & 2) * 4; }
DEVICE int rhs_row(int i) { return threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2; }

// With this, `add` takes either type of accumulator.
DEVICE int add(int a, int b) { return a + b; }

// How the product of two operands is accumulated. FITS_INT32 says that K is too short for int8 codes to
// overflow an int32.
template <class A, class B, bool FITS_INT32>
struct Accumulation {
  static constexpr bool INTEGERS = SAME<typename A::MmaType, int8>;
  static constexpr bool FLOAT8 = sizeof(typename A::MmaType) == 1 && !INTEGERS;
  static constexpr bool INNER_SCALES = A::INNER_SCALES || B::INNER_SCALES;
  static constexpr bool PROMOTES = INNER_SCALES || FLOAT8 || (INTEGERS && !FITS_INT32);

  using Partial = Either<INTEGERS, int, float>;  // what the tensor cores give
  using Accumulator = Either<PROMOTES, float, Partial>;
};

// One step's inner scales for a lane's two rows of the lhs.
template <class Lhs>
struct LhsScales {
  float values[2];

  // `scale_of` takes one of the warp's 16 rows.
  DEVICE void load(auto scale_of) {
    if constexpr (Lhs::INNER_SCALES && Lhs::UNIFORM_SCALES) {
      values[0] = scale_of(0);
      values[1] = values[0];
    } else if constexpr (Lhs::INNER_SCALES) {
      values[0] = scale_of(lhs_row(0));
      values[1] = scale_of(lhs_row(2));
    }
  }

  DEVICE float of_accumulator(int i) const { return values[i / 2 % 2]; }
};

// One step's inner scales for the rhs rows of a lane's N accumulators. If they are uniform, there is one for
// each run of the warp's rows that share it. Otherwise there are two for each four accumulators.
template <class Rhs, int N>
struct RhsScales {
  static constexpr int WARP_ROWS = 2 * N;
  static constexpr int COUNT = Rhs::UNIFORM_SCALES ? (WARP_ROWS - 1) / Rhs::ROWS_PER_SCALE + 1 : N / 2;

  float values[COUNT];

  // One of the WARP_ROWS that has value i.
  static DEVICE int row_of(int i) {
    int accumulator = i / 2 * 4 + i % 2;  // the first with this row
    return Rhs::UNIFORM_SCALES ? i * Rhs::ROWS_PER_SCALE : rhs_row(accumulator);
  }

  // `scale_of` takes one of the WARP_ROWS.
  DEVICE void load(auto scale_of) {
    if constexpr (Rhs::INNER_SCALES) {
      UNROLL
      for (int i = 0; i < COUNT; i++) values[i] = scale_of(row_of(i));
    }
  }

  DEVICE float of_accumulator(int i) const {
    return values[Rhs::UNIFORM_SCALES ? 2 * i / Rhs::ROWS_PER_SCALE : i / 4 * 2 + i % 2];
  }
};

// Adds one step's partial sums, times their inner scales, to the accumulators.
template <class Lhs, class Rhs, class Partial, int N>
DEVICE void promote(float* accumulators, const Partial (&partials)[N], const LhsScales<Lhs>& lhs_scales,
                    const RhsScales<Rhs, N>& rhs_scales) {
  UNROLL
  for (int i = 0; i < N; i++) {
    if constexpr (Lhs::INNER_SCALES && Rhs::INNER_SCALES) {
      // The compiler multiplies each distinct pair of scales only once.
      accumulate(accumulators[i], partials[i],
                 multiply(lhs_scales.of_accumulator(i), rhs_scales.of_accumulator(i)));
    } else if constexpr (Lhs::INNER_SCALES) {
      accumulate(accumulators[i], partials[i], lhs_scales.of_accumulator(i));
    } else if constexpr (Rhs::INNER_SCALES) {
      accumulate(accumulators[i], partials[i], rhs_scales.of_accumulator(i));
    } else {
      accumulators[i] = add(accumulators[i], float(partials[i]));
    }
  }
}
