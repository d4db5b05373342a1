// One operand's inner scales for 8 steps of a tile, in shared memory. They are float32 there, whatever their
// type and layout in global memory.
//
// TMA cannot load a column of four-byte scales from an array in C order, so the scale warps load them. Their
// lanes lie along the steps, whose scales are neighbours in such an array.
#pragma once
#include "matmul/accumulator.cuh"
#include "matmul/warp_roles.cuh"

// A table takes one 32-byte sector of each row's scales, and so its first step is a multiple of this.
constexpr int TABLE_STEPS = 8;

// For each step, the table has an entry for each run of rows that share a scale. Every access to shared
// memory holds up wgmma, so the entries lie in the order that takes the fewest:
//
//   BY_ROWS   [entry][step]   For an lhs of many entries. The steps lie as in global memory, so that four can
//                             be copied at once.
//   BY_LANES  [step][entry]   For an rhs with a scale for each row. The entries are permuted, so that a lane
//                             can read four at once.
//   neither   [step][entry]   For the rest, which have few entries.
template <class Operand, bool IS_LHS>
struct alignas(16) ScaleTable {
  static constexpr int ROWS_PER_SCALE = Operand::ROWS_PER_SCALE;
  static constexpr int ENTRIES = Operand::INNER_SCALES ? (Operand::TILE_ROWS - 1) / ROWS_PER_SCALE + 1 : 1;
  static constexpr bool BY_ROWS = IS_LHS && ENTRIES > 2;
  static constexpr bool BY_LANES = !IS_LHS && !Operand::UNIFORM_SCALES;
  // The padding lets the lanes that fill the table meet every bank.
  static constexpr int PITCH = ENTRIES + (BY_LANES ? 4 : 0);

  float scales[TABLE_STEPS * PITCH];

  static DEVICE u32 index_of(u32 step, u32 entry) {
    if constexpr (BY_ROWS) {
      // Entries that lie four apart would share their banks, so they swap the two halves of their steps.
      return entry * TABLE_STEPS + (step ^ (entry & 4));
    } else if constexpr (BY_LANES) {
      // Of every 16 rows, lane 4g + t has 2t, 2t + 1, 2t + 8 and 2t + 9. Those go to places 4t to 4t + 3.
      constexpr u32 LANE_BITS = 0b0110, HALF_BIT = 0b1000;
      u32 permuted = (entry & ~(LANE_BITS | HALF_BIT)) | (entry & LANE_BITS) << 1 | (entry & HALF_BIT) >> 2;
      return step * PITCH + permuted;
    } else {
      return step * PITCH + entry;
    }
  }

  // Reads a lane's LhsScales or RhsScales, for the tile's rows from `first_row` on.
  DEVICE void read(auto& lane_scales, int step, int first_row) const {
    lane_scales.load(
        [&](u32 row) { return read_shared(scales + index_of(step, (first_row + row) / ROWS_PER_SCALE)); });
  }

  // Reads part of a lane's RhsScales as vectors: rows FIRST up to END, counted from `first_row`.
  template <int FIRST, int END>
  DEVICE void read_vectors(auto& lane_scales, int step, int first_row) const {
    static_assert(BY_LANES);
    if constexpr (Operand::INNER_SCALES) {
      // A lane has a quarter of the rows, and every fourth vector.
      auto vectors = reinterpret_cast<const Vector<4>*>(scales + step * PITCH + first_row) + threadIdx.x % 4;
      UNROLL
      for (int i = FIRST / 4; i < END / 4; i += 4) {
        Vector<4> vector = read_shared(vectors + i);
        UNROLL
        for (int j = 0; j < 4; j++) lane_scales.values[i + j] = __uint_as_float(vector.words[j]);
      }
    }
  }

  // The scale warps fill the table for the tile that begins at `first_row`, up to `end_row` and `end_step`.
  // float32 scales go by cp.async, which the caller must wait for.
  DEVICE void fill(const Operand& operand, int batch, int first_row, int end_row, int first_step,
                   int end_step, u32 thread) {
    if constexpr (Operand::INNER_SCALES) {
      constexpr bool COPIES_VECTORS = BY_ROWS && Operand::VECTOR_SCALES;
      constexpr int THREAD_STEPS = COPIES_VECTORS ? 4 : 1;
      constexpr int ENTRY_THREADS = TABLE_STEPS / THREAD_STEPS;
      int step = thread % ENTRY_THREADS * THREAD_STEPS;
      int rows = first_step + step < end_step ? smaller(end_row - first_row, Operand::TILE_ROWS) : 0;
      ROLLED
      for (int entry = thread / ENTRY_THREADS; entry * ROWS_PER_SCALE < rows;
           entry += SCALE_THREADS / ENTRY_THREADS) {
        Coord block = operand.block_index(batch, first_row + entry * ROWS_PER_SCALE, first_step + step);
        float* to = scales + index_of(step, entry);
        if constexpr (!SAME<typename Operand::Scales::Element, float32>) {
          write_shared(to, operand.scales.load(block, /*tensor_scale=*/1));
        } else if constexpr (COPIES_VECTORS) {
          copy_async</*THROUGH_L1=*/false>(to, operand.scales.data + operand.scales.offset(block),
                                           CHUNK_BYTES);
        } else {
          copy_word_async(to, operand.scales.data + operand.scales.offset(block));
        }
      }
    }
  }
};
