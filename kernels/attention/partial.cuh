// One query's attention to some of its keys, and the way from such parts to a row of the result.
//
// A whole warp holds a Partial. Lane l has the columns l, l + 32 and so on.
#pragma once
#include "attention/rotation.cuh"
#include "attention/softmax.cuh"

template <int WIDTH>
struct Partial {
  static constexpr int LANE_COLS = (WIDTH + 31) / 32;

  // In shared memory it is a row of floats. Each 32 columns are followed by a gap, and the first gap has
  // `base` and `total`. With these gaps and an odd length, an MMA's accumulators go there with no bank
  // conflict.
  static constexpr int SPACING = 40, BASE = 32, TOTAL = 33;
  static constexpr int SHARED_FLOATS = LANE_COLS * SPACING + 1;
  static DEVICE constexpr int place_of(int col) { return col / 32 * SPACING + col % 32; }

  // In global memory each lane's sums lie together, and a sector with `base` and `total` follows them all.
  static constexpr int GLOBAL_SUMS = 32 * LANE_COLS, GLOBAL_FLOATS = GLOBAL_SUMS + 8;
  static constexpr int VECTOR = LANE_COLS % 4 == 0 ? 4 : LANE_COLS % 2 == 0 ? 2 : 1;

  float base = LOWEST_BASE;
  float total = 0;             // of the weights
  float sums[LANE_COLS] = {};  // of the values times their weights

  // The other's base must not be larger.
  DEVICE void add(const Partial& other) {
    float shrink = rough_exp2(other.base - base);
    total += other.total * shrink;
    UNROLL
    for (int i = 0; i < LANE_COLS; i++) sums[i] += other.sums[i] * shrink;
  }

  static DEVICE Partial from_shared(const float* row) {
    Partial partial = {read_shared(row + BASE), read_shared(row + TOTAL)};
    UNROLL
    for (int i = 0; i < LANE_COLS; i++) partial.sums[i] = read_shared(row + i * SPACING + threadIdx.x % 32);
    return partial;
  }

  DEVICE void to_shared(float* row) const {
    int lane = threadIdx.x % 32;
    if (lane < 2) write_shared(row + BASE + lane, lane ? total : base);
    UNROLL
    for (int i = 0; i < LANE_COLS; i++) write_shared(row + i * SPACING + lane, sums[i]);
  }

  static DEVICE Partial from_global(const float* row) {
    auto [base, total] = read<Vector<2>>(row + GLOBAL_SUMS).words;
    Partial partial = {__uint_as_float(base), __uint_as_float(total)};
    u32 words[LANE_COLS];
    read_vectors<VECTOR>(row + threadIdx.x % 32 * LANE_COLS, words);
    UNROLL
    for (int i = 0; i < LANE_COLS; i++) partial.sums[i] = __uint_as_float(words[i]);
    return partial;
  }

  DEVICE void to_global(float* row) const {
    int lane = threadIdx.x % 32;
    if (lane < 2) write(row + GLOBAL_SUMS + lane, lane ? total : base);
    Pack<float32, LANE_COLS> pack = encode<float32, LANE_COLS>(sums);
    UNROLL
    for (int i = 0; i < LANE_COLS; i += VECTOR)
      write_vector<VECTOR>(row + lane * LANE_COLS + i, pack.words + i);
  }

  // Adds `part(0)` to `part(count - 1)`, with the loads of AT_ONCE of them in flight together. The order is
  // fixed, so that results can be reproduced.
  template <int AT_ONCE>
  static DEVICE Partial sum_of(int count, auto part) {
    Partial sum;
    ROLLED
    for (int first = 0; first < count; first += AT_ONCE) {
      Partial parts[AT_ONCE];
      float base = sum.base;
      UNROLL
      for (int i = 0; i < AT_ONCE; i++) {
        parts[i] = part(smaller(first + i, count - 1));
        if (first + i >= count) parts[i].base = unseen_score();  // it is a repeat, and so gets no weight
      }
      UNROLL
      for (const Partial& each : parts) base = fmaxf(base, each.base);
      Partial earlier = sum;
      sum = {base};
      sum.add(earlier);
      UNROLL
      for (const Partial& each : parts) sum.add(each);
    }
    return sum;
  }
};

// An array of (sequences, tokens, heads, width), as the queries and the result are.
template <class Config, bool WRITTEN>
struct Heads {
  using Element = Either<WRITTEN, typename Config::Element, const typename Config::Element>;

  Element* data;
  i64 sequence_stride;
  Strides strides;  // of tokens, heads and columns

  DEVICE Line<Element> line(int sequence, int token, int head) const {
    return {data + sequence * sequence_stride + strides.offset(token, head), strides.col, Config::WIDTH};
  }
};

template <class Config>
struct Result {
  using Element = Config::Out::Element;
  using Partial = ::Partial<Config::WIDTH>;

  Heads<typename Config::Out, /*WRITTEN=*/true> out;
  Sinks<typename Config::Sinks> sinks;
  Rotation<typename Config::Rotation> rotation;  // that of the values

  // Stores a query's row, given its attention to all its keys.
  DEVICE void finish(Partial whole, int sequence, int token, int head, float sink) const {
    float factor = normalizer(whole.base, whole.total, sink);
    UNROLL
    for (float& sum : whole.sums) sum = normalized(sum, factor);
    rotation.template undo</*LANES=*/32, /*RUN=*/1>(whole.sums);
    Line<Element> line = out.line(sequence, token, head);
    UNROLL
    for (int i = 0; i < Partial::LANE_COLS; i++)
      store<Access::Strided, 1>(line, 32 * i + threadIdx.x % 32, encode<Element, 1>(whole.sums + i));
  }
};

template <>
struct Result<void> {};
