// The noise of stochastic rounding: 16 bits for each element, which depend only on the seed and on its index.
#pragma once
#include "common/tile.cuh"

// Philox4x32-10 (Salmon et al., 2011), with the upper half of the counter zero.
DEVICE void philox(u64 seed, u64 counter, u32* out) {
  u32 c[4] = {u32(counter), u32(counter >> 32), 0, 0}, key[2] = {u32(seed), u32(seed >> 32)};
  UNROLL
  for (int round = 0; round < 10; round++, key[0] += 0x9e3779b9, key[1] += 0xbb67ae85) {
    u64 a = u64(0xd2511f53) * c[0], b = u64(0xcd9e8d57) * c[2];
    c[0] = u32(b >> 32) ^ c[1] ^ key[0], c[1] = b, c[2] = u32(a >> 32) ^ c[3] ^ key[1], c[3] = a;
  }
  UNROLL
  for (int i = 0; i < 4; i++) out[i] = c[i];
}

// Where the seed comes from.
enum class Seeding {
  Argument,  // `seed`
  Buffer,    // its halves are the `words` at `low` and, if it is `wide`, at `high`
  Rows,      // each row has four `words`: the seed, and its first element's index, high halves first
};

template <class Tile, class Config>
struct Noise {
  static constexpr int PACK = Tile::PACK;
  static_assert(PACK % 8 == 0, "one counter serves eight elements");

  u64 seed;
  const u32* words;
  i64 low, high, wide;
  Strides strides;

  // Unless it is ALIGNED, a pack may begin anywhere among a counter's elements.
  static DEVICE Pack<u16, PACK> draw(u64 seed, u64 index) {
    Pack<u16, PACK + (Config::ALIGNED ? 0 : 8)> window;
    UNROLL
    for (int i = 0; i < window.WORDS / 4; i++) philox(seed, index / 8 + i, window.words + 4 * i);
    if constexpr (!Config::ALIGNED) shift_down<4>(window.words, index % 8 * 2);
    return relabel<u16, PACK>(window);
  }

  DEVICE Fragment<Tile, u16> draw(Shape whole, Coord at) const {
    auto joined = [&](i64 upper, i64 lower) {
      return u64(read<u32>(words + upper)) << 32 | read<u32>(words + lower);
    };
    Fragment<Tile, u16> fragment;
    UNROLL
    for (int r = 0; r < Tile::THREAD_ROWS; r++) {
      u64 key = seed, first = (at.batch * whole.rows + at.row + r) * whole.cols;
      if constexpr (Config::SEEDING == Seeding::Buffer)
        key = wide ? joined(high, low) : read<u32>(words + low);
      if (Config::SEEDING == Seeding::Rows && at.batch < whole.batches && at.row + r < whole.rows) {
        i64 row = strides.offset(at.batch, at.row + r), step = strides.col;
        key = joined(row, row + step), first = joined(row + 2 * step, row + 3 * step);
      }
      UNROLL
      for (int p = 0; p < Tile::THREAD_PACKS; p++) {
        fragment.packs[r][p] = draw(key, first + at.col + p * Tile::PACK_STRIDE);
      }
    }
    return fragment;
  }
};

template <class Tile>
struct Noise<Tile, void> {
  DEVICE Fragment<Tile, u16> draw(Shape, Coord) const { return {}; }
};
