// One step of a warp's product from panels, with the best instructions that a GPU has for the elements.
//
// A step loads its scales when it is made, and `add`s to STRIPS strips once its panels have landed.
#pragma once
#include "common/ptx_mma.cuh"
#include "matmul/decoder.cuh"

// The FP8 codes in a word's odd bytes, as two float16 that are GAIN times too small.
template <class Code>
struct Widened {
  static constexpr float GAIN = SAME<Code, float8_e4m3fn> ? 256 : 1;

  static DEVICE u32 odd_bytes(u32 word) {
    if constexpr (SAME<Code, float8_e5m2>) return word & 0xff00ff00;
    u32 magnitudes = word & 0x7f007f00, nans = (magnitudes + 0x01000100) & 0x80008000;
    return (word & 0x80008000) | (magnitudes | nans) >> 1;
  }
};

// 32 bytes of each row, from `chunk` on. `a` has the tall operand's, and `mma(c, a, b)` multiplies 16 rows
// by 8.
template <class Sum, int STRIPS, int N>
DEVICE void multiply_strips(Sum (&sums)[STRIPS][N], auto a, auto& wide, int left, int chunk, auto mma) {
  u32 b[N / 8][4];
  UNROLL
  for (int j = 0; j < N / 8; j++) load_fragment(b[j], wide, left + 16 * j, chunk);
  UNROLL
  for (int s = 0; s < STRIPS; s++) {
    UNROLL
    for (int j = 0; j < N / 4; j++) {
      u32 half[2] = {b[j / 2][j % 2], b[j / 2][j % 2 + 2]};
      mma(reinterpret_cast<Sum(&)[4]>(sums[s][4 * j]), a(s), half);
    }
  }
}

template <class A, class B, int STRIPS, int N>
struct DecodingStep {
  using Decoder = ::Decoder<B>;
  using Value = A::Element;

  B::template Groups<B::GROUPS> groups[STRIPS][2];

  DEVICE DecodingStep(const A&, const B& b, int batch, int top, int, int step) {
    UNROLL
    for (int i = 0; i < 2 * STRIPS && B::GROUPED; i++) {
      groups[i / 2][i % 2] = b.template groups<B::GROUPS>(batch, top + 8 * i + tall_row(0), step * B::GROUPS);
    }
  }

  DEVICE void add(float (&sums)[STRIPS][N], auto& codes, int top, auto& wide, int left) const {
    UNROLL
    for (int p = 0; p < B::PANELS; p++) {
      u32 operands[STRIPS][4][4];
      UNROLL
      for (int s = 0; s < STRIPS; s++) {
        auto factors = [&](int lower) {
          return Decoder::template factors<Decoder::PANEL_GROUPS>(groups[s][lower], 64 * p / B::GROUP);
        };
        Decoder::decode_rows(operands[s],
                             Decoder::load(RowCursor(&codes, 0, top + 16 * s + tall_row(0)), 64 * p),
                             {factors(0), factors(1)});
      }
      UNROLL
      for (int k = 0; k < 4; k++) {
        multiply_strips(
            sums, [&](int s) -> auto& { return operands[s][k]; }, wide[p], left, 2 * k,
            [](auto& c, auto& a, auto& b) { warp_mma<Value, Value>(c, a, b); });
      }
    }
  }
};

// Without NATIVE, FP8 is widened to float16, and wider floats take no tensor core.
template <class A, class B, bool NATIVE, int STRIPS, int N>
struct DirectStep {
  using Tall = B::Element;
  using Wide = A::Element;
  using Part = Either<SAME<Tall, int8>, int, float>;

  TallFactors<B> tall_factors[STRIPS];
  WideFactors<A, N> wide_factors;

  DEVICE DirectStep(const A& a, const B& b, int batch, int top, int left, int step) {
    UNROLL
    for (int s = 0; s < STRIPS; s++)
      tall_factors[s].load([&](int row) { return b.scale(batch, top + 16 * s + row, step); });
    wide_factors.load([&](int row) { return a.scale(batch, left + row, step); });
  }

  template <class Sum>
  DEVICE void add(Sum (&sums)[STRIPS][N], auto& tall, int top, auto& wide, int left) const {
    if constexpr (sizeof(Tall) == 1 && SAME<Sum, float>) {
      Part parts[STRIPS][N] = {};
      add_unscaled(parts, tall, top, wide[0], left);
      UNROLL
      for (int s = 0; s < STRIPS; s++) {
        UNROLL
        for (int i = 0; i < N && !NATIVE; i++)
          parts[s][i] = multiply(parts[s][i], Widened<Tall>::GAIN * Widened<Wide>::GAIN);
        promote(sums[s], parts[s], tall_factors[s], wide_factors);
      }
    } else {
      add_unscaled(sums, tall, top, wide[0], left);
    }
  }

  static DEVICE void add_unscaled(Part (&sums)[STRIPS][N], auto& tall, int top, auto& wide, int left) {
    if constexpr (!NATIVE && sizeof(Tall) > 1) {
      ROLLED
      for (int chunk = 0; chunk < 8; chunk++) add_by_lanes(sums, tall, top, wide, left, chunk);
    } else {
      UNROLL
      for (int chunk = 0; chunk < 8; chunk += 2) {
        u32 a[STRIPS][4];
        UNROLL
        for (int s = 0; s < STRIPS; s++) load_fragment(a[s], tall, top + 16 * s, chunk);
        multiply_strips(
            sums, [&](int s) -> auto& { return a[s]; }, wide, left, chunk,
            [](auto& c, auto& a, auto& b) { multiply_words(c, a, b); });
      }
    }
  }

  static DEVICE void multiply_words(Part (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    if constexpr (NATIVE) {
      warp_mma<Tall, Wide>(c, a, b);
    } else {
      UNROLL
      for (int shift = 0; shift <= 8; shift += 8) {
        auto x = [&](int i) { return Widened<Tall>::odd_bytes(a[i] << shift); };
        auto y = [&](int i) { return Widened<Wide>::odd_bytes(b[i] << shift); };
        warp_mma<float16, float16>(c, {x(0), x(1), x(2), x(3)}, {y(0), y(1)});
      }
    }
  }

  static DEVICE void add_by_lanes(Part (&sums)[STRIPS][N], auto& tall, int top, auto& wide, int left,
                                  int chunk) {
    constexpr int COUNT = 16 / sizeof(Tall);
    auto values = [&](auto& panel, int row) {
      return relabel<Tall, COUNT>(read_shared(panel.chunk(row, chunk)));
    };
    UNROLL
    for (int s = 0; s < STRIPS; s++) {
      UNROLL
      for (int i = 0; i < N; i++) {
        auto x = values(tall, top + 16 * s + tall_row(i)), y = values(wide, left + wide_row(i));
        UNROLL
        for (int k = 0; k < COUNT; k++) accumulate(sums[s][i], decode(x, k), decode(y, k));
      }
    }
  }
};
