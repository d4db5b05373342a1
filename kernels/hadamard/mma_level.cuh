// A first level on tensor cores, for any radix K.
//
// The positions form a matrix of K rows, STRIDE apart, which is multiplied by one of +-1. That loses nothing:
// 16-bit inputs enter as they are, float32 ones as a sum of three bfloat16 values, and sums are float32.
//
// In an mma, lane 4g + t holds rows g and g + 8 of `a` and `c`, column g of `b` and columns 2t and 2t + 1 of
// `c`. We number the summed index so that it has 4t to 4t + 3 of that. Column g of the v-th mma is column
// g * RUN + v of the input, so that lanes load and store vectors.
#pragma once
#include "common/transpose.cuh"
#include "hadamard/register_level.cuh"

#if __CUDA_ARCH__ < 800
// The same product in software. Inlined at each of its calls, it would take half a minute to compile.
template <class T>
__device__ __noinline__ void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  int lane = threadIdx.x % 32;
  ROLLED
  for (int t = 0; t < 4; t++) {
    UNROLL
    for (int i = 0; i < 8; i++) {
      Pack<T, 2> row = {{__shfl_sync(~0u, a[i / 2], lane / 4 * 4 + t)}};
      Pack<T, 2> column = {{__shfl_sync(~0u, b[i / 4], lane % 4 * 8 + i % 2 * 4 + t)}};
      c[i % 4] = add(c[i % 4], multiply_add(decode(row, 0), decode(column, 0),
                                            multiply(decode(row, 1), decode(column, 1))));
    }
  }
}
#endif

// Makes a register of an mma's `a`, which is a pair of +-1, from a word of the table.
template <class T>
DEVICE u32 matrix_pair(u32 word, int pair) {
  return and_or(word << pair, PAIR_SIGNS, ONES<T>);
}

// A swath is 8 * RUN columns, and a share is HEIGHT times 16 rows of results. A warp's job is one share of
// one swath, which it sums in STEPS of 16 rows of the input. The butterflies with strides below DONE are
// taken on the way.
//
// Rows are twisted: of each eight, quad g has the one whose number is g with its three bits turned left by
// TWIST. The table has the matrix's rows in that order too. That spreads the stores over the banks.
template <class Config>
struct MmaLevel {
  using T = Config::Operand;
  static constexpr int TERMS = Config::TERMS, K = Config::RADIX, STRIDE = Config::STRIDE, RUN = Config::RUN;
  static constexpr int HEIGHT = Config::HEIGHT, TWIST = Config::TWIST, DONE = Config::DONE;
  static_assert(K % 4 == 0 && STRIDE % RUN == 0, "a lane takes four rows of one run");
  static_assert(HEIGHT <= 4 && RUN <= 8, "a word of the table has 16 pairs");

  static constexpr int STEPS = (K + 15) / 16, SHARES = (STEPS + HEIGHT - 1) / HEIGHT, SWATH = 8 * RUN;
  static constexpr bool MMA = true, STAGED = false;
  // A lane has two runs of each row's results. They are stored as one, unless they lie in different blocks.
  static constexpr int RESULTS = STRIDE > RUN ? 2 * RUN : RUN;

  using Sums = float[HEIGHT][RUN][4];  // an mma's four, for each column of a run

  static DEVICE constexpr u32 jobs(u32 positions) { return (positions / K + SWATH - 1) / SWATH * SHARES; }

  // The position of a column's first row. The blocks' matrices count as lying side by side.
  static DEVICE u32 start(u32 column) { return column / STRIDE * (K * STRIDE) + column % STRIDE; }

  // Makes a pair of element v of two rows, for each term. A term of a float32 is the upper half of what the
  // terms before it have left.
  template <class Row>
  static DEVICE void pair_up(const Row& low, const Row& high, int v, u32 (&terms)[TERMS]) {
    if constexpr (TERMS == 1) {
      terms[0] = gathered<T, 2>(v, [&](int row) { return row == 0 ? low : high; }).words[0];
    } else {
      float rest[] = {decode(low, v), decode(high, v)};
      UNROLL
      for (u32& term : terms) {
        term = __byte_perm(__float_as_uint(rest[0]), __float_as_uint(rest[1]), 0x7632);
        UNROLL
        for (float& value : rest)
          value = subtract(value, __uint_as_float(__float_as_uint(value) & 0xffff0000));
      }
    }
  }

  // What a lane needs for 16 of the K rows.
  template <class Value>
  struct Step {
    Pack<Value, RUN> rows[4];
    u32 matrix, flips;
  };

  template <class Value>
  static DEVICE void add_step(Sums& sums, const Step<Value>& step) {
    auto& [rows, matrix, flips] = step;
    UNROLL
    for (int v = 0; v < RUN; v++) {
      u32 b[2][TERMS];
      pair_up(rows[0], rows[1], v, b[0]);
      pair_up(rows[2], rows[3], v, b[1]);
      UNROLL
      for (int h = 0; h < HEIGHT; h++) {
        u32 a[4];
        UNROLL
        for (int i = 0; i < 4; i++) a[i] = matrix_pair<T>(matrix, 4 * h + i);
        // Tensor cores truncate their sums. Over many steps a float32 result would show that.
        float part[4] = {};
        UNROLL
        for (int term = TERMS - 1; term >= 0; term--) {
          mma<T>(TERMS == 3 ? part : sums[h][v], a,
                 {b[0][term] ^ pair_signs(flips, 2 * v), b[1][term] ^ pair_signs(flips, 2 * v + 1)});
        }
        if constexpr (TERMS == 3) {
          UNROLL
          for (int i = 0; i < 4; i++) sums[h][v][i] = add(sums[h][v][i], part[i]);
        }
      }
    }
  }

  // Does a job among so many positions, and calls `sink(position, results)`. The whole warp must call this.
  template <class Table>
  static DEVICE void run(u32 job, u32 positions, auto source, Table table, auto sink) {
    constexpr u32 SIGN_SWATHS = larger(Table::SIGN_PERIOD / (K * SWATH), 1);
    u32 lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    u32 swath = job / SHARES, share = job % SHARES;
    u32 column = swath * SWATH + g * RUN, columns = positions / K;
    auto reader = source(start(column) + 4 * t * STRIDE, column < columns && 4 * t < K);
    const u32* matrix = table.words + share * STEPS * 32 + lane;
    const u32* flips = table.words + Table::SIGNS_START + swath % SIGN_SWATHS * STEPS * 32 + lane;

    using Value = typename decltype(reader)::Value;
    auto load = [&](int step, bool whole) {  // only the last step may have fewer than 16 rows
      Step<Value> loaded = {.rows = {},
                            .matrix = read<u32>(matrix + 32 * step),
                            .flips = Table::SIGNS == Signs::Before ? read<u32>(flips + 32 * step) : 0};
      if (whole || 4 * t < K % 16) {
        UNROLL
        for (int j = 0; j < 4; j++) loaded.rows[j] = reader.template load<RUN>((16 * step + j) * STRIDE);
      }
      return loaded;
    };

    // Loads run DEPTH steps ahead of their use. Where the steps are too many to unroll, the last few still
    // are, so that the others need no checks.
    constexpr int DEPTH = smaller(STEPS, 2), WHOLE_STEPS = K / 16, MOST_UNROLLED = 11;
    constexpr int ROLLED_STEPS = STEPS <= MOST_UNROLLED ? 0 : (WHOLE_STEPS - DEPTH) / DEPTH * DEPTH;
    Sums sums = {};
    Step<Value> ahead[DEPTH];
    UNROLL
    for (int step = 0; step < DEPTH; step++) ahead[step] = load(step, step < WHOLE_STEPS);
    auto take_step = [&](int step, int slot, bool rolled) {
      Step<Value> current = ahead[slot];
      int later = step + DEPTH;
      if (rolled || later < STEPS) ahead[slot] = load(later, rolled || later < WHOLE_STEPS);
      add_step(sums, current);
    };
    ROLLED
    for (int step = 0; step < ROLLED_STEPS; step += DEPTH) {
      UNROLL
      for (int slot = 0; slot < DEPTH; slot++) take_step(step + slot, slot, true);
    }
    UNROLL
    for (int step = ROLLED_STEPS; step < STEPS; step++) take_step(step, step % DEPTH, false);

    // Each mma leaves this lane two columns of two rows, which are 8 apart.
    UNROLL
    for (int i = 0; i < 2 * HEIGHT; i++) {
      int h = i / 2, lower = i % 2;
      u32 row = 16 * HEIGHT * share + 8 * i + ((g << TWIST | g >> (3 - TWIST)) & 7);  // twisted
      UNROLL
      for (int first = 0; first < 2 * RUN; first += RESULTS) {
        float results[RESULTS];
        UNROLL
        for (int j = 0; j < RESULTS; j++) results[j] = sums[h][j % RUN][2 * lower + (first + j) / RUN];
        butterflies<1, DONE>(results);
        column = swath * SWATH + 2 * t * RUN + first;
        if (row < K && column < columns) sink(start(column) + row * STRIDE, results);
      }
    }
  }
};
