// A thread's share of fetching an operand's panels without the copy engine: the same 16 bytes of a few rows.
// Neighbouring threads take neighbouring chunks of a row, through a stage's DEEP steps.
#pragma once
#include "common/memory.cuh"
#include "matmul/panel.cuh"

template <int ROWS, int THREADS, int DEEP>
struct Chunks {
  static constexpr int APART = THREADS / (8 * DEEP);  // its rows

  const u8* first_row;
  i64 pitch;
  int rows, bytes;  // from its first row on, and in a row

  static DEVICE int row() { return threadIdx.x / (8 * DEEP); }
  static DEVICE int layer() { return threadIdx.x / 8 % DEEP; }

  // A panel's rows from `end` on keep what they held, which reaches only sums that are never stored.
  DEVICE Chunks(const auto& operand, int batch, int top, int end)
      : first_row(operand.data + operand.strides.offset(operand.own(batch), top + row())),
        pitch(APART * operand.strides.row),
        rows(smaller(end - top, ROWS) - row()),
        bytes(operand.bytes) {}

  DEVICE void fetch(Panel<ROWS>& panel, int step) const {
    int byte = step * STEP_BYTES + threadIdx.x % 8 * 16, count = larger(smaller(bytes - byte, 16), 0);
    const u8* from = first_row + (count ? byte : 0);
    UNROLL
    for (int i = 0; i < ROWS; i += APART, from += pitch) {
      if (i < rows) copy(panel.chunk(row() + i, threadIdx.x % 8), from, count);
    }
  }

  // Zeros follow the first `count` bytes.
  static DEVICE void copy(Vector<4>* to, const u8* from, int count) {
#if __CUDA_ARCH__ >= 800
    copy_async(to, from, count);
#else
    Line<const u8> line = {from, 1, count};
    auto chunk = count % 16 ? load<Access::Singly, 16>(line, 0) : load<Access::Aligned, 16>(line, 0);
    write_shared(to, {chunk.words[0], chunk.words[1], chunk.words[2], chunk.words[3]});
#endif
  }
};
