// Loads an operand's panels without TMA: by cp.async or, before compute capability 8.0, through registers.
//
// A stage holds PANELS consecutive steps of a tile's rows. Neighbouring threads take neighbouring chunks of a
// row, through all those steps. So each thread has one chunk of one panel, which it copies for a few rows.
#pragma once
#include "mma/panel.cuh"

// Every stage has one group of copies to wait for, even if it has no copies.
DEVICE void commit_panels() {
#if __CUDA_ARCH__ >= 800
  commit_copies();
#endif
}

// The whole CTA waits until at most the latest PENDING stages are still in flight.
template <int PENDING>
DEVICE void await_panels() {
#if __CUDA_ARCH__ >= 800
  await_copies<PENDING>();
#endif
  __syncthreads();
}

// Where a chunk of a row lies in a stage, in bytes. Each further panel has its chunks in another order,
// beside its swizzle, so that the same chunk of each meets different banks.
template <int ROWS>
DEVICE u32 place_in_stage(u32 row, u32 chunk) {
  u32 panel = chunk / STEP_CHUNKS, place_in_row = chunk % STEP_CHUNKS ^ 2 * panel ^ row % SWIZZLE_ROWS;
  return (panel * ROWS + row) * STEP_BYTES + place_in_row * CHUNK_BYTES;
}

template <int ROWS, int PANELS, int THREADS>
struct PanelLoader {
  static constexpr int ROW_THREADS = STEP_CHUNKS * PANELS;
  static constexpr int ROW_SPACING = THREADS / ROW_THREADS;  // from one of a thread's rows to its next
  static constexpr int THREAD_ROWS = (ROWS + ROW_SPACING - 1) / ROW_SPACING;

  const u8* first_chunk;
  i64 pitch;       // the bytes in ROW_SPACING rows
  int live_rows;   // of the tile, from this thread's first on
  int bytes_left;  // in a row, from the first chunk on
  u32 place;       // of the first chunk in a stage, in bytes
#if __CUDA_ARCH__ < 800
  Chunk in_flight[THREAD_ROWS];
#endif

  // The tile begins at `tile_row`. From `end_row` on, a panel keeps what it held, which reaches only
  // accumulators that are never stored.
  DEVICE PanelLoader(const auto& operand, int batch, int tile_row, int end_row) {
    u32 row = threadIdx.x / ROW_THREADS, chunk = threadIdx.x % ROW_THREADS;
    first_chunk =
        operand.data + operand.strides.offset(operand.own_batch(batch), tile_row + row) + chunk * CHUNK_BYTES;
    pitch = ROW_SPACING * operand.strides.row;
    live_rows = smaller(end_row - tile_row, ROWS) - row;
    bytes_left = operand.row_bytes - chunk * CHUNK_BYTES;
    place = held(place_in_stage<ROWS>(row, chunk));
  }

  DEVICE Chunk* place_of(Panel<ROWS> (&panels)[PANELS], int i) const {
    u32 rows_down = i * ROW_SPACING, swizzled = place ^ rows_down % SWIZZLE_ROWS * CHUNK_BYTES;
    return reinterpret_cast<Chunk*>(reinterpret_cast<u8*>(panels) + swizzled + rows_down * STEP_BYTES);
  }

  // Starts this thread's copies of the stage with this number along K. Beyond the end of a row, it gets
  // zeros.
  DEVICE void start(Panel<ROWS> (&panels)[PANELS], int number) {
    int first_byte = number * ROW_THREADS * CHUNK_BYTES;
    if (bytes_left - first_byte >= CHUNK_BYTES) {
      copy_rows(panels, first_chunk + first_byte, CHUNK_BYTES);
    } else {
      // Even a copy of no bytes must name a valid address, which the start of the row is.
      int bytes = larger(bytes_left - first_byte, 0),
          row_start = -int(threadIdx.x % ROW_THREADS * CHUNK_BYTES);
      copy_rows(panels, here(first_chunk) + (bytes ? first_byte : row_start), bytes);
    }
  }

  DEVICE void copy_rows([[maybe_unused]] Panel<ROWS> (&panels)[PANELS], const u8* from, int bytes) {
    UNROLL
    for (int i = 0; i < THREAD_ROWS; i++, from += pitch) {
      if (i * ROW_SPACING >= live_rows) continue;
#if __CUDA_ARCH__ >= 800
      copy_chunk(place_of(panels, i), from, bytes);
#else
      in_flight[i] = read_clipped_chunk(from, bytes);
#endif
    }
  }

  // Follows `start`, as late as can be.
  DEVICE void finish([[maybe_unused]] Panel<ROWS> (&panels)[PANELS]) const {
#if __CUDA_ARCH__ < 800
    UNROLL
    for (int i = 0; i < THREAD_ROWS; i++) {
      if (i * ROW_SPACING < live_rows) write_shared(place_of(panels, i), in_flight[i]);
    }
#endif
  }
};
