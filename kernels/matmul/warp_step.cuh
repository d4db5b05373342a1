// One step of one warp of the portable kernel, with the best instructions that the GPU has for the operands.
//
// b is the MMA's lhs, and a is its rhs (accumulator.cuh). The warp has FRAGMENTS times 16 rows of b and 2N
// rows of a, so a lane has [FRAGMENTS][N] accumulators. A step's constructor starts loading its scales from
// global memory, and `multiply_panels` follows once its panels have landed.
#pragma once
#include "matmul/decoder.cuh"
#include "mma/tensor_cores.cuh"

// Adds the products of two chunks of each row to a warp's accumulators. `lhs(f)` gives fragment f of the lhs,
// and the rhs is read here. `mma(c, lhs, rhs)` multiplies 16 rows by 8.
template <class Accumulator, int FRAGMENTS, int N>
DEVICE void multiply_fragments(Accumulator (&accumulators)[FRAGMENTS][N], auto lhs, auto& rhs_panel,
                               int first_rhs_row, int first_chunk, auto mma) {
  constexpr int RHS_FRAGMENTS = 2 * N / FRAGMENT_ROWS;
  u32 rhs[RHS_FRAGMENTS][4];
  UNROLL
  for (int i = 0; i < RHS_FRAGMENTS; i++)
    load_fragment(rhs[i], rhs_panel, first_rhs_row + FRAGMENT_ROWS * i, first_chunk);
  UNROLL
  for (int f = 0; f < FRAGMENTS; f++) {
    // An MMA takes half of an rhs fragment: the even registers hold its first 8 rows, and the odd the rest.
    UNROLL
    for (int i = 0; i < 2 * RHS_FRAGMENTS; i++) {
      u32 eight_rows[2] = {rhs[i / 2][i % 2], rhs[i / 2][i % 2 + 2]};
      mma(reinterpret_cast<Accumulator(&)[4]>(accumulators[f][4 * i]), lhs(f), eight_rows);
    }
  }
}

// For weights that must be decoded.
template <class A, class B, int FRAGMENTS, int N>
struct DecodingStep {
  using Decoder = ::Decoder<B>;
  using Value = A::MmaType;

  // For the lane's two rows of each fragment.
  B::template BlockScales<B::STEP_BLOCKS> scales[FRAGMENTS][2];

  // The warp's rows begin at `b_row` in the array b.
  DEVICE DecodingStep(const A&, const B& b, int batch, int b_row, int /*a_row*/, int step) {
    if constexpr (B::DECODER_SCALES) {
      UNROLL
      for (int i = 0; i < 2 * FRAGMENTS; i++) {
        int row = b_row + 8 * i + lhs_row(0);
        scales[i / 2][i % 2] = b.template load_scales<B::STEP_BLOCKS>(batch, row, step * B::STEP_BLOCKS);
      }
    }
  }

  // The warp's rows begin at `b_row` and `a_row` in the panels.
  DEVICE void multiply_panels(float (&accumulators)[FRAGMENTS][N], auto& b_panel, int b_row, auto& a_panels,
                              int a_row) const {
    UNROLL
    for (int panel = 0; panel < B::A_PANELS; panel++) {
      u32 decoded[FRAGMENTS][PANEL_MMAS][4];
      UNROLL
      for (int f = 0; f < FRAGMENTS; f++) {
        auto factors = [&](int half) {
          int first_block = panel * PANEL_COLS / B::BLOCK_WIDTH;
          return Decoder::template factors_of<Decoder::PANEL_BLOCKS>(scales[f][half], first_block);
        };
        RowCursor cursor(&b_panel, 0, b_row + FRAGMENT_ROWS * f + lhs_row(0));
        auto codes = Decoder::read_codes(cursor, panel);
        Decoder::decode_fragments(decoded[f], codes, {factors(0), factors(1)});
      }
      UNROLL
      for (int i = 0; i < PANEL_MMAS; i++) {
        auto lhs = [&](int f) -> auto& { return decoded[f][i]; };
        auto mma = [](auto& c, auto& x, auto& y) { warp_mma<Value, Value>(c, x, y); };
        multiply_fragments(accumulators, lhs, a_panels[panel], a_row, i * FRAGMENT_CHUNKS, mma);
      }
    }
  }
};

// For operands that need no decoder. NATIVE_MMA says that the tensor cores take their type. If they do not,
// FP8 is widened to float16, and wider floats are multiplied with no tensor core.
template <class A, class B, bool NATIVE_MMA, int FRAGMENTS, int N>
struct DirectStep {
  using LhsType = B::MmaType;
  using RhsType = A::MmaType;
  using Partial = Either<SAME<LhsType, int8>, int, float>;
  using TensorCores = ::TensorCores<LhsType, RhsType, NATIVE_MMA>;
  static constexpr bool EIGHT_BITS = sizeof(LhsType) == 1;

  LhsScales<B> lhs_scales[FRAGMENTS];
  RhsScales<A, N> rhs_scales;

  // The warp's rows begin at `b_row` and `a_row` in the arrays.
  DEVICE DirectStep(const A& a, const B& b, int batch, int b_row, int a_row, int step) {
    UNROLL
    for (int f = 0; f < FRAGMENTS; f++) {
      lhs_scales[f].load([&](int row) { return b.scale(batch, b_row + FRAGMENT_ROWS * f + row, step); });
    }
    rhs_scales.load([&](int row) { return a.scale(batch, a_row + row, step); });
  }

  // The warp's rows begin at `b_row` and `a_row` in the panels.
  template <class Accumulator>
  DEVICE void multiply_panels(Accumulator (&accumulators)[FRAGMENTS][N], auto& b_panel, int b_row,
                              auto& a_panels, int a_row) const {
    constexpr bool PROMOTES = EIGHT_BITS && SAME<Accumulator, float>;
    if constexpr (PROMOTES) {
      Partial partials[FRAGMENTS][N] = {};
      multiply_unscaled(partials, b_panel, b_row, a_panels[0], a_row);
      UNROLL
      for (int f = 0; f < FRAGMENTS; f++) {
        if constexpr (TensorCores::GAIN != 1) {
          UNROLL
          for (int i = 0; i < N; i++) partials[f][i] = multiply(partials[f][i], TensorCores::GAIN);
        }
        promote(accumulators[f], partials[f], lhs_scales[f], rhs_scales);
      }
    } else {
      multiply_unscaled(accumulators, b_panel, b_row, a_panels[0], a_row);
    }
  }

  static DEVICE void multiply_unscaled(Partial (&results)[FRAGMENTS][N], auto& b_panel, int b_row,
                                       auto& a_panel, int a_row) {
    if constexpr (NATIVE_MMA || EIGHT_BITS) {
      UNROLL
      for (int chunk = 0; chunk < STEP_CHUNKS; chunk += FRAGMENT_CHUNKS) {
        u32 fragments[FRAGMENTS][4];
        UNROLL
        for (int f = 0; f < FRAGMENTS; f++)
          load_fragment(fragments[f], b_panel, b_row + FRAGMENT_ROWS * f, chunk);
        auto lhs = [&](int f) -> auto& { return fragments[f]; };
        auto mma = [](auto& c, auto& x, auto& y) { TensorCores::multiply(c, x, y); };
        multiply_fragments(results, lhs, a_panel, a_row, chunk, mma);
      }
    } else {
      ROLLED
      for (int chunk = 0; chunk < STEP_CHUNKS; chunk++)
        multiply_by_lanes(results, b_panel, b_row, a_panel, a_row, chunk);
    }
  }

  // Each lane adds one chunk's products to its own accumulators, by plain multiply-adds.
  static DEVICE void multiply_by_lanes(Partial (&results)[FRAGMENTS][N], auto& b_panel, int b_row,
                                       auto& a_panel, int a_row, int chunk) {
    constexpr int CHUNK_COLS = CHUNK_BYTES / sizeof(LhsType);
    auto read_values = [&](auto& panel, int row) {
      return relabel<LhsType, CHUNK_COLS>(read_shared(panel.chunk(row, chunk)));
    };
    UNROLL
    for (int f = 0; f < FRAGMENTS; f++) {
      UNROLL
      for (int i = 0; i < N; i++) {
        auto lhs = read_values(b_panel, b_row + FRAGMENT_ROWS * f + lhs_row(i));
        auto rhs = read_values(a_panel, a_row + rhs_row(i));
        UNROLL
        for (int col = 0; col < CHUNK_COLS; col++)
          accumulate(results[f][i], decode(lhs, col), decode(rhs, col));
      }
    }
  }
};
