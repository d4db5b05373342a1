// What the two kernels that sample tokens share.
//
// A token is drawn by adding Gumbel noise, times the temperature, to every logit and taking the largest sum.
// That needs no running total, so rounding can only decide a near tie. summarize.cu does it for each group of
// logits, and draw.cu takes the best of the groups. Under top-k or top-p it looks again, at the few groups
// whose largest logit is high enough to matter.
//
// Layout: the logits are (batch, vocabulary). A warp takes a group, and a lane a quad.
#pragma once
#include "common/fold.cuh"
#include "formats/gates.cuh"
#include "formats/noise.cuh"
#include "layers/matrix.cuh"

constexpr int QUAD = 4, GROUP = 32 * QUAD;
constexpr u32 LEAST_KEY = 1;  // which every logit's key reaches
constexpr u32 NAN_KEY = ~0u;  // which only a NaN's does

// A token with its noisy logit. The larger of two has the larger logit or, in a tie, the lower token.
using Bid = u64;

DEVICE Bid bid_of(float logit, u32 token) { return u64(key_of(logit)) << 32 | ~token; }
DEVICE u32 token_of(Bid bid) { return ~u32(bid); }

// It beats every other, and its token is -1.
constexpr Bid NAN_BID = u64(NAN_KEY) << 32;

// Of a group.
struct alignas(16) Summary {
  u32 words[4];

  static DEVICE Summary of(u32 peak, float mass, Bid best) {
    return {peak, __float_as_uint(mass), u32(best), u32(best >> 32)};
  }

  DEVICE u32 peak() const { return words[0]; }                     // the key of its largest logit
  DEVICE float mass() const { return __uint_as_float(words[1]); }  // in units of that one's
  DEVICE Bid best() const { return u64(words[3]) << 32 | words[2]; }
};

// The logits of four tokens, from the `first` on. Those beyond the vocabulary have key 0.
struct Quad {
  u32 first;
  u32 keys[QUAD];
};

// How one row is sampled.
struct Draws {
  float temperature;
  u64 seed;
  u32 step;

  // The probability of one logit over that of a larger one.
  DEVICE float mass(u32 key, u32 peak) const {
    float depth = subtract(value_of(peak), value_of(key));
    return key == peak ? 1 : rough_exp2(multiply(-depth, divide(gates::LOG2_E, temperature)));
  }

  // The best bid among the tokens whose keys reach `least`, or 0 if none does.
  DEVICE Bid best(const Quad& quad, u32 least) const {
    u32 bits[QUAD] = {};
    if (temperature > 0) philox(seed, u64(step) << 32 | quad.first / QUAD, bits);
    Bid best = 0;
    UNROLL
    for (int i = 0; i < QUAD; i++) {
      float noisy = multiply_add(temperature, gumbel(bits[i]), value_of(quad.keys[i]));
      if (quad.keys[i] >= least) best = larger(best, bid_of(noisy, quad.first + i));
    }
    return best;
  }

  // -log(-log(1 - u)), for a uniform u. Winners have a tiny u, where only a series is accurate.
  static DEVICE float gumbel(u32 bits) {
    constexpr float LN_2 = 1 / gates::LOG2_E;
    float u = fminf(multiply(add(float(bits), 0.5f), 0x1p-32f), 1 - 0x1p-24f);
    float series = u * (1 + u * (1.f / 2 + u * (1.f / 3 + u * (1.f / 4))));
    float exponential = u < 0x1p-5f ? series : -LN_2 * rough_log2(1 - u);
    return -LN_2 * rough_log2(exponential);
  }
};

template <class Config>
struct Logits {
  static constexpr float LARGEST = 1e30f;  // so that no difference overflows

  Reader<typename Config::Values> values;
  Reader<typename Config::Temperature> temperature;
  Reader<typename Config::Seeds> seeds;
  u32 vocabulary;

  DEVICE Draws draws(i64 row, u32 step) const {
    return {temperature.at(0, row), u64(seeds.at(row, 1)) << 32 | seeds.at(row, 0), step};
  }

  static DEVICE u32 key_of_logit(float logit) {
    return logit != logit ? NAN_KEY : key_of(fmaxf(fminf(logit, LARGEST), -LARGEST));
  }

  // This lane's part of a group.
  DEVICE Quad load(i64 row, u32 group) const {
    Quad quad = {group * GROUP + threadIdx.x % 32 * QUAD};
    auto pack = values.template load<QUAD>(row, quad.first, vocabulary);
    UNROLL
    for (int i = 0; i < QUAD; i++)
      quad.keys[i] = quad.first + i < vocabulary ? key_of_logit(decode(pack, i)) : 0;
    return quad;
  }
};
