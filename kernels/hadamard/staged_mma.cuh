// A first level on tensor cores for a tile that is one wide block of 16-bit values. It spends a third of the
// instructions that mma_level.cuh does, since the input is loaded, gated and signed once, as plain vectors.
//
// Layout: the block is a matrix of K rows, STRIDE apart. Each chunk of 8 values waits in shared memory where
// its own results will go, and reaches the tensor cores through ldmatrix. A swath is 8 chunks of every row,
// SPACING apart. A warp has one share of a swath's results, which is HEIGHT times 16 rows, and takes the
// butterflies across its chunks on the way. Rows are twisted, as in mma_level.cuh.
#pragma once
#include "hadamard/mma_level.cuh"

template <class Config>
struct StagedMma {
  using T = Config::Operand;
  static constexpr int K = Config::RADIX, STRIDE = Config::STRIDE, SPACING = Config::SPACING;
  static constexpr int HEIGHT = Config::HEIGHT, TWIST = Config::TWIST;
  static constexpr int STEPS = (K + 15) / 16, SHARES = (STEPS + HEIGHT - 1) / HEIGHT, SWATHS = STRIDE / 64;
  static constexpr bool MMA = true, STAGED = true;
  static_assert(K >= 16 && K % 4 == 0 && is_pow2(STRIDE) && 8 <= SPACING && 8 * SPACING <= STRIDE);
  static_assert(HEIGHT <= 4, "a word of the table has 16 pairs");

  using Sums = float[HEIGHT][8][4];  // an mma's four, for each chunk
  using Bits = Vector<2>;  // the matrix's signs for two steps, which are loaded well before their use

  // Takes the input through this level, into shared memory. The whole CTA must call this.
  template <class Transform>
  static DEVICE void run(const Transform& transform, auto source) {
    static_assert(Transform::TILE == K * STRIDE && Transform::THREADS % (32 * SHARES) == 0);
    constexpr int AT_ONCE = Transform::THREADS / 32 / SHARES;  // swaths
    static_assert(SWATHS % AT_ONCE == 0);
    u32 warp = Transform::thread() / 32, share = warp % SHARES;
    const u32* matrix = transform.table.words + share * STEPS * 32 + threadIdx.x % 32;
    constexpr int SECOND_STEP = STEPS > 1 ? 1 : 0;
    Bits first_steps = {{read<u32>(matrix), read<u32>(matrix + 32 * SECOND_STEP)}};
    put_input(transform, source);
    __syncthreads();
    ROLLED
    for (int first = 0; first < SWATHS; first += AT_ONCE) {
      // Swaths interleave until they fill the gaps between their chunks. The next begins after all of those.
      u32 unspaced = 8 * (first + warp / SHARES);
      u32 column = unspaced / SPACING * 8 * SPACING + unspaced % SPACING;
      Sums sums = {};
      multiply<Transform>(sums, column, matrix, first_steps);
      if constexpr (SHARES > 1) __syncthreads();  // the results take the operands' place
      if constexpr (SHARES == 1) __syncwarp();
      put_results<Transform>(sums, column, 16 * HEIGHT * share);
    }
  }

  // Loads the block, signs it, and leaves it in shared memory. The threads take its chunks in turn.
  template <class Transform>
  static DEVICE void put_input(const Transform& transform, auto source) {
    constexpr int TILE = Transform::TILE, THREADS = Transform::THREADS;
    constexpr int APART = 8 * THREADS, CHUNKS = (TILE + APART - 1) / APART;  // of one thread
    u32 start = 8 * Transform::thread();
    auto inside = [&](int c) { return (c + 1) * APART <= TILE || c * APART + start < TILE; };
    auto reader = source(start, inside(0));
    const auto& table = transform.table;
    Pack<T, 8> chunks[CHUNKS];
    u32 flips[(CHUNKS + 3) / 4] = {};  // a word serves four chunks
    UNROLL
    for (int c = 0; c < CHUNKS; c++) {
      if (inside(c)) chunks[c] = reader.template load<8>(c * APART);
      if (table.SIGNS == Signs::Before && c % 4 == 0) {
        flips[c / 4] = read<u32>(table.words + table.SIGNS_START + c / 4 * THREADS + start / 8);
      }
    }
    UNROLL
    for (int c = 0; c < CHUNKS; c++) {
      Vector<4> vector;
      UNROLL
      for (int w = 0; w < 4; w++) {
        vector.words[w] = chunks[c].words[w] ^ pair_signs(flips[c / 4], c % 4 * 4 + w);
      }
      if (inside(c)) write_shared(Transform::template place<4, is_pow2(APART)>(start, c * APART), vector);
    }
  }

  // Sums a share of the swath that begins at `column`. Unrolled, the loads from shared memory run far ahead.
  // Only tall shares have the registers for that.
  template <class Transform>
  static DEVICE void multiply(Sums& sums, u32 column, const u32* matrix, Bits first_steps) {
    constexpr int PAIRS = K / 32, REST = K % 16;  // pairs of steps, and the rows of a last step that is short
    // For ldmatrix, the two halves of the warp name a step's 16 rows in two neighbouring chunks.
    u32 lane = threadIdx.x % 32, start = lane % 16 * STRIDE + column + lane / 16 * SPACING;
    // The swizzle repeats after two steps, which fill so many chunks of shared memory.
    constexpr int PAIR_CHUNKS = 32 * STRIDE / 4;
    auto rows = [](u32 start, int step) {
      return [=](int c) {
        int offset = step % 2 * 16 * STRIDE + c * SPACING;
        return Transform::template place<4, true>(start, offset) + step / 2 * PAIR_CHUNKS;
      };
    };
    auto& next = first_steps.words;
#pragma unroll(HEIGHT > 2 ? PAIRS : 1)
    for (int pair = 0; pair < PAIRS; pair++) {
      UNROLL
      for (int i = 0; i < 2; i++) {
        u32 bits = next[i];
        if (int later = 2 * pair + 2 + i; later < STEPS) next[i] = read<u32>(matrix + 32 * later);
        add_step<16>(sums, bits, [&](int c) { return rows(start, i)(c) + pair * PAIR_CHUNKS; });
      }
    }
    if constexpr (K % 32 >= 16) add_step<16>(sums, next[0], rows(start, 2 * PAIRS));
    if constexpr (REST > 0) {
      // In place of the rows beyond the last, lanes name earlier ones.
      u32 last = start + (lane % 16 < REST ? STEPS - 1 : STEPS - 2) * 16 * STRIDE;
      add_step<REST>(sums, next[(STEPS - 1) % 2], rows(last, 0));
    }
  }

  // Adds the product for 16 rows of the input, of which all from ROWS on count as zeros. `row(c)` is the
  // address that this lane names for chunks c and c + 1.
  template <int ROWS>
  static DEVICE void add_step(Sums& sums, u32 bits, auto row) {
#if __CUDA_ARCH__ >= 800
    u32 a[HEIGHT][4];
    UNROLL
    for (int i = 0; i < 4 * HEIGHT; i++) a[i / 4][i % 4] = matrix_pair<T>(bits, i);
    UNROLL
    for (int c = 0; c < 8; c += 2) {
      u32 b[4];  // two words for each of the two chunks
      load_columns(b, row(c));
      UNROLL
      for (int i = 0; i < 4; i++) {
        u32 first_row = i % 2 * 8 + threadIdx.x % 4 * 2;  // of the two in this word
        b[i] = first_row < ROWS ? b[i] : 0;
      }
      UNROLL
      for (int i = 0; i < 2 * HEIGHT; i++) {
        int h = i / 2, second = i % 2;
        mma<T>(sums[h][c + second], a[h], {b[2 * second], b[2 * second + 1]});
      }
    }
#endif
  }

  // Takes the butterflies across the chunks, and stores the rows from `top` on. Each mma leaves this lane two
  // columns of two rows, which are 8 apart.
  template <class Transform>
  static DEVICE void put_results(Sums& sums, u32 column, u32 top) {
    u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL
    for (int i = 0; i < 2 * HEIGHT; i++) {
      int h = i / 2, lower = i % 2;
      u32 row = top + 8 * i + ((g << TWIST | g >> (3 - TWIST)) & 7);  // twisted
      if (K % (16 * HEIGHT) != 0 && row >= K) break;
      float v[16];  // two of each chunk
      UNROLL
      for (int j = 0; j < 16; j++) v[j] = sums[h][j / 2][2 * lower + j % 2];
      butterflies<2, 16>(v);
      UNROLL
      for (int c = 0; c < 8; c++) {
        auto* place = Transform::template place<2, true>(row * STRIDE + column + 2 * t, c * SPACING);
        write_shared(place, Vector<2>{{__float_as_uint(v[2 * c]), __float_as_uint(v[2 * c + 1])}});
      }
    }
  }
};
