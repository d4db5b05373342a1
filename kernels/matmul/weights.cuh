// Operand b where the tensor cores cannot take its codes: 4-bit ones, or any beside 16-bit values. They are
// decoded in registers (decoder.cuh), so a step of its 128 bytes meets PANELS steps of a.
#pragma once
#include "matmul/operand.cuh"

template <class Config>
struct Weights {
  using Code = Config::Element;
  using Element = Config::Value;  // what the tensor cores get
  using Scales = Config::Scales;
  using Scale = Scales::Element;
  static constexpr int ROWS = Config::ROWS, DEPTH = 8 * STEP_BYTES / BITS_OF<Code>, PANELS = DEPTH / 64;

  // The decoder applies the scales of GROUPED weights, and the epilogue those of whole rows or tensors.
  static constexpr bool CENTRED = USED<typename Scales::ZeroPoints>;
  static constexpr bool GROUPED = BLOCK_COLS<Scales> != WHOLE || CENTRED;
  static constexpr bool INNER = false, OUTER = !GROUPED || Scales::TWO_LEVELS;
  static constexpr int GROUP = smaller<i64>(BLOCK_COLS<Scales>, DEPTH), GROUPS = DEPTH / GROUP;  // in a step
  static_assert(GROUP >= 16, "one instruction's 16 columns share their scale");

  const u8* data;
  Strides strides;  // in bytes
  TensorMap map;
  Broadcast own;
  int rows, bytes, blocks;  // the last two in a row
  ScaleReader<Scales> scales;

  DEVICE Coord block(int batch, int row, u32 group) const {
    u64 last = u32(smaller(row, rows - 1));
    return {own(batch), i64(last / BLOCK_ROWS<Scales>), i64(group / u64(BLOCK_COLS<Scales> / GROUP))};
  }

  DEVICE float scale(int batch, int row, int) const {
    return GROUPED ? scales.tensor_scale(own(batch)) : scales.load(block(batch, row, 0), 1);
  }

  // As they lie in memory, and zeros beyond the row.
  template <int N>
  struct Groups {
    Pack<Scale, N> scales;
    Pack<u8, N> zero_points;
  };

  template <int N>
  DEVICE Groups<N> groups(int batch, int row, int first) const {
    constexpr bool IN_A_LINE = Scales::ADDRESSING == Addressing::Strided && BLOCK_COLS<Scales> == GROUP;
    const auto& zero_points = scales.zero_points;
    Groups<N> found = {};
    if constexpr (IN_A_LINE && N > 1) {
      auto line = [&]<class T>(const T* data, Strides strides) {
        return Line<const T>{data + strides.offset(block(batch, row, 0)), strides.col, blocks};
      };
      found.scales = load_runs<Config::SCALE_RUN, N>(line(scales.data, scales.strides), first);
      if constexpr (CENTRED) {
        found.zero_points =
            load_runs<Config::ZERO_POINT_RUN, N>(line(zero_points.data, zero_points.strides), first);
      }
    } else {
      UNROLL
      for (int i = 0; i < N; i++) {
        Coord at = block(batch, row, first + i);
        if (at.col >= blocks) break;
        found.scales.put(i, read_element(scales.data + scales.offset(at)));
        if constexpr (CENTRED)
          found.zero_points.put(i, read_element(zero_points.data + zero_points.strides.offset(at)));
      }
    }
    return found;
  }

  // Into L2.
  DEVICE void prefetch_group(int batch, int row, int group) const {
    if (Coord at = block(batch, row, group); at.col < blocks) {
      prefetch(scales.data + scales.offset(at));
      if constexpr (CENTRED) prefetch(scales.zero_points.data + scales.zero_points.strides.offset(at));
    }
  }
};

template <class Config>
using OperandOrWeights = Either<Config::DECODED, Weights<Config>, Operand<Config>>;
