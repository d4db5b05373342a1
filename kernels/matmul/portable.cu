// out = a @ b.T on any GPU, by cp.async and mma.sync.
//
// Layout: a is (batch, M, K) and b is (batch, N, K), in rows that are aligned to 16 bytes. A CTA sums one
// tile of A::ROWS x B::ROWS, with b as the tall operand. Its warps lie DOWN b's rows, ACROSS a's, and DEEP
// along the sum: a stage holds a step for each of those, so that a small tile still has many bytes in flight.
#include "matmul/output.cuh"
#include "matmul/warp_step.cuh"

template <class Config>
struct Portable {
  using A = Operand<typename Config::A>;
  using B = Operand<typename Config::B>;
  using Out = Output<typename Config::Out>;
  using Summing = ::Summing<A, B, Config::EXACT>;

  static constexpr int THREADS = Config::THREADS, DOWN = Config::DOWN, ACROSS = Config::ACROSS;
  static constexpr int DEEP = THREADS / 32 / (DOWN * ACROSS), STAGES = Config::STAGES;
  static constexpr int STRIPS = B::ROWS / DOWN / 16, SUMS = A::ROWS / ACROSS / 2;
  static_assert(STAGES >= 2 && STRIPS >= 1 && SUMS % 8 == 0);

  using Panels = ::Panels<B, A>;
  using Step = WarpStep<typename B::Element, typename A::Element, Config::NATIVE, STRIPS, SUMS>;

  struct Shared {
    union {
      Panels stages[STAGES][DEEP];
      float partials[DEEP][A::ROWS][B::ROWS + 4];  // padded so that a warp's stores meet every bank
    };
    Epilogue<A, B, USED<typename Config::Bias>> epilogue;
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  A a;
  B b;
  Bias<typename Config::Bias> bias;
  Out out;
  Schedule<A::ROWS, B::ROWS> schedule;
  int depth;  // in bytes

  DEVICE void run() const {
    Shared& shared = *shared_memory<Shared>();
    Tile tile = schedule[blockIdx.x];
    int warp = threadIdx.x / 32, layer = warp / (DOWN * ACROSS), rounds = (schedule.steps + DEEP - 1) / DEEP;
    int top = warp % DOWN * 16 * STRIPS, left = warp / DOWN % ACROSS * 2 * SUMS;
    await_previous_kernel();
    for (int round = 0; round < STAGES - 1; round++) fetch(shared, tile, round, rounds);
    shared.epilogue.fill(a, b, bias, tile, threadIdx.x, THREADS);

    typename Summing::Sum sums[STRIPS][SUMS] = {};
    for (int round = 0; round < rounds; round++) {
      // The scales travel while the codes land.
      int step = smaller<int>(round * DEEP + layer, schedule.steps - 1);
      TallFactors<B> tall[STRIPS];
      WideFactors<A, SUMS> wide;
      UNROLL
      for (int s = 0; s < STRIPS; s++) {
        tall[s].load([&](int row) { return b.scale(tile.batch, tile.col + top + 16 * s + row, step); });
      }
      wide.load([&](int row) { return a.scale(tile.batch, tile.row + left + row, step); });
#if __CUDA_ARCH__ >= 800
      await_copies<STAGES - 2>();
#endif
      __syncthreads();
      fetch(shared, tile, round + STAGES - 1, rounds);
      if (round * DEEP + layer >= schedule.steps) continue;

      Panels& panels = shared.stages[round % STAGES][layer];
      if constexpr (Summing::PROMOTED) {
        typename Summing::Part parts[STRIPS][SUMS] = {};
        Step::add(parts, panels.tall, top, panels.wide, left);
        UNROLL
        for (int s = 0; s < STRIPS; s++) Step::finish(parts[s]), promote(sums[s], parts[s], tall[s], wide);
      } else {
        Step::add(sums, panels.tall, top, panels.wide, left);
      }
    }

    __syncthreads();
    UNROLL
    for (int i = 0; i < STRIPS * SUMS; i++) {
      float* place =
          &shared.partials[layer][left + wide_row(i % SUMS)][top + i / SUMS * 16 + tall_row(i % SUMS)];
      write_shared(place, float(sums[i / SUMS][i % SUMS]));
    }
    __syncthreads();
    add_and_store(shared, tile);
  }

  // The layers' sums, always in the same order. A thread takes 16 bytes of the result.
  DEVICE void add_and_store(Shared& shared, Tile tile) const {
    constexpr int PACK = 16 / sizeof(typename Out::Element), PER_ROW = B::ROWS / PACK;
    for (int i = threadIdx.x; i < smaller(A::ROWS, a.rows - tile.row) * PER_ROW; i += THREADS) {
      int row = i / PER_ROW, col = i % PER_ROW * PACK;
      float totals[PACK] = {};
      UNROLL
      for (int j = 0; j < PACK; j++) {
        UNROLL
        for (auto& layer : shared.partials) totals[j] = add(totals[j], read_shared(&layer[row][col + j]));
        totals[j] = shared.epilogue(totals[j], row, col + j);
      }
      store<Out::ACCESS, 1>(out.line(tile.batch, tile.row + row, b.rows), tile.col + col,
                            encode<typename Out::Element, PACK>(totals));
    }
  }

  DEVICE void fetch(Shared& shared, Tile tile, int round, int rounds) const {
    if (round < rounds) {
      // Neighbouring threads take neighbouring chunks of a row, through all the stage's steps.
      int chunk = threadIdx.x % (8 * DEEP), byte = round * DEEP * STEP_BYTES + 16 * chunk;
      Panels& panels = shared.stages[round % STAGES][chunk / 8];
      fetch_rows(panels.tall, b, tile.batch, tile.col, byte);
      fetch_rows(panels.wide, a, tile.batch, tile.row, byte);
    }
#if __CUDA_ARCH__ >= 800
    commit_copies();
#endif
  }

  template <int ROWS>
  DEVICE void fetch_rows(Panel<ROWS>& panel, const auto& operand, int batch, int top, int byte) const {
    constexpr int APART = THREADS / (8 * DEEP);
    static_assert(ROWS % APART == 0);
    UNROLL
    for (int i = 0; i < ROWS / APART; i++) {
      int row = threadIdx.x / (8 * DEEP) + i * APART;
      int bytes = top + row < operand.rows ? larger(smaller(depth - byte, 16), 0) : 0;
      const u8* from = operand.data + (bytes ? operand.strides.offset(batch, top + row) + byte : 0);
#if __CUDA_ARCH__ >= 800
      copy_async(panel.chunk(row, threadIdx.x % 8), from, bytes);
#else
      Line<const u8> line = {from, 1, bytes};
      auto chunk = bytes % 16 ? load<Access::Singly, 16>(line, 0) : load<Access::Aligned, 16>(line, 0);
      write_shared(panel.chunk(row, threadIdx.x % 8),
                   {chunk.words[0], chunk.words[1], chunk.words[2], chunk.words[3]});
#endif
    }
  }
};
