// The search for each block's best scale. A candidate is the scale that the rule gives if the block's extent
// is multiplied by a factor, so the search ends with an extent, and the cast goes on as without it.
//
// Errors count in the plain rule's steps, whose squares stay within float32. They only choose among scales,
// so they need not round as the cast does.
#pragma once
#include "cast/blocks.cuh"

// The plain rule comes first, and so wins a tie.
template <class Factors>
DEVICE float factor_of(int candidate) {
  return candidate == 0 ? 1 : multiply_add(candidate - 1, Factors::STEP, Factors::FIRST);
}

DEVICE u32 times(u32 magnitude, float factor) {
  return __float_as_uint(multiply(__uint_as_float(magnitude), factor));
}

// Errors are float32 bits. A candidate that overflowed has NaN, and loses.
struct Best {
  float factor = 1;
  u32 error = EXPONENT;

  DEVICE void offer(float its_factor, u32 its_error) {
    if (its_error < error) factor = its_factor, error = its_error;
  }
};

// A candidate whose scale is `ratio` times the plain one. `error(value)` is what rounding to its codes loses.
template <class Code>
struct Trial;

// Five instructions a value, none of them for the slower integer pipe: the clip is a multiply-add's.
template <class Code>
  requires(SAME<Code, int4x2> || SAME<Code, uint4x2>)
struct Trial<Code> {
  float step, gain, offset, rounded_zero;

  static DEVICE Trial of(float ratio, float zero) {
    zero -= Format<Code>::LOWEST_CODE;
    return {-ratio, rough_reciprocal(ratio) * (1.f / 15), zero * (1.f / 15), ROUNDER + zero};
  }

  DEVICE float error(float value) const {
    float rounded = multiply_add(multiply_add_clipped(value, gain, offset), 15, ROUNDER);
    return multiply_add(subtract(rounded, rounded_zero), step, value);
  }
};

// Scaled so that the code's subnormals are float32's, every step is the same bit.
template <>
struct Trial<float4_e2m1fn> {
  float step, gain;

  static DEVICE Trial of(float ratio, float) {
    return {ratio * -0x1p126f, multiply(rough_reciprocal(ratio), 0x1p-126f)};
  }

  DEVICE float error(float value) const {
    constexpr u32 STEP = 1 << 22, LARGEST = 7 * STEP;
    u32 rounded =
        smaller(__float_as_uint(multiply(magnitude_of(value), gain)) + STEP / 2, LARGEST) & ~(STEP - 1);
    return multiply_add(__uint_as_float(rounded), step, magnitude_of(value));
  }
};

template <class Tile, class Block, class Rule, class Code, class Factors>
struct Search {
  using Blocks = ::Blocks<Tile, Block>;
  template <class T>
  using Each = Blocks::template Each<T>;
  using Extents = Each<Extent<SIDES_OF<Code>>>;
  using Sums = Each<u32>;  // float32 bits
  using Trials = Each<Trial<Code>>;

  Extents extents;
  Scale tensor;
  Each<float> to_steps, per_scale;  // of the plain rule: for values, and for other scales

  DEVICE Search(Extents plain, Scale tensor, float gain) : extents(plain), tensor(tensor) {
    Blocks::each([&](int r, int i) {
      Scale scale = scale_for<Rule, Code>(extents(r, i), 0, tensor);
      to_steps(r, i) = gain == 1 ? scale.inverse : multiply(scale.inverse, gain);
      per_scale(r, i) = HAS_TWO_LEVELS<Rule> ? rough_reciprocal(scale.value) : scale.inverse;
    });
  }

  DEVICE auto extent(int r, int i, float factor) {
    auto extent = extents(r, i);
    UNROLL
    for (u32& side : extent.sides) side = times(side, factor);
    return extent;
  }

  DEVICE Trials trials(float factor) {
    Trials trials;
    Blocks::each([&](int r, int i) {
      Scale scale = scale_for<Rule, Code>(extent(r, i, factor), 0, tensor);
      trials(r, i) = Trial<Code>::of(multiply(scale.value, per_scale(r, i)), scale.zero);
    });
    return trials;
  }

  // A rotation's left-over lanes repeat another's values, and are not `inside`.
  DEVICE void add_errors(Sums& sums, Trials& trials, const auto& fragment, bool inside) {
    Each<float> own = {};
    UNROLL
    for (int r = 0; r < Tile::THREAD_ROWS; r++) {
      UNROLL
      for (int p = 0; p < Tile::THREAD_PACKS; p++) {
        UNROLL
        for (int i = 0; i < Tile::PACK; i++) {
          float error = trials(r, i).error(multiply(decode(fragment.packs[r][p], i), to_steps(r, i)));
          accumulate(own(r, i), error, error);
        }
      }
    }
    Blocks::each(
        [&](int r, int i) { sums(r, i) = sum(sums(r, i), inside ? __float_as_uint(own(r, i)) : 0); });
  }

  static DEVICE u32 sum(u32 a, u32 b) { return __float_as_uint(add(__uint_as_float(a), __uint_as_float(b))); }

  static DEVICE void fold_threads(Sums& sums) {
    Blocks::fold([&](int r, int i) -> u32& { return sums(r, i); }, [](u32 a, u32 b) { return sum(a, b); },
                 true);
  }

  // For a tile that holds whole blocks. The whole CTA must call this.
  DEVICE Extents best_extents(const auto& fragment, bool inside) {
    Each<Best> best;
    ROLLED
    for (int candidate = 0; candidate < Factors::COUNT; candidate++) {
      float factor = factor_of<Factors>(candidate);
      Trials each = trials(factor);
      Sums sums = {};
      add_errors(sums, each, fragment, inside);
      fold_threads(sums);
      Blocks::each([&](int r, int i) { best(r, i).offer(factor, sums(r, i)); });
    }
    Extents found;
    Blocks::each([&](int r, int i) { found(r, i) = extent(r, i, best(r, i).factor); });
    return found;
  }
};
