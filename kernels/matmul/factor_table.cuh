// In shared memory: the decoder's factors for a run of steps, which begins at a multiple of its length. They
// are converted once here, and not by each of a row's four lanes.
#pragma once
#include "matmul/decoder.cuh"
#include "matmul/schedule.cuh"

template <class B>
struct FactorTable {
  using Decoder = ::Decoder<B>;
  static constexpr int GROUP_BYTES = sizeof(typename Decoder::Factor) * Decoder::FACTORS;
  // A sector of each row's scales, if the table has room.
  static constexpr int GROUPS =
      larger(B::GROUPS, smaller<int>(32 / sizeof(typename B::Scale), 64 / GROUP_BYTES));
  static constexpr int STEPS = GROUPS / B::GROUPS,
                       PIECE = smaller<int>(GROUPS, 16 / sizeof(typename B::Scale));

  alignas(16) u8 rows[B::GROUPED ? B::ROWS : 1][GROUPS * GROUP_BYTES + 16];  // 8 rows meet different banks

  template <int N>
  DEVICE auto factors(int row, int first) const {
    return read_pack<typename Decoder::template Factors<N>, N * GROUP_BYTES>(&rows[row][first * GROUP_BYTES]);
  }

  template <class P, int BYTES>
  static DEVICE P read_pack(const u8* place) {
    P pack;
    if constexpr (BYTES == 2) {
      pack.words[0] = read_shared(reinterpret_cast<const u16*>(place));
    } else {
      constexpr int VECTOR = smaller(P::WORDS, 4);
      UNROLL
      for (int i = 0; i < P::WORDS; i += VECTOR) {
        auto vector = read_shared(reinterpret_cast<const Vector<VECTOR>*>(place + 4 * i));
        UNROLL
        for (int j = 0; j < VECTOR; j++) pack.words[i + j] = vector.words[j];
      }
    }
    return pack;
  }

  // The loads are under way before `await_table()` is called.
  template <int THREADS>
  static DEVICE void fill(auto await_table, const B& b, Tile tile, int first_step, u32 thread) {
    constexpr int PIECES = GROUPS / PIECE, COUNT = (B::ROWS * PIECES + THREADS - 1) / THREADS;
    int group = thread % PIECES * PIECE, first = first_step * B::GROUPS + group;
    auto row = [&](int i) { return int(thread / PIECES) + i * THREADS / PIECES; };
    typename B::template Groups<PIECE> loaded[COUNT];
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      loaded[i] = b.template groups<PIECE>(tile.batch, tile.col + smaller(row(i), B::ROWS - 1), first);
    }
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      if (group == 0 && row(i) < B::ROWS) b.prefetch_group(tile.batch, tile.col + row(i), first + 2 * GROUPS);
    }
    FactorTable& table = await_table();
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      if (row(i) >= B::ROWS) break;
      auto factors = Decoder::template factors<PIECE>(loaded[i]);
      auto* place = reinterpret_cast<Vector<4>*>(&table.rows[row(i)][group * GROUP_BYTES]);
      UNROLL
      for (int w = 0; w < factors.WORDS; w += 4) {
        write_shared(place + w / 4,
                     {factors.words[w], factors.words[w + 1], factors.words[w + 2], factors.words[w + 3]});
      }
    }
  }
};
