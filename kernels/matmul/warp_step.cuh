// One step of one warp of the portable kernel, with the best instructions that the GPU has for the operands.
//
// b is the MMA's lhs, and a is its rhs (accumulator.cuh). The warp has FRAGMENTS times 16 rows of b and 2N
// rows of a, so a lane has [FRAGMENTS][N] accumulators. A step's constructor starts loading its scales from
// global memory, and `multiply_panels` follows once its panels have landed.
#pragma once
#include "common/ptx_mma.cuh"
#include "matmul/decoder.cuh"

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

// Widens FP8 codes to float16, for tensor cores that take no FP8. The results are GAIN times too small.
template <class Code>
struct Float8AsFloat16 {
  // The exponent is moved and not adjusted, and E4M3's bias is 7 where float16's is 15.
  static constexpr float GAIN = SAME<Code, float8_e4m3fn> ? 256 : 1;

  // Takes the codes in a word's bytes 1 and 3 to a pair.
  static DEVICE u32 from_odd_bytes(u32 word) {
    constexpr u32 SIGNS = 0x8000'8000, MAGNITUDES = 0x7f00'7f00, LAST_BITS = 0x0100'0100;
    if constexpr (SAME<Code, float8_e5m2>) {
      return word & (SIGNS | MAGNITUDES);  // E5M2 is the high byte of a float16
    } else {
      // E4M3's exponent is one bit shorter, so its magnitude moves down by one. Only NaN's magnitude is all
      // ones, and carries when 1 is added. That carry fills the exponent's top bit, which makes a NaN of
      // float16.
      u32 magnitudes = word & MAGNITUDES;
      u32 nan_bits = (magnitudes + LAST_BITS) & SIGNS;
      return (word & SIGNS) | (magnitudes | nan_bits) >> 1;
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
        if constexpr (!NATIVE_MMA) {
          constexpr float GAIN = Float8AsFloat16<LhsType>::GAIN * Float8AsFloat16<RhsType>::GAIN;
          UNROLL
          for (int i = 0; i < N; i++) partials[f][i] = multiply(partials[f][i], GAIN);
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
        auto mma = [](auto& c, auto& x, auto& y) { multiply_on_tensor_cores(c, x, y); };
        multiply_fragments(results, lhs, a_panel, a_row, chunk, mma);
      }
    } else {
      ROLLED
      for (int chunk = 0; chunk < STEP_CHUNKS; chunk++)
        multiply_by_lanes(results, b_panel, b_row, a_panel, a_row, chunk);
    }
  }

  static DEVICE void multiply_on_tensor_cores(Partial (&c)[4], const u32 (&lhs)[4], const u32 (&rhs)[2]) {
    if constexpr (NATIVE_MMA) {
      warp_mma<LhsType, RhsType>(c, lhs, rhs);
    } else {
      // One MMA of float16 takes the odd columns of both operands, and another takes the even ones.
      UNROLL
      for (int shift = 0; shift <= 8; shift += 8) {
        auto x = [&](int i) { return Float8AsFloat16<LhsType>::from_odd_bytes(lhs[i] << shift); };
        auto y = [&](int i) { return Float8AsFloat16<RhsType>::from_odd_bytes(rhs[i] << shift); };
        warp_mma<float16, float16>(c, {x(0), x(1), x(2), x(3)}, {y(0), y(1)});
      }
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
