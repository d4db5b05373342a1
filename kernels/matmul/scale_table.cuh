// In shared memory: one operand's inner scales for a run of steps, as float32 whatever their layout.
//
// The copy engine cannot fetch a column of four-byte scales from an array in C order, so warps do. Their
// lanes lie along the steps, which are neighbours there.
#pragma once
#include "matmul/accumulator.cuh"
#include "matmul/pipeline.cuh"

constexpr int TABLE_STEPS = 8;  // a sector of each row. A table begins at a multiple

// Every access to shared memory holds up wgmma, so each kind of table is laid out for the fewest.
template <class Operand, bool TALL>
struct alignas(16) ScaleTable {
  static constexpr int SPACING = Operand::SPACING;
  static constexpr int ENTRIES = Operand::INNER ? (Operand::ROWS - 1) / SPACING + 1 : 1;
  static constexpr bool BY_ROWS = TALL && ENTRIES > 2, BY_LANES = !TALL && !Operand::UNIFORM;
  static constexpr int PITCH = ENTRIES + (BY_LANES ? 4 : 0);  // so that the fetching lanes meet every bank

  float scales[TABLE_STEPS * PITCH];

  static DEVICE u32 place(u32 step, u32 entry) {
    // A row's steps lie together, as in memory, and swizzled so that 8 rows meet 8 banks.
    if constexpr (BY_ROWS) return entry * TABLE_STEPS + (step ^ (entry & 4));
    // Of every 16 rows, a lane's four lie together.
    if constexpr (BY_LANES) entry = (entry & ~14) | (entry & 6) << 1 | (entry & 8) >> 2;
    return step * PITCH + entry;
  }

  // For the rows from `top` on.
  DEVICE void load(auto& factors, int step, int top) const {
    factors.load([&](u32 row) { return read_shared(scales + place(step, (top + row) / SPACING)); });
  }

  // For those from FIRST to END of them.
  template <int FIRST, int END>
  DEVICE void load(auto& factors, int step, int top) const {
    static_assert(BY_LANES);
    auto fours = reinterpret_cast<const Vector<4>*>(scales + step * PITCH + top) + threadIdx.x % 4;
    UNROLL
    for (int i = FIRST / 4; i < END / 4 && Operand::INNER; i += 4) {
      Vector<4> four = read_shared(fours + i);
      UNROLL
      for (int j = 0; j < 4; j++) factors.values[i + j] = __uint_as_float(four.words[j]);
    }
  }

  // Of the rows from `top` to `end`. float32 goes by cp.async, which the caller must wait for.
  DEVICE void fetch(const Operand& operand, int batch, int top, int end, int first_step, int end_step,
                    u32 thread) {
    constexpr int AT_ONCE = BY_ROWS && Operand::SCALES_IN_FOURS ? 4 : 1, LANES = TABLE_STEPS / AT_ONCE;
    int step = thread % LANES * AT_ONCE;
    int rows = first_step + step < end_step ? smaller(end - top, Operand::ROWS) : 0;
    if constexpr (Operand::INNER) {
      ROLLED
      for (int i = thread / LANES; i * SPACING < rows; i += 32 * SCALE_FETCHERS / LANES) {
        Coord block = operand.block(batch, top + i * SPACING, first_step + step);
        float* to = scales + place(step, i);
        if constexpr (SAME<typename Operand::Scales::Element, float32>) {
          const float* from = operand.scales.data + operand.scales.offset(block);
          AT_ONCE == 4 ? copy_async(to, from, 16) : copy_word_async(to, from);
        } else {
          write_shared(to, operand.scales.load(block, 1));
        }
      }
    }
  }
};
