// The softmax of a warpgroup's 64 queries, over one tile of keys after another.
//
// Queries are the rows of wgmma's accumulators. Lane 4g + t of a warp has its queries g and g + 8, and of
// every 8 keys or columns, those at 2t and 2t + 1. Scores that lie so are already the lhs of the second
// product.
#pragma once
#include "attention/cache.cuh"
#include "attention/softmax.cuh"

template <class Value, int TILE_KEYS, class Scoring>
struct WarpgroupSoftmax {
  static constexpr int SCORES = TILE_KEYS / 2;  // in each lane
  static constexpr int WEIGHT_MMAS = TILE_KEYS / 16;
  // The largest weight, which is high in float16's range so that small ones keep their precision.
  static constexpr float LOG2_WEIGHT = SAME<Value, float16> ? 14 : 0;

  static constexpr float LEAST_NORMAL = 0x1p-126f;

  // Of the lane's two queries. A total has only this lane's keys.
  float scales[2];  // of their dot products, which are positive
  KeyRange seen[2];
  float bases[2] = {LOWEST_BASE, LOWEST_BASE}, totals[2] = {};
  float shrinks[2];  // by which the latest tile has made the earlier weights smaller

  static DEVICE int query_of(int accumulator) { return accumulator / 2 % 2; }

  // Turns a tile's dot products into weights, in place. Unless it `needs_mask`, every query sees every key.
  DEVICE void weigh(float (&scores)[SCORES], float key_unit, int first_key, bool needs_mask,
                    Scoring scoring) {
    float factors[] = {scales[0] * key_unit, scales[1] * key_unit};
    if constexpr (Scoring::CAPPED) {
      UNROLL
      for (int i = 0; i < SCORES; i++) scores[i] = scoring.capped(scores[i] * factors[query_of(i)]);
      factors[0] = factors[1] = 1;
    }
    if (needs_mask) mask(scores, first_key);
    // An unseen score stays infinite only under a factor that is not 0.
    UNROLL
    for (float& factor : factors) factor = fmaxf(factor, LEAST_NORMAL);

    float tops[2] = {scores[0], scores[2]};
    UNROLL
    for (int i = 0; i < SCORES; i++) tops[query_of(i)] = fmaxf(tops[query_of(i)], scores[i]);
    UNROLL
    for (int query = 0; query < 2; query++) {
      float base = fmaxf(bases[query], max_in_row(tops[query]) * factors[query] - LOG2_WEIGHT);
      shrinks[query] = rough_exp2(bases[query] - base);
      bases[query] = base;
      totals[query] *= shrinks[query];
    }
    UNROLL
    for (int i = 0; i < SCORES; i++) {
      scores[i] = rough_exp2(scores[i] * factors[query_of(i)] - bases[query_of(i)]);
      totals[query_of(i)] += scores[i];
    }
  }

  DEVICE void mask(float (&scores)[SCORES], int first_key) const {
    int own_key = first_key + threadIdx.x % 4 * 2;
    UNROLL
    for (int i = 0; i < SCORES; i++) {
      if (!seen[query_of(i)].has(own_key + i / 4 * 8 + i % 2)) scores[i] = unseen_score();
    }
  }

  static DEVICE void round_weights(u32 (&fragments)[WEIGHT_MMAS][4], const float (&weights)[SCORES]) {
    UNROLL
    for (int i = 0; i < SCORES / 2; i++) fragments[i / 4][i % 4] = encode<Value, 2>(weights + 2 * i).words[0];
  }

  template <int N>
  DEVICE void shrink(float (&sums)[N]) const {
    UNROLL
    for (int i = 0; i < N; i++) sums[i] *= shrinks[query_of(i)];
  }

  DEVICE float total(int query) const { return sum_over_lanes<ROW_LANES>(totals[query]); }
};
