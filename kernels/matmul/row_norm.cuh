// RMSNorm of the rows of a, inside the product of few rows.
//
// A norm multiplies a row by its weights, and then by one gain. A warp applies the weights as it stages each
// step of a, and meanwhile adds up the squares. The gain then multiplies the finished sums. So nothing waits
// for the whole row. Only bfloat16 has the range to be weighted before it is normalized.
#pragma once
#include "common/fold.cuh"
#include "matmul/staged_rows.cuh"

template <class Config>
struct RowNorm {
  static constexpr int MOST_ROWS = 32 / STEP_CHUNKS;  // a lane keeps the squares of one

  const u8* weight;  // as long as a row of a
  float eps, inverse_width;

  template <class StagedRows>
  DEVICE void prefetch(u32 step, int row_bytes) const {
    if (int offset = StagedRows::copied_offset(step); offset < row_bytes) ::prefetch(weight + offset);
  }

  // In place of `rows.load`.
  template <class StagedRows>
  DEVICE void stage(const StagedRows& rows, u32 step, int row_bytes, float& squares) const {
    if (rows.first_copied_row() >= rows.live_rows) return;
    Chunk values = {}, weights = {};
    if (int offset = rows.copied_offset(step); StagedRows::ENDS_WITH_STEP || offset < row_bytes) {
      values = read<Chunk>(rows.first_source + step * StagedRows::STAGE_BYTES);
      weights = read<Chunk>(weight + offset);
    }
    auto pack = relabel<bfloat16, 8>(values);
    UNROLL
    for (int i = 0; i < 8; i++) accumulate(squares, decode(pack, i), decode(pack, i));
    UNROLL
    for (int i = 0; i < 4; i++)
      values.words[i] = multiply_add_pairs<bfloat16>(values.words[i], weights.words[i], 0);
    write_shared(rows.copied_place(/*stage=*/0, rows.first_copied_row()), values);
  }

  // Leaves each row's squares from this warp in shared memory. The whole warp must call this.
  template <class StagedRows, int WARPS>
  static DEVICE void share(float squares, float (&of_warps)[MOST_ROWS][WARPS]) {
    squares = sum_over_lanes<StagedRows::ROW_CHUNKS>(squares);
    if (StagedRows::copied_chunk() == 0)
      write_shared(&of_warps[StagedRows::first_copied_row()][threadIdx.x / 32], squares);
  }

  template <int WARPS>
  DEVICE float gain(const float (&of_warps)[WARPS]) const {
    float squares = 0;
    UNROLL
    for (const float& each : of_warps) squares = add(squares, read_shared(&each));
    return rough_rsqrt(multiply_add(squares, inverse_width, eps));
  }
};

template <>
struct RowNorm<void> {
  static constexpr int MOST_ROWS = 1;  // an array cannot be empty
};
