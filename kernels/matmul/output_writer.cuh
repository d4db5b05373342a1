// Stores a warp's strip through shared memory, in boxes that are laid out as the result is. The copy engine
// takes a box while the warp goes on. Where it cannot, the lanes take 16 bytes each.
#pragma once
#include "common/ptx_async.cuh"
#include "matmul/output.cuh"

// With COUNTED rows, a tile may end before the array does.
template <class Out, int WIDE, bool SWAPPED, bool COUNTED, int SLOTS>
struct Staging {
  using Element = Out::Element;
  static constexpr int SIZE = sizeof(Element), PACK = 16 / SIZE;
  // A box has the strip's 16 tall rows, and SPAN wide ones.
  static constexpr int SPAN = smaller(WIDE & -WIDE, (SWAPPED ? 64 : 128) / SIZE), COLS = SWAPPED ? 16 : SPAN;
  static_assert(!Out::MAPPED || COLS * SIZE == STEP_BYTES);

  using Box = Panel<SWAPPED ? 8 : 16>;
  Box boxes[SLOTS];

  // The strip begins at the tile's tall row `top`. The result has so many `cols`.
  template <class Sum>
  DEVICE void store(const Sum (&sums)[WIDE / 2], int top, const auto& epilogue, const Out& out, Tma engine,
                    Tile tile, int cols) {
    if (COUNTED && !SWAPPED && tile.row + top >= tile.end) return;
    bool by_engine = Out::MAPPED && (!COUNTED || tile.row + top + 16 <= tile.end);
    constexpr int COUNT = WIDE / SPAN;
    auto corner = [&](int box) { return Tile{0, SWAPPED ? box * SPAN : top, SWAPPED ? top : box * SPAN}; };
    UNROLL
    for (int first = 0; first < COUNT; first += SLOTS) {
      if (Out::MAPPED && is_elected()) await_tma_stores<0>();
      __syncwarp();
      UNROLL
      for (int slot = 0; slot < SLOTS; slot++) {
        Tile at = corner(first + slot);
        auto finish = [&](float sum, int row, int col) { return epilogue(sum, at.row + row, at.col + col); };
        if (first + slot < COUNT) fill(boxes[slot], sums + (first + slot) * SPAN / 2, finish);
      }
      if constexpr (Out::MAPPED) fence_for_tma();
      __syncwarp();
      if (by_engine && !is_elected()) continue;
      UNROLL
      for (int slot = 0; slot < SLOTS; slot++) {
        Tile at = {tile.batch, tile.row + corner(first + slot).row, tile.col + corner(first + slot).col,
                   tile.end};
        if (first + slot >= COUNT) break;
        if (by_engine) {
          engine.store(&boxes[slot], {COUNTED && !out.strides.batch ? 0 : at.batch, at.row, at.col * SIZE});
        } else {
          empty_by_lanes(boxes[slot], out, at, cols);
        }
      }
    }
  }

  static DEVICE Element* place(Box& box, u32 row, u32 col) {
    u32 byte = (row * COLS + col) * SIZE;
    return reinterpret_cast<Element*>(box.chunk(byte / STEP_BYTES, byte % STEP_BYTES / 16)) + col % PACK;
  }

  static DEVICE void fill(Box& box, const auto* sums, auto finish) {
    UNROLL
    for (int i = 0; i < SPAN / 2; i += 2) {
      int tall = tall_row(i), wide = wide_row(i);
      auto value = [&](int j) {
        return SWAPPED ? finish(sums[i + j], wide + j, tall) : finish(sums[i + j], tall, wide + j);
      };
      float pair[2] = {value(0), value(1)};
      auto codes = encode<Element, 2>(pair);
      if constexpr (SWAPPED) {
        using Bits = Either<SIZE == 2, u16, u32>;
        UNROLL
        for (int j = 0; j < 2; j++)
          write_shared(reinterpret_cast<Bits*>(place(box, wide + j, tall)), Bits(codes.get(j)));
      } else {
        using Pair = Vector<SIZE / 2>;
        write_shared(reinterpret_cast<Pair*>(place(box, tall, wide)), *reinterpret_cast<Pair*>(codes.words));
      }
    }
  }

  static DEVICE void empty_by_lanes(Box& box, const Out& out, Tile corner, int cols) {
    constexpr int PER_ROW = COLS / PACK;
    _Pragma("unroll 2") for (u32 i = threadIdx.x % 32; i < 16 * SPAN / PACK; i += 32) {
      int row = i / PER_ROW, col = i % PER_ROW * PACK;
      auto pack = relabel<Element, PACK>(read_shared(reinterpret_cast<Vector<4>*>(place(box, row, col))));
      Line<Element> line = out.line(corner.batch, corner.row + row, corner.row + row < corner.end ? cols : 0);
      ::store<Out::ACCESS, SWAPPED ? 1 : PER_ROW>(line, corner.col + col, pack);
    }
  }
};
