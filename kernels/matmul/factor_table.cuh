// The decoder's factors for a few steps of a tile of weights, in shared memory: [row][block][factor].
//
// The scale warps convert each block's scale and zero point once, where the four consumer lanes that share a
// row would each have to do it.
#pragma once
#include "matmul/decoder.cuh"
#include "matmul/warp_roles.cuh"

template <class Weights>
struct FactorTable {
  using Decoder = ::Decoder<Weights>;
  static constexpr int ROWS = Weights::TILE_ROWS;

  // A block takes so many bytes of global memory for its scale, and so many of the table for its factors.
  static constexpr int SCALE_BYTES = sizeof(typename Weights::Scale);
  static constexpr int BLOCK_BYTES = sizeof(typename Decoder::Factor) * Decoder::BLOCK_FACTORS;

  // A table takes a sector of each row's scales, or as many as have room for their factors, but always a
  // whole step. Its first step is a multiple of STEPS.
  static constexpr int SECTOR_BYTES = 32;
  static constexpr int USUAL_ROW_BYTES = 64;
  static constexpr int BLOCKS =
      larger(Weights::STEP_BLOCKS, smaller(SECTOR_BYTES / SCALE_BYTES, USUAL_ROW_BYTES / BLOCK_BYTES));
  static constexpr int STEPS = BLOCKS / Weights::STEP_BLOCKS;

  // Each row is padded by a chunk, so that 8 rows meet different banks.
  alignas(16) u8 rows[Weights::DECODER_SCALES ? ROWS : 1][BLOCKS * BLOCK_BYTES + CHUNK_BYTES];

  // Reads a row's factors for 64 columns. `first_block` counts from the table's first.
  DEVICE auto read(int row, int first_block) const {
    using Factors = Decoder::PanelFactors;
    const u8* address = &rows[row][first_block * BLOCK_BYTES];
    Factors factors;
    if constexpr (Decoder::PANEL_BLOCKS * BLOCK_BYTES == 2) {
      factors.words[0] = read_shared(reinterpret_cast<const u16*>(address));
    } else {
      constexpr int VECTOR_WORDS = smaller(Factors::WORDS, 4);
      UNROLL
      for (int i = 0; i < Factors::WORDS; i += VECTOR_WORDS) {
        auto vector = read_shared(reinterpret_cast<const Vector<VECTOR_WORDS>*>(address + 4 * i));
        UNROLL
        for (int j = 0; j < VECTOR_WORDS; j++) factors.words[i + j] = vector.words[j];
      }
    }
    return factors;
  }

  // The scale warps fill the table that `await_table()` returns. They start their loads before they call it,
  // so that the two waits overlap. A thread takes the same chunk of scales in each of a few rows.
  static DEVICE void fill(auto await_table, const Weights& weights, Tile tile, int first_step, u32 thread) {
    constexpr int THREAD_BLOCKS = smaller(BLOCKS, CHUNK_BYTES / SCALE_BYTES);
    constexpr int ROW_THREADS = BLOCKS / THREAD_BLOCKS;
    constexpr int THREAD_ROWS = (ROWS * ROW_THREADS + SCALE_THREADS - 1) / SCALE_THREADS;
    int block_in_table = thread % ROW_THREADS * THREAD_BLOCKS;
    int block = first_step * Weights::STEP_BLOCKS + block_in_table;
    auto row = [&](int i) { return int(thread / ROW_THREADS) + i * SCALE_THREADS / ROW_THREADS; };

    typename Weights::template BlockScales<THREAD_BLOCKS> loaded[THREAD_ROWS];
    UNROLL
    for (int i = 0; i < THREAD_ROWS; i++) {
      loaded[i] = weights.template load_scales<THREAD_BLOCKS>(tile.batch,
                                                              tile.col + smaller(row(i), ROWS - 1), block);
    }
    // One thread of each row prefetches for the table after the next.
    UNROLL
    for (int i = 0; i < THREAD_ROWS; i++) {
      if (block_in_table == 0 && row(i) < ROWS) {
        weights.prefetch_scales(tile.batch, tile.col + row(i), block + 2 * BLOCKS);
      }
    }

    FactorTable& table = await_table();
    UNROLL
    for (int i = 0; i < THREAD_ROWS; i++) {
      if (row(i) >= ROWS) break;
      auto factors = Decoder::template factors_of<THREAD_BLOCKS>(loaded[i]);
      auto* chunks = reinterpret_cast<Chunk*>(&table.rows[row(i)][block_in_table * BLOCK_BYTES]);
      UNROLL
      for (int w = 0; w < factors.WORDS; w += 4) {
        write_shared(chunks + w / 4,
                     {factors.words[w], factors.words[w + 1], factors.words[w + 2], factors.words[w + 3]});
      }
    }
  }
};
