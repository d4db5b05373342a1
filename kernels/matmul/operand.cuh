// One side of out = a @ b.T: (batch, rows, depth) codes or plain values, and the scales of the codes.
#pragma once
#include "common/entry.cuh"
#include "formats/layouts.cuh"
#include "matmul/panel.cuh"

template <class Scales>
constexpr i64 BLOCK_ROWS = Scales::Block::ROWS;
template <>
constexpr i64 BLOCK_ROWS<void> = WHOLE;
template <class Scales>
constexpr i64 BLOCK_COLS = Scales::Block::COLS;
template <>
constexpr i64 BLOCK_COLS<void> = WHOLE;

// Which of an array's batches serves each of the result's.
struct Broadcast {
  u32 repeats, count;

  DEVICE int operator()(u32 batch) const { return batch / repeats % count; }
};

template <class Config>
struct Operand {
  using Element = Config::Element;
  using Scales = Config::Scales;
  static constexpr int ROWS = Config::ROWS;  // of a tile

  static constexpr int PANELS = 1;  // of a, for each of this operand's as b

  // Inner scales change along the sum, and multiply each step's part of it. Outer ones multiply the total.
  static constexpr bool INNER = BLOCK_COLS<Scales> != WHOLE, OUTER = USED<Scales> && !INNER;
  // So many rows of any tile share a scale. The lanes of a warp all have the same ones if that is UNIFORM.
  // PACKED experts' tiles begin at any row.
  static constexpr int SPACING = BLOCK_ROWS<Scales> < 16 || (Config::PACKED && BLOCK_ROWS<Scales> != WHOLE)
                                     ? 1
                                     : smaller<i64>(BLOCK_ROWS<Scales>, ROWS & -ROWS);
  static constexpr bool UNIFORM = SPACING > 1;
  static constexpr bool SCALES_IN_FOURS = Config::SCALES_IN_FOURS;  // four steps' are an aligned vector
  static_assert(!INNER || (sizeof(Element) == 1 && BLOCK_COLS<Scales> % STEP_BYTES == 0),
                "a step lies in one block");

  const u8* data;
  Strides strides;  // in bytes
  TensorMap map;
  Broadcast own;
  int rows, bytes;  // in a row
  ScaleReader<Scales> scales;

  // A row beyond the last gets the last one's. Its sums are never stored.
  DEVICE Coord block(int batch, int row, int step) const {
    u64 last = u32(smaller(row, rows - 1)), col = u32(step * STEP_BYTES);
    return {own(batch), i64(last / BLOCK_ROWS<Scales>), i64(col / BLOCK_COLS<Scales>)};
  }

  DEVICE float scale(int batch, int row, int step) const {
    if constexpr (USED<Scales>)
      return scales.load(block(batch, row, step), 1);
    else
      return 1;
  }
};
