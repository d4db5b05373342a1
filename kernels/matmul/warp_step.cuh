// One step of a warp's product from panels, with the best instructions that a GPU has for the elements.
#pragma once
#include "common/ptx_mma.cuh"
#include "matmul/sums.cuh"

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

// Adds to STRIPS strips. Without NATIVE, FP8 is widened to float16, and wider floats take no tensor core.
template <class Tall, class Wide, bool NATIVE, int STRIPS, int N>
struct WarpStep {
  using Part = Either<SAME<Tall, int8>, int, float>;

  static DEVICE void add(Part (&sums)[STRIPS][N], auto& tall, int top, auto& wide, int left) {
    if constexpr (!NATIVE && sizeof(Tall) > 1) {
      ROLLED
      for (int chunk = 0; chunk < 8; chunk++) add_by_lanes(sums, tall, top, wide, left, chunk);
    } else {
      UNROLL
      for (int chunk = 0; chunk < 8; chunk += 2) add_by_tensor_cores(sums, tall, top, wide, left, chunk);
    }
  }

  // What `add` leaves out. FP8 is promoted after each step, so this applies to one step's part.
  static DEVICE void finish(Part (&parts)[N]) {
    if constexpr (!NATIVE && sizeof(Tall) == 1) {
      UNROLL
      for (int i = 0; i < N; i++) parts[i] = multiply(parts[i], Widened<Tall>::GAIN * Widened<Wide>::GAIN);
    }
  }

  static DEVICE void add_by_tensor_cores(Part (&sums)[STRIPS][N], auto& tall, int top, auto& wide, int left,
                                         int chunk) {
    u32 a[STRIPS][4], b[N / 8][4];
    UNROLL
    for (int s = 0; s < STRIPS; s++) load_fragment(a[s], tall, top + 16 * s, chunk);
    UNROLL
    for (int j = 0; j < N / 8; j++) load_fragment(b[j], wide, left + 16 * j, chunk);
    UNROLL
    for (int s = 0; s < STRIPS; s++) {
      UNROLL
      for (int j = 0; j < N / 4; j++) {
        multiply_words(reinterpret_cast<Part(&)[4]>(sums[s][4 * j]), a[s],
                       {b[j / 2][j % 2], b[j / 2][j % 2 + 2]});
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
