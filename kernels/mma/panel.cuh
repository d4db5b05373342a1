// Operands in shared memory.
//
// A product goes along K in steps, each of which takes 128 bytes of every row. A panel holds one step of a
// tile's rows of one operand. A row of it is 8 chunks of 16 bytes, in the 128-byte swizzle that TMA and wgmma
// know: chunk c of row r lies in place c ^ (r % 8). The same chunk of 8 rows then meets every bank.
#pragma once
#include "common/memory.cuh"
#include "common/ptx_mma.cuh"

constexpr int STEP_BYTES = 128;
constexpr int CHUNK_BYTES = 16;
constexpr int STEP_CHUNKS = STEP_BYTES / CHUNK_BYTES;

// The hardware swizzles by the bits of the address, so a panel must begin where the pattern does.
constexpr int SWIZZLE_ROWS = 8;
constexpr int PANEL_ALIGNMENT = SWIZZLE_ROWS * STEP_BYTES;

// A fragment is the part of an operand that a warp holds in registers for one MMA: 2 chunks of 16 rows.
constexpr int FRAGMENT_ROWS = 16;
constexpr int FRAGMENT_CHUNKS = 2;
constexpr int PANEL_MMAS = STEP_CHUNKS / FRAGMENT_CHUNKS;  // along K

using Chunk = Vector<4>;

// Reads a chunk that a row ends in, or lies beyond: so many bytes, if that is above zero, and then zeros.
DEVICE Chunk read_bytes(const u8* from, int bytes) {
  auto loaded = load<Access::Singly, CHUNK_BYTES>(Line<const u8>{from, 1, bytes}, 0);
  return {loaded.words[0], loaded.words[1], loaded.words[2], loaded.words[3]};
}

// The same, for `bytes` that are clipped to a chunk's. CUDA 13.0 miscompiles a comparison of a clipped number
// with its upper bound, so there is none.
DEVICE Chunk read_clipped_chunk(const u8* from, int bytes) {
  return bytes % CHUNK_BYTES ? read_bytes(from, bytes) : bytes ? read<Chunk>(from) : Chunk{};
}

// Copies so many bytes to shared memory, and fills the rest of the chunk with zeros. From compute capability
// 8.0 on, it only starts the copy.
template <bool THROUGH_L1 = false>
DEVICE void copy_chunk(Chunk* to, const u8* from, int bytes) {
#if __CUDA_ARCH__ >= 800
  copy_async<THROUGH_L1>(to, from, bytes);
#else
  write_shared(to, read_clipped_chunk(from, bytes));
#endif
}

template <int ROWS>
struct alignas(PANEL_ALIGNMENT) Panel {
  Chunk chunks[ROWS][STEP_CHUNKS];

  DEVICE Chunk* chunk(int row, int index) { return &chunks[row][index ^ (row & (SWIZZLE_ROWS - 1))]; }
  DEVICE void* from_row(int row) { return chunks[row]; }
};

// A lane's row in one panel of an array of panels. The row's swizzle is part of `offset`, so that the address
// of any of its chunks takes one instruction.
struct RowCursor {
  const u8* panels;
  u32 offset;

  // The panel lies `panel_offset` bytes into the array.
  DEVICE RowCursor(const void* panels, u32 panel_offset, u32 row)
      : panels(static_cast<const u8*>(panels)),
        offset(panel_offset + row * STEP_BYTES + row % SWIZZLE_ROWS * CHUNK_BYTES) {}

  // `rows_down` must be a multiple of SWIZZLE_ROWS, so that the swizzle there is the same.
  DEVICE const Chunk* chunk(int index, int rows_down = 0) const {
    return reinterpret_cast<const Chunk*>(panels + (offset ^ CHUNK_BYTES * index) + rows_down * STEP_BYTES);
  }
};
