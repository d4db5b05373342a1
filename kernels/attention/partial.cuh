// One query's attention to some of its keys, and the way from such parts to a row of the result.
//
// A whole warp holds a Partial. Lane l has the columns l, l + 32 and so on.
#pragma once
#include "attention/rotation.cuh"
#include "attention/softmax.cuh"

template <int WIDTH>
struct Partial {
  static constexpr int LANE_COLS = (WIDTH + 31) / 32;

  // In memory it is a row of floats. Each 32 columns are followed by a gap, and the first gap has `base` and
  // `total`. With these gaps and an odd length, an MMA's accumulators go to shared memory with no bank
  // conflict.
  static constexpr int SPACING = 40, BASE = 32, TOTAL = 33;
  static constexpr int SHARED_FLOATS = LANE_COLS * SPACING + 1, GLOBAL_FLOATS = LANE_COLS * SPACING;
  static DEVICE constexpr int place_of(int col) { return col / 32 * SPACING + col % 32; }

  float base = LOWEST_BASE;
  float total = 0;             // of the weights
  float sums[LANE_COLS] = {};  // of the values times their weights

  DEVICE void add(const Partial& other) {
    float new_base = fmaxf(base, other.base);
    float own = rough_exp2(base - new_base), theirs = rough_exp2(other.base - new_base);
    base = new_base;
    total = total * own + other.total * theirs;
    UNROLL
    for (int i = 0; i < LANE_COLS; i++) sums[i] = sums[i] * own + other.sums[i] * theirs;
  }

  template <bool SHARED>
  static DEVICE Partial loaded(const float* row) {
    auto at = [&](int place) { return SHARED ? read_shared(row + place) : read<float>(row + place); };
    Partial partial = {at(BASE), at(TOTAL)};
    UNROLL
    for (int i = 0; i < LANE_COLS; i++) partial.sums[i] = at(i * SPACING + threadIdx.x % 32);
    return partial;
  }

  template <bool SHARED>
  DEVICE void store(float* row) const {
    auto put = [&](int place, float x) { SHARED ? write_shared(row + place, x) : write(row + place, x); };
    int lane = threadIdx.x % 32;
    if (lane < 2) put(BASE + lane, lane ? total : base);
    UNROLL
    for (int i = 0; i < LANE_COLS; i++) put(i * SPACING + lane, sums[i]);
  }

  // Adds `count` rows that lie `stride` floats apart. The order is fixed, so that results can be reproduced.
  template <bool SHARED>
  static DEVICE Partial sum_of(const float* rows, i64 stride, int count) {
    constexpr int AT_ONCE = SHARED ? 2 : 8;  // rows whose loads are in flight together
    Partial sum;
    ROLLED
    for (int first = 0; first < count; first += AT_ONCE) {
      Partial parts[AT_ONCE];
      UNROLL
      for (int i = 0; i < AT_ONCE; i++) {
        if (first + i < count) parts[i] = loaded<SHARED>(rows + (first + i) * stride);
      }
      UNROLL
      for (const Partial& part : parts) sum.add(part);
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
