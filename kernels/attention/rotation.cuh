// Rotates a row of queries or results in the registers of the lanes that share it, by Sylvester's matrix.
//
// LANES neighbouring lanes take turns with the row's runs of RUN columns. Each bit of a column's number is
// one step of butterflies: within a lane, or between two lanes if the bit tells them apart.
#pragma once
#include "common/ptx.cuh"

template <class Config>
struct Rotation {
  static constexpr int WORD_COLS = 32;

  u32 flips[Config::FLIP_WORDS];  // a bit for each column of a row, which is set where its sign is -1
  float scale;                    // one over the root of a block's width

  template <int LANES, int RUN, int N>
  DEVICE void apply(float (&values)[N]) const {
    flip_and_scale<LANES, RUN>(values);
    butterflies<LANES, RUN>(values);
  }

  template <int LANES, int RUN, int N>
  DEVICE void undo(float (&values)[N]) const {
    butterflies<LANES, RUN>(values);
    flip_and_scale<LANES, RUN>(values);
  }

  template <int LANES, int RUN, int N>
  DEVICE void flip_and_scale(float (&values)[N]) const {
    UNROLL
    for (int run = 0; run < N / RUN; run++) {
      int col = (run * LANES + lane_here() % LANES) * RUN;
      u32 word = 0;  // by masks, since an index that is known only at run time would spill the registers
      UNROLL
      for (int w = 0; w < Config::FLIP_WORDS; w++) word |= flips[w] & -u32(col / WORD_COLS == w);
      word >>= col % WORD_COLS;
      UNROLL
      for (int i = 0; i < RUN; i++) values[run * RUN + i] *= word >> i & 1 ? -scale : scale;
    }
  }

  template <int LANES, int RUN, int N>
  static DEVICE void butterflies(float (&values)[N]) {
    UNROLL
    for (int bit = 0; bit < Config::LOG2_BLOCK; bit++) {
      int cols_apart = 1 << bit;
      if (cols_apart >= RUN && cols_apart < RUN * LANES) {
        int lanes_apart = cols_apart / RUN;
        float own_sign = lane_here() & lanes_apart ? -1 : 1;
        UNROLL
        for (float& value : values) value = own_sign * value + __shfl_xor_sync(~0u, value, lanes_apart);
      } else {
        int apart = cols_apart < RUN ? cols_apart : cols_apart / LANES;
        UNROLL
        for (int i = 0; i < N; i++) {
          if (i & apart) continue;
          float low = values[i], high = values[i + apart];
          values[i] = low + high;
          values[i + apart] = low - high;
        }
      }
    }
  }
};

template <>
struct Rotation<void> {
  template <int LANES, int RUN>
  DEVICE void apply(auto&) const {}
  template <int LANES, int RUN>
  DEVICE void undo(auto&) const {}
};
