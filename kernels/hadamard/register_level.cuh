// The levels of a Hadamard transform that work in one thread's registers.
//
// Blocks lie end to end, and an element is known by its position in that sequence. The transform is a
// Kronecker product, so, as in an FFT, each level takes one radix of the position, and the levels may come in
// any order.
#pragma once
#include "common/memory.cuh"
#include "formats/elements.cuh"
#include "hadamard/butterflies.cuh"

// A rotation's signs multiply the input, or for its inverse the output.
enum class Signs { None, Before, After };

// Constants from the plan: the bits of any matrix for tensor cores and, from word SIGNS_START on, those of
// the signs, in the order in which their level meets them. The signs repeat after SIGN_PERIOD positions.
template <class Config>
struct Table {
  static constexpr Signs SIGNS = Config::SIGNS;
  static constexpr int SIGNS_START = Config::SIGNS_START, SIGN_PERIOD = Config::SIGN_PERIOD;

  const u32* words;
  u32 phase;  // where the tile begins in that period
};

// A word of the table has the signs of 16 pairs. This puts one pair's where two 16-bit values have theirs.
DEVICE u32 pair_signs(u32 word, int pair) { return word << pair & PAIR_SIGNS; }

// What a thread holds: RADIX runs of RUN consecutive values, the runs STRIDE apart. LANES groups interleave.
template <int RUN_, int RADIX_, int STRIDE_>
struct Group {
  static constexpr int RUN = RUN_, RADIX = RADIX_, STRIDE = STRIDE_;
  static constexpr int VALUES = RUN * RADIX, LANES = STRIDE / RUN, SPAN = STRIDE * RADIX;
  static_assert(is_pow2(RUN) && STRIDE % RUN == 0);

  // The position of a group's first value, and how far each of its values lies from that.
  static DEVICE u32 start(u32 group) { return group / LANES * SPAN + group % LANES * RUN; }
  static DEVICE constexpr int offset(int value) { return value / RUN * STRIDE + value % RUN; }
};

// Transforms across a group's runs, by a Matrix or else by Sylvester's, and within each run by the
// butterflies whose strides run from FROM up to, but not including, TO.
template <class Config>
struct RegisterLevel : Group<Config::RUN, Config::RADIX, Config::STRIDE> {
  static constexpr int RUN = Config::RUN, RADIX = Config::RADIX, VALUES = RUN * RADIX;
  static constexpr bool MMA = false, STAGED = false;
  static constexpr bool IDLE = RADIX == 1 && Config::FROM >= Config::TO;  // it has nothing to add
  static_assert(Config::TO <= RUN);
  using Values = float[VALUES];

  // A group as it lies in memory, where 16-bit elements take half the registers.
  template <class T>
  struct Raw {
    Pack<T, RUN> runs[RADIX];
  };

  // A bit for each of a group's values, which is set if that is negated.
  struct Flips {
    u32 words[(VALUES + 31) / 32];
  };

  // From position LIVE on there is only padding, which is not read.
  template <int LIVE, class Reader>
  static DEVICE Raw<typename Reader::Value> load(const Reader& reader) {
    Raw<typename Reader::Value> raw;
    UNROLL
    for (int c = 0; c < RADIX; c++) {
      int at = c * Config::STRIDE;
      raw.runs[c] = at < LIVE ? reader.template load<RUN>(at) : Pack<typename Reader::Value, RUN>{};
    }
    return raw;
  }

  // Reads a group's signs, or gives none unless they apply WHEN asked.
  template <Signs WHEN, class Table>
  static DEVICE Flips flips(Table table, u32 group) {
    constexpr u32 GROUPS = larger(Table::SIGN_PERIOD / VALUES, 1);
    Flips flips = {};
    if constexpr (Table::SIGNS == WHEN) {
      const u32* words = table.words + Table::SIGNS_START + (table.phase / VALUES + group) % GROUPS;
      UNROLL
      for (int w = 0; 32 * w < VALUES; w++) flips.words[w] = read<u32>(words + w * GROUPS);
    }
    return flips;
  }

  static DEVICE void flip(Values& v, const Flips& flips) {
    UNROLL
    for (int i = 0; i < VALUES; i++) {
      int pair = i % 32 / 2, half = i % 2;
      int bit = 15 + 16 * half - pair;  // as `pair_signs` has it
      if (flips.words[i / 32] >> bit & 1) v[i] = __uint_as_float(__float_as_uint(v[i]) ^ ~MAGNITUDE);
    }
  }

  static DEVICE void transform(Values& v) {
    butterflies<Config::FROM, Config::TO>(v);
    transform_columns<RUN>(v, typename Config::Matrix{});
  }

  // As the first level, it also decodes and signs the input. 16-bit values are signed two at a time.
  template <class T>
  static DEVICE void transform(Raw<T> raw, const Flips& flips, Values& v) {
    constexpr bool PAIRS = sizeof(T) == 2 && RUN > 1;
    if constexpr (PAIRS) {
      UNROLL
      for (int i = 0; i < VALUES; i += 2) {
        u32& pair = raw.runs[i / RUN].words[i % RUN / 2];
        pair ^= pair_signs(flips.words[i / 32], i % 32 / 2);
      }
    }
    UNROLL
    for (int i = 0; i < VALUES; i++) v[i] = decode(raw.runs[i / RUN], i % RUN);
    if constexpr (!PAIRS) flip(v, flips);
    transform(v);
  }
};
