// The few rows of a, as a team of WARPS keeps them in shared memory: for each stage, the columns that meet
// one step of b. Those are A_PANELS lines of 128 bytes of each row.
//
// Read straight from global memory, they would take more registers than b does. The copies go through the L1
// cache, where the multiprocessor's other CTAs find them.
//
// Lane 4g + t reads row g of each 8, and there the chunks that meet its own chunks of b (streamed_row.cuh).
#pragma once
#include "matmul/accumulator.cuh"
#include "matmul/streamed_row.cuh"

// In shared memory, the rows lie ROW_PITCH bytes apart.
template <class A, int A_PANELS, int WARPS, int ROW_PITCH, RowEnd ROW_END>
struct StagedRows {
  static constexpr int OCTETS = A::TILE_ROWS / 8;
  static constexpr int ROW_CHUNKS = STEP_CHUNKS * A_PANELS;  // in a stage
  static constexpr int STAGE_BYTES = ROW_CHUNKS * CHUNK_BYTES;

  // The team copies so many rows at a time, with a chunk to each lane.
  static constexpr int COPY_ROWS = 32 * WARPS / ROW_CHUNKS;

  static constexpr bool ENDS_WITH_STEP = ROW_END == RowEnd::WithStep;

  using Scales = RhsScales<A, A::TILE_ROWS / 2>;

  u8* team_rows;
  u32 team_offset;         // of this team's, in each row
  const u8* first_source;  // of this lane's copies
  int live_rows;
  u32 read_offsets[OCTETS];  // of this lane's first chunk in each of its rows
  A::ScaleRow scale_rows[Scales::COUNT];

  DEVICE StagedRows(const A& a, int own_batch, int first_row, int live_rows, void* team_rows, u32 team_offset)
      : team_rows(static_cast<u8*>(team_rows)), team_offset(team_offset), live_rows(live_rows) {
    i64 offset = a.strides.offset(own_batch, first_row + first_copied_row()) + copied_chunk() * CHUNK_BYTES;
    first_source = pinned(a.data + offset);
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++) {
      u32 row = smaller(8 * octet + lhs_row(0), live_rows - 1);  // a row beyond the last stands for the last
      read_offsets[octet] = pinned(team_offset + offset_of(row, threadIdx.x % SPAN_CHUNKS * A_PANELS));
    }
    UNROLL
    for (int i = 0; i < Scales::COUNT; i++)
      scale_rows[i] = a.scale_row(own_batch, first_row + smaller(Scales::row_of(i), live_rows - 1)).pinned();
  }

  static DEVICE int first_copied_row() { return threadIdx.x % (32 * WARPS) / ROW_CHUNKS; }
  static DEVICE int copied_chunk() { return threadIdx.x % ROW_CHUNKS; }
  static DEVICE u32 copied_offset(u32 step) { return step * STAGE_BYTES + copied_chunk() * CHUNK_BYTES; }

  // Eight lanes read at a time: from two rows, and in each from four chunks that lie A_PANELS apart. The
  // swizzle sends them to eight different places in their lines, so that they meet every bank.
  static DEVICE u32 offset_of(u32 row, u32 index) {
    u32 row_swizzle = row % 2 * (A_PANELS == 1 ? 4 : A_PANELS / 2);
    u32 line_swizzle = A_PANELS == 4 ? index / STEP_CHUNKS % 2 : 0;
    return row * ROW_PITCH + (index ^ row_swizzle ^ line_swizzle) * CHUNK_BYTES;
  }

  DEVICE Chunk* chunk(int stage, u32 offset) const {
    return reinterpret_cast<Chunk*>(team_rows + offset + stage * STAGE_BYTES);
  }

  // Where this lane's chunk of a row goes.
  DEVICE Chunk* copied_place(int stage, int row) const {
    return chunk(stage, team_offset + offset_of(row, copied_chunk()));
  }

  // Starts copying a step into a stage, and loading its inner scales. Beyond a row's end, the stage gets
  // zeros.
  DEVICE void load(int stage, Scales& scales, const A& a, u32 step) const {
    int bytes_left = a.row_bytes - copied_offset(step);
    int bytes = ENDS_WITH_STEP ? CHUNK_BYTES : larger(smaller(bytes_left, CHUNK_BYTES), 0);
    // Even a copy of no bytes must name a valid address.
    const u8* from = bytes ? first_source + step * STAGE_BYTES : first_source - copied_chunk() * CHUNK_BYTES;
    ROLLED
    for (int row = first_copied_row(); row < live_rows; row += COPY_ROWS, from += COPY_ROWS * a.strides.row)
      copy_chunk</*THROUGH_L1=*/true>(copied_place(stage, row), from, bytes);

    if constexpr (A::INNER_SCALES) {
      UNROLL
      for (int i = 0; i < Scales::COUNT; i++) scales.values[i] = a.scale(scale_rows[i], step);
    }
  }

  // Ends a stage's copies, even if there are none.
  static DEVICE void commit() {
#if __CUDA_ARCH__ >= 800
    commit_copies();
#endif
  }

  // Waits until at most PENDING stages of this lane's copies are still in flight.
  template <int PENDING>
  static DEVICE void await() {
#if __CUDA_ARCH__ >= 800
    await_copies<PENDING>();
#endif
  }

  // Reads what meets one part of this lane's chunk of a span.
  DEVICE void read(Chunk (&to)[OCTETS], int stage, int span, int part) const {
    // From the lane's first chunk, this goes so many lines down and chunks along. Only the latter are
    // swizzled.
    int distance = span * SPAN_CHUNKS * A_PANELS + part;
    int lines = distance / STEP_CHUNKS, chunks = distance % STEP_CHUNKS;
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++) {
      const Chunk* in_first_line = chunk(stage, read_offsets[octet] ^ chunks * CHUNK_BYTES);
      to[octet] = read_shared(in_first_line + lines * STEP_CHUNKS);
    }
  }
};
