// One warp's attention from 8 queries to one tile of 16 keys after another, by mma.sync.
//
// Keys are the rows of the MMAs, and the queries are their columns. So the tensor cores are full even with
// few queries, and a key's scale applies to a row of scores, and a value's to a row of weights. Lane 4g + t
// has the scores of keys g and g + 8, for queries 2t and 2t + 1.
//
// The second product gives the result transposed: the values' columns are its rows. Values and weights are
// loaded or made as keys and scores are, and both are transposed in registers, 8 x 8 at a time.
#pragma once
#include "attention/cache.cuh"
#include "attention/partial.cuh"
#include "common/ptx_mma.cuh"

constexpr int TILE_KEYS = 16, OCTET = 8;

template <class K, class V, class Scoring>
struct WarpSoftmax {
  using Partial = ::Partial<V::WIDTH>;
  static_assert(ROW_LANES * V::LANE_COLS == 32 * Partial::LANE_COLS);

  // A weight is multiplied by its value's scale, and may then be rounded to float16. So the base follows the
  // largest such product, which it puts at 2^LOG2_WEIGHT. It moves only when one would pass
  // 2^LOG2_MOST_WEIGHT, which is so rare that most tiles need no shuffle, and rescale nothing.
  static constexpr float LOG2_WEIGHT = 10, LOG2_MOST_WEIGHT = 15;
  static constexpr float LOG2_MOST_SCALE = 80;  // beyond this, a total of weights could leave float32's range

  // A query waits in shared memory, which leaves the registers to the tiles. An odd number of
  // chunks for each of its lanes puts two queries into different banks.
  struct SharedQuery {
    Vector<4> chunks[K::PAIRS / 4 | 1][ROW_LANES];
  };
  static_assert(sizeof(SharedQuery) <= Partial::SHARED_FLOATS * sizeof(float));

  // Of queries 2t and 2t + 1. A total has only this lane's keys.
  float score_scales[2];
  float bases[2] = {LOWEST_BASE, LOWEST_BASE}, totals[2] = {};
  float sums[V::PAIRS / 2][4] = {};

  // Takes this lane's columns of query g, and puts them where `to` says, unless that is null.
  DEVICE void begin(const float (&values)[K::LANE_COLS], SharedQuery* to, Scoring scoring) {
    float paired[K::LANE_COLS];  // as the keys' columns are
    UNROLL
    for (int i = 0; i < K::LANE_COLS; i++) paired[i] = values[K::in_pair(i / 2, i % 2)];
    float unit = make_relative<typename K::Value>(paired);
    UNROLL
    for (int chunk = 0; chunk < K::PAIRS / 4; chunk++) {
      auto [w0, w1, w2, w3] = encode<typename K::Value, 8>(paired + 8 * chunk).words;
      if (to) write_shared(&to->chunks[chunk][threadIdx.x % ROW_LANES], {w0, w1, w2, w3});
    }
    UNROLL
    for (int i = 0; i < 2; i++)
      score_scales[i] = __shfl_sync(~0u, unit, own_query(i) * ROW_LANES) * scoring.scale;
  }

  static DEVICE int own_query(int i) { return lane_here() % 4 * 2 + i; }

  // Here and below, `half` is 0 for key g, and 1 for key g + 8.
  DEVICE void score(float (&scores)[4], const K::Decoded (&keys)[2], const SharedQuery& query,
                    Scoring scoring) const {
    float dots[4] = {};
    Vector<4> chunk;
    UNROLL
    for (int i = 0; i < K::PAIRS; i += 2) {
      u32 fragment[4] = {keys[0].pair(i), keys[1].pair(i), keys[0].pair(i + 1), keys[1].pair(i + 1)};
      if (i % 4 == 0) chunk = read_shared(&query.chunks[i / 4][threadIdx.x % ROW_LANES]);
      warp_mma<typename K::Value, typename K::Value>(dots, fragment,
                                                     {chunk.words[i % 4], chunk.words[i % 4 + 1]});
    }
    UNROLL
    for (int i = 0; i < 4; i++) scores[i] = scoring.capped(dots[i] * keys[i / 2].scale * score_scales[i % 2]);
  }

  // `seen_by(query)` gives the keys that one of the 8 queries sees.
  static DEVICE void mask(float (&scores)[4], int tile_key, auto seen_by) {
    UNROLL
    for (int i = 0; i < 4; i++) {
      int key = tile_key + lane_here() / 4 + i / 2 * 8;
      if (!seen_by(own_query(i % 2)).has(key)) scores[i] = unseen_score();
    }
  }

  // Turns scores into the rhs of the second product.
  DEVICE void weigh(u32 (&weights)[2], const float (&scores)[4], const V::Decoded (&values)[2]) {
    float log2_scales[2] = {};
    UNROLL
    for (int half = 0; half < 2 && !V::IS_VALUES; half++)
      log2_scales[half] =
          fminf(fmaxf(rough_log2(fabsf(values[half].scale)), -LOG2_MOST_SCALE), LOG2_MOST_SCALE);
    float tops[2];
    UNROLL
    for (int i = 0; i < 2; i++) tops[i] = fmaxf(scores[i] + log2_scales[0], scores[2 + i] + log2_scales[1]);
    if (__ballot_sync(~0u, fmaxf(tops[0] - bases[0], tops[1] - bases[1]) > LOG2_MOST_WEIGHT))
      move_bases(tops);

    UNROLL
    for (int half = 0; half < 2; half++) {
      float pair[2];
      UNROLL
      for (int i = 0; i < 2; i++) {
        float weight = rough_exp2(scores[2 * half + i] - bases[i]);
        totals[i] += weight;
        pair[i] = weight * values[half].scale;
      }
      weights[half] = transposed_8x8(encode<typename V::Value, 2>(pair).words[0]);
    }
  }

  // Over the eight lanes that have the same queries.
  static DEVICE float fold_keys(float value, auto join) {
    UNROLL
    for (int distance = ROW_LANES; distance < 32; distance *= 2)
      value = join(value, __shfl_xor_sync(~0u, value, distance));
    return value;
  }

  DEVICE void move_bases(const float (&tops)[2]) {
    UNROLL
    for (int i = 0; i < 2; i++) {
      float top = fold_keys(tops[i], [](float a, float b) { return fmaxf(a, b); });
      float base = fmaxf(bases[i], top - LOG2_WEIGHT);
      float shrink = rough_exp2(bases[i] - base);
      bases[i] = base;
      totals[i] *= shrink;
      UNROLL
      for (float (&four)[4] : sums) four[i] *= shrink, four[2 + i] *= shrink;
    }
  }

  // Adds the weighted values of one MMA's 16 columns, given as `values_fragment` makes them.
  DEVICE void accumulate(int mma, const u32 (&fragment)[4], const u32 (&weights)[2]) {
    warp_mma<typename V::Value, typename V::Value>(sums[mma], fragment, weights);
  }

  static DEVICE void values_fragment(u32 (&fragment)[4], const V::Decoded (&values)[2], int mma) {
    UNROLL
    for (int i = 0; i < 4; i++) fragment[i] = transposed_8x8(values[i / 2].pair(2 * mma + i % 2));
  }

  // Leaves a Partial in shared memory for each of the first `queries`.
  DEVICE void store(float* rows, int queries) const {
    int g = lane_here() / 4;
    // Row g of a transposed pair is what the lane with the place g / 2 had in the pair's half g % 2.
    constexpr int HALVES_APART = V::in_pair(0, 1) - V::in_pair(0, 0);
    int lane_place = Partial::place_of(V::column(g / 2, 0)) + g % 2 * HALVES_APART;
    UNROLL
    for (int i = 0; i < 2; i++) {
      float total = fold_keys(totals[i], [](float a, float b) { return a + b; });
      if (own_query(i) >= queries) continue;
      float* row = rows + own_query(i) * Partial::SHARED_FLOATS;
      if (g < 2) write_shared(row + Partial::BASE + g, g ? total : bases[i]);
      UNROLL
      for (int pair = 0; pair < V::PAIRS; pair++) {
        int place = lane_place + Partial::place_of(V::column(0, V::in_pair(pair, 0)));
        write_shared(row + place, sums[pair / 2][pair % 2 * 2 + i]);
      }
    }
  }
};
