// An operand of out = a @ b.T that the tensor cores take as it is: (batch, rows, K) plain values, or 8-bit
// codes and their scales.
#pragma once
#include "common/entry.cuh"
#include "formats/layouts.cuh"
#include "mma/panel.cuh"

// The shape of the blocks that share a scale. An operand with no scales counts as one block.
template <class Scales>
constexpr i64 BLOCK_ROWS = Scales::Block::ROWS;
template <>
constexpr i64 BLOCK_ROWS<void> = WHOLE;
template <class Scales>
constexpr i64 BLOCK_COLS = Scales::Block::COLS;
template <>
constexpr i64 BLOCK_COLS<void> = WHOLE;

// Maps a batch of the result to the batch of an input that serves it. The input has `count` batches, and each
// serves `repeats` consecutive ones of the result.
template <class Picks>
struct Broadcast;

template <>
struct Broadcast<void> {
  u32 repeats, count;

  DEVICE int operator()(u32 batch) const { return batch / repeats % count; }
};

// Or else each batch of the result picks one. A pick that is out of range stands for the last.
template <class Picks>
struct Broadcast {
  PerBatch<int> picks;
  u32 count;

  DEVICE int operator()(u32 batch) const { return smaller<u32>(picks[batch], count - 1); }
};

// Where the scales and zero points of one row begin. In every layout, a block's offset is the sum of one for
// its row and one for its column.
template <class Scales>
struct ScaleRow {
  static constexpr bool HAS_ZERO_POINTS = USED<typename Scales::ZeroPoints>;

  const Scales::Element* scales;
  const u8* zero_points;

  static DEVICE ScaleRow of(const ScaleReader<Scales>& reader, int own_batch, u32 row) {
    Coord at = {own_batch, i64(u64(row) / BLOCK_ROWS<Scales>), 0};
    ScaleRow found = {reader.data + reader.offset(at)};
    if constexpr (HAS_ZERO_POINTS)
      found.zero_points = reader.zero_points.data + reader.zero_points.strides.offset(at);
    return found;
  }

  DEVICE ScaleRow pinned() const {
    return {::pinned(scales), HAS_ZERO_POINTS ? ::pinned(zero_points) : nullptr};
  }

  DEVICE ScaleRow here() const { return {::here(scales), HAS_ZERO_POINTS ? ::here(zero_points) : nullptr}; }

  // Those of the next row, within an aligned run of four.
  DEVICE ScaleRow next(const ScaleReader<Scales>& reader) const {
    Coord one_down = {0, BLOCK_ROWS<Scales> == 1, 0};
    ScaleRow found = {scales + reader.offset(one_down)};
    if constexpr (HAS_ZERO_POINTS)
      found.zero_points = zero_points + reader.zero_points.strides.offset(one_down);
    return found;
  }
};

template <>
struct ScaleRow<void> {
  static DEVICE ScaleRow of(const ScaleReader<void>&, int, u32) { return {}; }
  DEVICE ScaleRow pinned() const { return {}; }
  DEVICE ScaleRow here() const { return {}; }
  DEVICE ScaleRow next(const ScaleReader<void>&) const { return {}; }
};

template <class Config>
struct Operand {
  using MmaType = Config::MmaType;  // what the tensor cores take
  using Scales = Config::Scales;
  using ScaleRow = ::ScaleRow<Scales>;
  static constexpr int TILE_ROWS = Config::TILE_ROWS;

  // If this operand is b, one of its panels meets so many of a's. It is more only for Weights.
  static constexpr int A_PANELS = 1;

  // Inner scales change along K, so they multiply each step's partial sums. Outer scales do not, so the
  // epilogue applies them once.
  static constexpr bool INNER_SCALES = BLOCK_COLS<Scales> != WHOLE;
  static constexpr bool OUTER_SCALES = USED<Scales> && !INNER_SCALES;
  static_assert(!INNER_SCALES || (sizeof(MmaType) == 1 && BLOCK_COLS<Scales> % STEP_BYTES == 0),
                "a step lies in one block");

  // Every tile is made of runs of so many rows that share a scale.
  static DEVICE constexpr int rows_per_scale() {
    bool blocks_are_short = BLOCK_ROWS<Scales> < FRAGMENT_ROWS;
    bool tiles_begin_anywhere = Config::GROUPED && BLOCK_ROWS<Scales> != WHOLE;  // as grouped experts do
    if (blocks_are_short || tiles_begin_anywhere) return 1;
    int tile_alignment = TILE_ROWS & -TILE_ROWS;  // the largest power of two that divides it
    return smaller<i64>(BLOCK_ROWS<Scales>, tile_alignment);
  }
  static constexpr int ROWS_PER_SCALE = rows_per_scale();

  // Whether whole fragments share a scale, so that all the lanes of a warp need the same ones.
  static constexpr bool UNIFORM_SCALES = ROWS_PER_SCALE > 1;
  // Whether a row's scales for four steps are one aligned vector of float32.
  static constexpr bool VECTOR_SCALES = Config::VECTOR_SCALES;

  const u8* data;
  Strides strides;  // in bytes
  TensorMap map;    // only where TMA loads it
  Broadcast<typename Config::Picks> own_batch;
  int rows, row_bytes;
  ScaleReader<Scales> scales;

  // A row beyond the last gets the last one's block. Its results are never stored.
  DEVICE Coord block_index(int batch, int row, int step) const {
    u64 clipped_row = u32(smaller(row, rows - 1));
    return {own_batch(batch), i64(clipped_row / BLOCK_ROWS<Scales>), block_col(step)};
  }

  static DEVICE i64 block_col(u32 step) { return u64(step * STEP_BYTES) / BLOCK_COLS<Scales>; }

  DEVICE ScaleRow scale_row(int own_batch, int row) const { return ScaleRow::of(scales, own_batch, row); }

  DEVICE float scale(ScaleRow row, int step) const {
    if constexpr (USED<Scales>) {
      const auto* address = row.scales + scales.offset({0, 0, block_col(step)});
      return decode(Pack<typename Scales::Element, 1>{{read_element(address)}}, 0);
    } else {
      return 1;
    }
  }

  DEVICE float scale(int batch, int row, int step) const {
    return scale(scale_row(own_batch(batch), smaller(row, rows - 1)), step);
  }

  DEVICE float outer_scale(int batch, int row) const { return scale(batch, row, /*step=*/0); }
};
