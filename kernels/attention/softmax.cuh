// What every attention kernel knows of the softmax.
//
// Scores are in bits: a key's weight is 2^(score - base), where `base` is any number near the largest score
// so far. Keys can therefore be taken in any number of parts, which are brought to one base when they are
// added.
#pragma once
#include "common/memory.cuh"
#include "formats/elements.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr float LOWEST_BASE = -Format<float32>::LARGEST;  // finite, so that two of them can be subtracted

DEVICE float unseen_score() { return -__uint_as_float(EXPONENT); }

// A dot product times `scale` is a score. With a soft cap, the score is `cap` times the tanh of that.
template <class Config>
struct Scoring {
  static constexpr bool CAPPED = Config::CAPPED;
  float scale, cap;

  DEVICE float capped(float scaled) const { return CAPPED ? cap * tanhf(scaled) : scaled; }
};

// For each head, one more score, whose value is zero.
template <class Config>
struct Sinks {
  PerBatch<typename Config::Element> scores;

  DEVICE float score(int head) const {
    using Element = Held<typename Config::Element>;
    return LOG2_E * decode(Pack<Element, 1>{{read_element(scores.data + head * scores.stride)}}, 0);
  }
};

template <>
struct Sinks<void> {
  DEVICE float score(int) const { return unseen_score(); }
};

// What a query's weighted sum of values is multiplied by, given its `total` of weights and its sink's score.
DEVICE float normalizer(float base, float total, float sink) {
  return total == 0 ? 0 : rough_reciprocal(total + rough_exp2(sink - base));
}

// A query that sees no key gives zeros, even if the values that other queries see are not finite.
DEVICE float normalized(float sum, float normalizer) { return normalizer == 0 ? 0 : sum * normalizer; }
