// A tile's rows of one operand in shared memory, for one step along the summed axis.
#pragma once
#include "common/ptx_mma.cuh"

constexpr int STEP_BYTES = 128;

// A row is 8 chunks of 16 bytes. Their order is swizzled by the row, so that a column meets every bank.
template <int ROWS>
struct alignas(8 * STEP_BYTES) Panel {
  Vector<4> chunks[ROWS][8];

  DEVICE Vector<4>* chunk(int row, int index) { return &chunks[row][index ^ (row & 7)]; }
  DEVICE void* from_row(int row) { return chunks[row]; }
};

// A lane's place in a row, in one of several panels. Moving along the row then takes one instruction.
struct RowCursor {
  const u8* panels;
  u32 offset;

  DEVICE RowCursor(const void* panels, u32 skipped_bytes, u32 row)
      : panels(static_cast<const u8*>(panels)), offset(skipped_bytes + row * STEP_BYTES + row % 8 * 16) {}

  // `down` is a multiple of 8 rows.
  DEVICE const Vector<4>* at(int chunk, int down = 0) const {
    return reinterpret_cast<const Vector<4>*>(panels + (offset ^ 16 * chunk) + down * STEP_BYTES);
  }
};

template <class Tall, class Wide>
struct Panels {
  Panel<Tall::ROWS> tall;
  Panel<Wide::ROWS> wide;
};

// A warp loads two chunks of 16 rows, as the tensor cores take them from registers.
template <int ROWS>
DEVICE void load_fragment(u32 (&words)[4], Panel<ROWS>& panel, int top, int chunk) {
  load_matrices(words, panel.chunk(top + threadIdx.x % 16, chunk + threadIdx.x % 32 / 16));
}
