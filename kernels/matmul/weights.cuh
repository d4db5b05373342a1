// Operand b, where the tensor cores cannot take its codes as they are: 4-bit codes, or any codes beside an a
// of 16-bit values. decoder.cuh turns them into a's type in registers.
//
// A step is still 128 bytes of b, which are 128 or 256 columns. A panel of a has only 64, so a step meets two
// or four of those.
#pragma once
#include "matmul/operand.cuh"

// Columns along K, where values have 16 bits.
constexpr int PANEL_COLS = STEP_BYTES / 2;
constexpr int MMA_COLS = PANEL_COLS / PANEL_MMAS;

template <class Config>
struct Weights {
  using Code = Config::Code;
  using MmaType = Config::MmaType;  // what the codes are decoded to
  using Scales = Config::Scales;
  using Scale = Scales::Element;
  using ScaleRow = ::ScaleRow<Scales>;
  static constexpr int TILE_ROWS = Config::TILE_ROWS;
  static constexpr int STEP_COLS = 8 * STEP_BYTES / BITS_OF<Code>;
  static constexpr int A_PANELS = STEP_COLS / PANEL_COLS;

  // DECODER_SCALES change along K or come with zero points, and are loaded with the codes. The decoder
  // applies them, so promotion has none to apply; only streamed_row.cuh promotes some itself. The epilogue
  // applies any others: those of whole rows or tensors, and the upper of two levels.
  static constexpr bool HAS_ZERO_POINTS = USED<typename Scales::ZeroPoints>;
  static constexpr bool DECODER_SCALES = BLOCK_COLS<Scales> != WHOLE || HAS_ZERO_POINTS;
  static constexpr bool INNER_SCALES = false;
  static constexpr bool OUTER_SCALES = !DECODER_SCALES || Scales::TWO_LEVELS;

  // The decoder takes a block that is wider than a step as several, one for each step, with the same scale.
  // The kernels count a row's blocks in this way, and only `block_col` goes back to those in memory.
  static constexpr int BLOCK_WIDTH = smaller<i64>(BLOCK_COLS<Scales>, STEP_COLS);
  static constexpr int STEP_BLOCKS = STEP_COLS / BLOCK_WIDTH;
  static_assert(BLOCK_WIDTH >= MMA_COLS, "one MMA's columns share their scale");

  const u8* data;
  Strides strides;  // in bytes
  TensorMap map;    // only where TMA loads it
  Broadcast<typename Config::Picks> own_batch;
  int rows, row_bytes;
  int row_scales;  // how many a row has in memory
  ScaleReader<Scales> scales;

  // A row beyond the last gets the last one's block. Its results are never stored.
  DEVICE Coord block_index(int batch, int row, u32 block) const {
    u64 clipped_row = u32(smaller(row, rows - 1));
    return {own_batch(batch), i64(clipped_row / BLOCK_ROWS<Scales>), block_col(block)};
  }

  static DEVICE i64 block_col(u32 block) { return block / u64(BLOCK_COLS<Scales> / BLOCK_WIDTH); }

  DEVICE ScaleRow scale_row(int own_batch, int row) const { return ScaleRow::of(scales, own_batch, row); }

  DEVICE float outer_scale(int batch, int row) const {
    if constexpr (DECODER_SCALES) {
      return scales.tensor_scale(own_batch(batch));
    } else {
      return scales.load(block_index(batch, row, 0), /*tensor_scale=*/1);
    }
  }

  // The scales and zero points of N consecutive blocks of a row, with the bits that they have in memory.
  template <int N>
  struct BlockScales {
    Pack<Scale, N> scales;
    Pack<u8, N> zero_points;
  };

  // Blocks beyond the row's end get zeros.
  template <int N>
  DEVICE BlockScales<N> load_scales(ScaleRow row, int first_block) const {
    constexpr bool EVENLY_SPACED =
        Scales::ADDRESSING == Addressing::Strided && BLOCK_COLS<Scales> == BLOCK_WIDTH;
    BlockScales<N> loaded = {};
    if constexpr (EVENLY_SPACED) {
      Line<const Scale> line = {row.scales, scales.strides.col, row_scales};
      loaded.scales = load_runs<Config::SCALE_RUN, N>(line, first_block);
      if constexpr (HAS_ZERO_POINTS) {
        Line<const u8> zero_points = {row.zero_points, scales.zero_points.strides.col, row_scales};
        loaded.zero_points = load_runs<Config::ZERO_POINT_RUN, N>(zero_points, first_block);
      }
    } else {
      UNROLL
      for (int i = 0; i < N; i++) {
        Coord at = {0, 0, block_col(first_block + i)};
        if (at.col >= row_scales) break;
        loaded.scales.put(i, read_element(row.scales + scales.offset(at)));
        if constexpr (HAS_ZERO_POINTS)
          loaded.zero_points.put(i, read_element(row.zero_points + scales.zero_points.strides.offset(at)));
      }
    }
    return loaded;
  }

  template <int N>
  DEVICE BlockScales<N> load_scales(int batch, int row, int first_block) const {
    return load_scales<N>(scale_row(own_batch(batch), smaller(row, rows - 1)), first_block);
  }

  // Brings a block's scale and zero point into L2, and with them their neighbours in memory.
  DEVICE void prefetch_scales(int batch, int row, int block) const {
    Coord at = block_index(batch, row, block);
    if (at.col < row_scales) {
      prefetch(scales.data + scales.offset(at));
      if constexpr (HAS_ZERO_POINTS)
        prefetch(scales.zero_points.data + scales.zero_points.strides.offset(at));
    }
  }
};

template <class Config>
using OperandOrWeights = Either<Config::DECODED, Weights<Config>, Operand<Config>>;
