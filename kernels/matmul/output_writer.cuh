// Takes a consumer warp's accumulators through the epilogue and shared memory to the result.
//
// The warp has 16 rows of the lhs by all RHS_ROWS of the rhs (accumulator.cuh). It divides them along the rhs
// into boxes, and writes each box to a buffer, laid out as the result is. TMA then stores the box while the
// warp goes on. Where TMA cannot, the lanes store it, a chunk each at a time.
//
// A residual's box is first copied into the buffer, where the lanes find it beside their accumulators.
#pragma once
#include "common/ptx_async.cuh"
#include "matmul/output.cuh"

// With SWAP_AB, the lhs's rows are the result's columns. With HAS_COUNTS, a tile may have dead rows.
template <class Out, int RHS_ROWS, bool SWAP_AB, bool HAS_COUNTS, int BUFFERS>
struct OutputWriter {
  using Element = Out::Element;
  static constexpr int ELEMENT_BYTES = sizeof(Element);
  static constexpr int CHUNK_COLS = Out::CHUNK_COLS;

  // A box has as many rows of the rhs as fit a buffer and divide RHS_ROWS.
  static constexpr int BUFFER_BYTES = SWAP_AB ? 1024 : 2048;
  static constexpr int BOX_RHS_ROWS =
      smaller(RHS_ROWS & -RHS_ROWS, BUFFER_BYTES / FRAGMENT_ROWS / ELEMENT_BYTES);
  static constexpr int BOXES = RHS_ROWS / BOX_RHS_ROWS;
  static constexpr int BOX_COLS = SWAP_AB ? FRAGMENT_ROWS : BOX_RHS_ROWS;  // of the result
  static constexpr int BOX_CHUNKS = FRAGMENT_ROWS * BOX_RHS_ROWS / CHUNK_COLS;
  static constexpr int ROW_CHUNKS = BOX_COLS / CHUNK_COLS;  // of a box
  static_assert(!Out::USES_TMA || BOX_COLS * ELEMENT_BYTES == STEP_BYTES, "TMA takes rows of 128 bytes");

  // A box's rows lie end to end in a buffer, and each 128 bytes of them are swizzled as a panel's row is.
  using Buffer = Panel<BUFFER_BYTES / STEP_BYTES>;
  Buffer buffers[BUFFERS];

  // Where a box begins in the tile.
  struct Offset {
    int row, col;
  };

  // The warp's rows of the lhs begin at `warp_row` in the tile. The result has `cols` columns.
  template <class Accumulator>
  DEVICE void write(const Accumulator (&accumulators)[RHS_ROWS / 2], int warp_row, const auto& epilogue,
                    const Out& out, Tma tma, Tile tile, int cols) {
    if (HAS_COUNTS && !SWAP_AB && tile.row + warp_row >= tile.end_row) return;
    // TMA clips a box at the array's edge, but knows nothing of an expert's.
    bool by_tma = Out::USES_TMA && (!HAS_COUNTS || tile.row + warp_row + FRAGMENT_ROWS <= tile.end_row);
    auto offset_of = [&](int box) {
      return Offset{SWAP_AB ? box * BOX_RHS_ROWS : warp_row, SWAP_AB ? warp_row : box * BOX_RHS_ROWS};
    };

    auto corner_of = [&](int box) {
      return Tile{tile.batch, tile.row + offset_of(box).row, tile.col + offset_of(box).col, tile.end_row};
    };

    UNROLL
    for (int first_box = 0; first_box < BOXES; first_box += BUFFERS) {
      // Whatever the buffers held must have left them.
      if (Out::USES_TMA && is_elected()) await_tma_stores<0>();
      __syncwarp();
      if constexpr (Out::ADDS_RESIDUAL) {
        UNROLL
        for (int i = 0; i < BUFFERS; i++) {
          if (first_box + i < BOXES) copy_residual(buffers[i], out, corner_of(first_box + i), cols);
        }
        commit_copies();
        await_copies<0>();
        __syncwarp();
      }

      UNROLL
      for (int i = 0; i < BUFFERS; i++) {
        int box = first_box + i;
        Offset offset = offset_of(box);
        auto finish = [&](float value, int row, int col) {
          return epilogue.apply(value, offset.row + row, offset.col + col);
        };
        if (box < BOXES) fill(buffers[i], accumulators + box * BOX_RHS_ROWS / 2, finish);
      }
      if constexpr (Out::USES_TMA) fence_for_tma();
      __syncwarp();

      if (by_tma && !is_elected()) continue;
      UNROLL
      for (int i = 0; i < BUFFERS; i++) {
        int box = first_box + i;
        Tile corner = corner_of(box);
        if (box >= BOXES) break;
        if (by_tma) {
          bool one_matrix = HAS_COUNTS && !out.strides.batch;  // which grouped experts share
          tma.store(&buffers[i], {one_matrix ? 0 : corner.batch, corner.row, corner.col * ELEMENT_BYTES});
        } else {
          store_by_lanes(buffers[i], out, corner, cols);
        }
      }
    }
  }

  // Starts copying the residual of the box that begins at `corner`. Its rows are whole, aligned chunks.
  static DEVICE void copy_residual(Buffer& buffer, const Out& out, Tile corner, int cols) {
    UNROLL
    for (u32 i = threadIdx.x % 32; i < BOX_CHUNKS; i += 32) {
      int row = i / ROW_CHUNKS, col = i % ROW_CHUNKS * CHUNK_COLS;
      if (corner.row + row >= corner.end_row || corner.col + col >= cols) continue;
      const Element* from = out.residual_at(corner.batch, corner.row + row, corner.col + col);
      copy_chunk(reinterpret_cast<Chunk*>(address(buffer, row, col)), reinterpret_cast<const u8*>(from),
                 CHUNK_BYTES);
    }
  }

  // Where a buffer holds this row and column of its box.
  static DEVICE Element* address(Buffer& buffer, u32 row, u32 col) {
    u32 byte = (row * BOX_COLS + col) * ELEMENT_BYTES;
    Chunk* chunk = buffer.chunk(byte / STEP_BYTES, byte % STEP_BYTES / CHUNK_BYTES);
    return reinterpret_cast<Element*>(chunk) + col % CHUNK_COLS;
  }

  // Rounds a box's results into a buffer. `finish` is the epilogue, for a row and a column of the box.
  static DEVICE void fill(Buffer& buffer, const auto* accumulators, auto finish) {
    UNROLL
    for (int i = 0; i < BOX_RHS_ROWS / 2; i += 2) {
      // Accumulators i and i + 1 have one row of the lhs, and neighbouring rows of the rhs.
      int lhs = lhs_row(i), rhs = rhs_row(i);
      auto value = [&](int j) {
        return SWAP_AB ? finish(accumulators[i + j], rhs + j, lhs)
                       : finish(accumulators[i + j], lhs, rhs + j);
      };
      float values[2] = {value(0), value(1)};
      auto rounded = encode<Element, 2>(values);
      if constexpr (SWAP_AB) {
        using Bits = Either<ELEMENT_BYTES == 2, u16, u32>;
        UNROLL
        for (int j = 0; j < 2; j++) {
          auto* place = reinterpret_cast<Bits*>(address(buffer, rhs + j, lhs));
          Pack<Element, 1> result = {rounded.get(j)};
          if constexpr (Out::ADDS_RESIDUAL) result = added(result, {{read_shared(place)}});
          write_shared(place, Bits(result.words[0]));
        }
      } else {
        using Pair = Vector<ELEMENT_BYTES / 2>;
        auto* place = reinterpret_cast<Pair*>(address(buffer, lhs, rhs));
        if constexpr (Out::ADDS_RESIDUAL) rounded = added(rounded, relabel<Element, 2>(read_shared(place)));
        write_shared(place, *reinterpret_cast<Pair*>(rounded.words));
      }
    }
  }

  // Stores the box that begins at `corner` without TMA. Neighbouring lanes take neighbouring chunks of a row.
  static DEVICE void store_by_lanes(Buffer& buffer, const Out& out, Tile corner, int cols) {
    _Pragma("unroll 2") for (u32 i = threadIdx.x % 32; i < BOX_CHUNKS; i += 32) {
      int row = i / ROW_CHUNKS;
      int col = i % ROW_CHUNKS * CHUNK_COLS;
      auto pack =
          relabel<Element, CHUNK_COLS>(read_shared(reinterpret_cast<Chunk*>(address(buffer, row, col))));
      // The whole warp must call `store`, so a dead row becomes a line of no columns.
      Line<Element> line =
          out.line(corner.batch, corner.row + row, corner.row + row < corner.end_row ? cols : 0);
      store<Out::ACCESS, SWAP_AB ? 1 : ROW_CHUNKS>(line, corner.col + col, pack);
    }
  }
};
