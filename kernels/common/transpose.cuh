// Moves a tile of an array that is contiguous down its columns, between memory and the threads' rows.
#pragma once
#include "common/memory.cuh"

// In registers: element i of each of N packs. That takes one permutation a word for 16-bit elements, and two
// for 8-bit ones. Left to itself, the compiler masks and shifts every element.
template <class T, int N>
DEVICE Pack<T, N> gathered(int i, auto pack_at) {
  Pack<T, N> pack = {};
  constexpr int PER_WORD = pack.PER_WORD;
  auto word = [&](int k) { return pack_at(k).words[i / PER_WORD]; };
  auto halves = [&](u32 a, u32 b) { return __byte_perm(a, b, i % 2 ? 0x7632 : 0x5410); };
  auto bytes = [&](int k) { return __byte_perm(word(k), word(k + 1), i & 2 ? 0x7362 : 0x5140); };
  UNROLL
  for (int k = 0; k < N; k++) {
    if constexpr (PER_WORD == 2 && N % 2 == 0) {
      if (k % 2 == 0) pack.words[k / 2] = halves(word(k), word(k + 1));
    } else if constexpr (PER_WORD == 4 && N % 4 == 0) {
      if (k % 4 == 0) pack.words[k / 4] = halves(bytes(k), bytes(k + 2));
    } else {
      pack.put(k, pack_at(k).get(i));
    }
  }
  return pack;
}

// Through shared memory, for aligned 16-bit elements. In registers a warp would reach only a sector of each
// column, and the L2 cache is slow to move single sectors. The whole CTA must call these.
//
// Layout: four threads have each of the tile's 64 rows. Elements move in chunks of eight. An ldmatrix takes a
// chunk from each of eight lines, and gives lane 4g + t element g of the t-th two.
template <class Tile>
struct StagedTile {
  static constexpr u32 PACK = Tile::PACK, DOWN = Tile::ROWS / 8, ACROSS = Tile::COLS / 8;  // chunks
  static_assert(DOWN == 8 && Tile::THREADS == 256 && Tile::PER_CTA == 1 && Tile::COLS == 4 * PACK);
  static_assert((PACK == 32 || PACK == 64) && __CUDA_ARCH__ >= 800);

  template <class T>
  static DEVICE Pack<T, PACK> load(const auto& array, Shape shape, Coord at) {
    constexpr int EACH = PACK / 8;  // columns
    u32 chunk = threadIdx.x % DOWN, first = threadIdx.x / DOWN * EACH;
    Pack<T, 8> chunks[EACH];
    array.template each_column<EACH>(shape, in_tile(at, 8 * chunk, first), [&](int i, auto line, i64 row) {
      chunks[i] = ::load<Access::Aligned, 8>(line, row);
    });
    if constexpr (Tile::LOOPED) __syncthreads();
    UNROLL
    for (int i = 0; i < EACH; i++) put(place<DOWN, PACK>(first + i, chunk), chunks[i].words);
    __syncthreads();

    Pack<T, PACK> pack;
    const auto* own = place<DOWN, PACK>(named_line<PACK>(), threadIdx.x / 32);
    UNROLL
    for (int i = 0; i < PACK; i += 8) take(pack.words + i / 2, own + i * DOWN);
    return pack;
  }

  template <class T>
  static DEVICE void store(const auto& array, Shape shape, Coord at, const Pack<T, PACK>& pack) {
    constexpr int EACH = PACK / 16;  // chunks of a row, for a warp
    __syncthreads();                 // the input may have been staged too
    UNROLL
    for (int i = 0; i < PACK / 8; i++) {
      put(place<ACROSS, 8>(threadIdx.x / 4, threadIdx.x % 4 * PACK / 8 + i), pack.words + 4 * i);
    }
    __syncthreads();

    u32 first = threadIdx.x / 32 * EACH, lane = threadIdx.x % 32;
    Coord own = in_tile(at, lane % 4 * 8, 8 * first + lane / 4);
    array.template each_column<EACH, 8>(shape, own, [&](int i, auto line, i64 row) {
      UNROLL
      for (int top = 0; top < Tile::ROWS; top += 32) {
        Pack<T, 8> chunk;
        take(chunk.words, place<ACROSS, 8>(named_line<8>(), first + i) + top * ACROSS);
        ::store<Access::Aligned, 1>(line, row + top, chunk);
      }
    });
  }

  // A place in the tile of a thread that begins `at` another.
  static DEVICE Coord in_tile(Coord at, u32 row, u32 col) {
    return {at.batch, at.row - threadIdx.x / 4 + row, at.col - threadIdx.x % 4 * PACK + col};
  }

  // The line that this lane names, so that lane 4g + t gets the eight from t * APART on.
  template <u32 APART>
  static DEVICE u32 named_line() {
    return threadIdx.x % 8 / 2 * APART + threadIdx.x % 32 / 8 * 2 + threadIdx.x % 2;
  }

  // In lines of so many CHUNKS. Any eight that move at once fall on different banks.
  template <u32 CHUNKS, u32 APART>
  static DEVICE Vector<4>* place(u32 line, u32 chunk) {
    u32 swizzle = (line / APART % 4 ^ chunk / 8) * 2 + line % 2;
    return shared_memory<Vector<4>>() + line * CHUNKS + (chunk ^ swizzle);
  }

  static DEVICE void put(Vector<4>* chunk, const u32* words) {
    write_shared(chunk, Vector<4>{{words[0], words[1], words[2], words[3]}});
  }

  static DEVICE void take(u32* words, const Vector<4>* chunk) {
#if __CUDA_ARCH__ >= 800
    load_columns(*reinterpret_cast<u32(*)[4]>(words), chunk);
#endif
  }
};
