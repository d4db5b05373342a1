// RMSNorm, of x or of its sum with a residual, on the way into a cast.
//
// Layout: THREADS threads take a row, in tiles that lie side by side and make a segment of it. A thread holds
// its fragments of SEGMENTS segments while the squares are summed, so memory is read once. Only a row too
// wide for that takes several ROUNDS, and is read again.
#pragma once
#include "common/fold.cuh"
#include "common/tile.cuh"

template <class Tile, class Config>
struct Norm {
  using T = Config::Value;
  static constexpr int THREADS = Config::THREADS, SEGMENTS = Config::SEGMENTS, ROUNDS = Config::ROUNDS;
  static constexpr int SEGMENT_COLS = THREADS * Tile::THREAD_PACKS * Tile::PACK;
  static constexpr bool WEIGHTED = USED<typename Config::Weight>, ADDS = USED<typename Config::Residual>;
  static_assert(Tile::ROWS == 1 && THREADS % Tile::THREADS == 0 && (THREADS % 32 == 0 || 32 % THREADS == 0));

  TileReader<Tile, typename Config::Weight> weight;  // whose rows are all the same
  TileReader<Tile, typename Config::Residual> residual;
  TileWriter<Tile, typename Config::Sum> sum;
  float eps, offset, inverse_width;

  // Calls `f(fragment, at)` for each of this thread's segments. The whole CTA must call this.
  DEVICE void each_fragment(const auto& x, Coord at, Shape shape, auto f) const {
    constexpr bool LEAN = Config::LEAN;  // weights are loaded at the last moment, to save registers
    Fragment<Tile, T> h[SEGMENTS];       // x, or its sum with the residual
    decltype(weight.load(shape, at)) w[SEGMENTS];
    float squares = 0, gain = 0;
    // Backwards, so that the first round's values are the ones left in registers.
    ROLLED
    for (int round = ROUNDS - 1; round >= 0; round--) squares = add(squares, load(h, x, at, shape, round));
    ROLLED
    for (int round = 0; round < ROUNDS; round++) {
      if (round > 0) load(h, x, at, shape, round);
      if (round == 0) prefetch_later_row(x, at, shape);
      if constexpr (!LEAN) each_segment(at, round, [&](int c, Coord at) { w[c] = weight.load(shape, at); });
      each_segment(at, round, [&](int c, Coord at) { sum.store(shape, at, h[c]); });
      if (round == 0) gain = inverse_rms(squares);
      each_segment(at, round, [&](int c, Coord at) {
        if constexpr (LEAN) w[c] = weight.load(shape, at);
        each_pack<Tile>([&](int, int p) {
          auto& pack = h[c].packs[0][p];
          if constexpr (WEIGHTED) {
            pack = normalized(pack, gain, w[c].packs[0][p]);
          } else {
            pack = normalized(pack, gain);
          }
        });
        f(h[c], at);
      });
    }
  }

  // Prefetches for a later CTA, which keeps memory busy while this one sums and casts.
  DEVICE void prefetch_later_row(const auto& x, Coord at, Shape shape) const {
    i64 row = at.row + Config::ROWS_AHEAD;
    if (Config::ROWS_AHEAD && threadIdx.x % THREADS == 0 && at.batch < shape.batches && row < shape.rows) {
      prefetch_range(x.data + x.strides.offset(at.batch, row), shape.cols * sizeof(T));
    }
  }

  // Returns the row's gain, for threads that then read it in another order: from `sum`, if there is a
  // residual.
  DEVICE float gain_of_row(const auto& x, Coord at, Shape shape) const {
    float squares = 0;
    ROLLED
    for (int round = 0; round < ROUNDS; round++) {
      Fragment<Tile, T> h[SEGMENTS];
      squares = add(squares, load(h, x, at, shape, round));
      each_segment(at, round, [&](int c, Coord at) { sum.store(shape, at, h[c]); });
    }
    if constexpr (THREADS <= 32) __syncwarp();
    return inverse_rms(squares);
  }

  template <int N>
  DEVICE Pack<T, N> normalized(const Pack<T, N>& h, float gain) const {
    return mapped(h, [&](float value, int) { return multiply(value, gain); });
  }

  template <int N>
  DEVICE Pack<T, N> normalized(const Pack<T, N>& h, float gain, const auto& w) const {
    return mapped(h, [&](float value, int i) {
      float scaled = multiply(value, gain);
      return multiply(scaled, Config::OFFSET ? add(decode(w, i), offset) : decode(w, i));
    });
  }

  // Calls `f(c, at)` for each segment c of a round, with this thread's place in it.
  static DEVICE void each_segment(Coord at, int round, auto f) {
    UNROLL
    for (int c = 0; c < SEGMENTS; c++) {
      i64 segment = i64(round) * SEGMENTS + c;
      f(c, Coord{at.batch, at.row, at.col + segment * SEGMENT_COLS});
    }
  }

  // Loads a round's fragments, adds any residual to them, and returns the sum of their squares.
  DEVICE float load(Fragment<Tile, T> (&h)[SEGMENTS], const auto& x, Coord at, Shape shape, int round) const {
    decltype(residual.load(shape, at)) more[SEGMENTS];
    each_segment(at, round, [&](int c, Coord at) {
      h[c] = x.load(shape, at);
      more[c] = residual.load(shape, at);
    });
    float squares[2] = {};
    each_segment(at, round, [&](int c, Coord) {
      each_pack<Tile>([&](int, int p) {
        auto& pack = h[c].packs[0][p];
        if constexpr (ADDS) pack = added(pack, more[c].packs[0][p]);
        UNROLL
        for (int i = 0; i < Tile::PACK; i++) accumulate(squares[i % 2], decode(pack, i), decode(pack, i));
      });
    });
    return add(squares[0], squares[1]);
  }

  // Every thread of a row adds in the same order, and so gets the same bits.
  DEVICE float inverse_rms(float squares) const {
    squares = sum_over_lanes<smaller(THREADS, 32)>(squares);
    if constexpr (THREADS > 32) {
      constexpr u32 WARPS = THREADS / 32;
      // A power of two of lanes add up the warps' sums, one each.
      constexpr u32 LANES = WARPS > 16 ? 32 : WARPS > 8 ? 16 : WARPS > 4 ? 8 : 4;
      __shared__ float of_warp[32];
      u32 warp = threadIdx.x / 32, other = threadIdx.x % LANES;
      if (threadIdx.x % 32 == 0) of_warp[warp] = squares;
      __syncthreads();
      u32 first_warp = warp / WARPS * WARPS;  // of this row
      squares = sum_over_lanes<LANES>(other < WARPS ? of_warp[first_warp + other] : 0);
    }
    return rough_rsqrt(multiply_add(squares, inverse_width, eps));
  }
};

template <class Tile>
struct Norm<Tile, void> {};
