// Loads an operand's panels without TMA: by cp.async or, before compute capability 8.0, through registers.
//
// A stage of the portable kernel holds STAGE_STEPS consecutive steps. Neighbouring threads take neighbouring
// chunks of a row, through all those steps. So each thread has one chunk of one step, which it copies for a
// few rows.
#pragma once
#include "mma/panel.cuh"

template <int ROWS, int THREADS, int STAGE_STEPS>
struct PanelLoader {
  static constexpr int ROW_THREADS = STEP_CHUNKS * STAGE_STEPS;
  static constexpr int ROW_SPACING = THREADS / ROW_THREADS;  // from one of a thread's rows to its next

  const u8* first_row_data;
  i64 pitch;      // the bytes in ROW_SPACING rows
  int live_rows;  // of the tile, from this thread's first on
  int row_bytes;

  static DEVICE int first_row() { return threadIdx.x / ROW_THREADS; }
  static DEVICE int step_in_stage() { return threadIdx.x / STEP_CHUNKS % STAGE_STEPS; }
  static DEVICE u32 chunk() { return threadIdx.x % STEP_CHUNKS; }

  // The tile begins at `tile_row`. From `end_row` on, a panel keeps what it held, which reaches only
  // accumulators that are never stored.
  DEVICE PanelLoader(const auto& operand, int batch, int tile_row, int end_row)
      : first_row_data(operand.data +
                       operand.strides.offset(operand.own_batch(batch), tile_row + first_row())),
        pitch(ROW_SPACING * operand.strides.row),
        live_rows(smaller(end_row - tile_row, ROWS) - first_row()),
        row_bytes(operand.row_bytes) {}

  // Starts this thread's copies into a panel. Beyond the end of a row, the panel gets zeros.
  DEVICE void load(Panel<ROWS>& panel, int step) const {
    int first_byte = step * STEP_BYTES + chunk() * CHUNK_BYTES;
    int bytes = larger(smaller(row_bytes - first_byte, CHUNK_BYTES), 0);
    // Even a copy of no bytes must name a valid address.
    const u8* from = first_row_data + (bytes ? first_byte : 0);
    UNROLL
    for (int row = 0; row < ROWS; row += ROW_SPACING, from += pitch) {
      if (row < live_rows) copy_chunk(panel.chunk(first_row() + row, chunk()), from, bytes);
    }
  }
};
