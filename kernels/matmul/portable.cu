// out = a @ b.T on any GPU, by cp.async and mma.sync.
//
// Layout: a is (batch, M, K) and b is (batch, N, K), in rows that are aligned to 16 bytes. A CTA sums one
// tile of A::ROWS x B::ROWS, with b as the tall operand. Its warps lie along b's rows (TALL_WARPS), a's
// (WIDE_WARPS), and DEEP along the sum: a stage holds a step for each of those, so that a small tile still
// has many bytes in flight.
#include "matmul/output.cuh"
#include "matmul/panel_loader.cuh"
#include "matmul/warp_step.cuh"

template <class Config>
struct Portable {
  using A = Operand<typename Config::A>;
  using B = OperandOrWeights<typename Config::B>;
  using Out = Output<typename Config::Out>;
  using Summing = ::Summing<A, B, Config::EXACT>;

  static constexpr int THREADS = Config::THREADS, TALL_WARPS = Config::TALL_WARPS,
                       WIDE_WARPS = Config::WIDE_WARPS;
  static constexpr int DEEP = THREADS / 32 / (TALL_WARPS * WIDE_WARPS), STAGES = Config::STAGES;
  static constexpr int STRIPS = B::ROWS / TALL_WARPS / 16, SUMS = A::ROWS / WIDE_WARPS / 2;
  static_assert(STAGES >= 2 && STRIPS >= 1 && SUMS % 8 == 0);

  using Step = Either<Config::B::DECODED, DecodingStep<A, B, STRIPS, SUMS>,
                      DirectStep<A, B, Config::NATIVE, STRIPS, SUMS>>;

  struct Panels {
    Panel<B::ROWS> tall;
    Panel<A::ROWS> wide[B::PANELS];
  };

  struct Shared {
    union {
      Panels stages[STAGES][DEEP];
      Summing::Sum partials[DEEP][A::ROWS][B::ROWS + 4];  // padded so that a warp's stores meet every bank
    };
    Epilogue<A, B, USED<typename Config::Bias>> epilogue;
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  A a;
  B b;
  Bias<typename Config::Bias> bias;
  Out out;
  Schedule<A::ROWS, B::ROWS, typename Config::Schedule> schedule;

  DEVICE void run() const {
    Shared& shared = *shared_memory<Shared>();
    await_previous_kernel();
    if constexpr (USED<typename Config::Schedule::Mask>) {
      Rows covered = schedule.each_tile([&](Tile tile) { multiply_tile(shared, tile), __syncthreads(); });
      out.zero_outside(covered, a.rows, b.rows, THREADS);
    } else {
      multiply_tile(shared, schedule[blockIdx.x]);
    }
  }

  DEVICE void multiply_tile(Shared& shared, Tile tile) const {
    int warp = threadIdx.x / 32, layer = warp / (TALL_WARPS * WIDE_WARPS);
    int top = warp % TALL_WARPS * 16 * STRIPS, left = warp / TALL_WARPS % WIDE_WARPS * 2 * SUMS;
    Steps own = schedule.ranges.of(tile.batch, {0, int(schedule.steps)});
    int steps = own.end - own.first, rounds = (steps + DEEP - 1) / DEEP;

    Chunks<A::ROWS, THREADS, DEEP> of_a(a, tile.batch, tile.row, tile.end);
    Chunks<B::ROWS, THREADS, DEEP> of_b(b, tile.batch, tile.col, b.rows);
    auto fetch = [&](int round, int stage) {
      if (round < rounds) {
        int step = own.first + round * DEEP + of_a.layer();
        Panels& panels = shared.stages[stage][of_a.layer()];
        of_b.fetch(panels.tall, step);
        UNROLL
        for (int p = 0; p < B::PANELS; p++) of_a.fetch(panels.wide[p], step * B::PANELS + p);
      }
#if __CUDA_ARCH__ >= 800
      commit_copies();
#endif
    };
    // A step loads its scales a round ahead.
    auto step_of = [&](int round) {
      return Step(a, b, tile.batch, tile.col + top, tile.row + left,
                  own.first + smaller(round * DEEP + layer, steps - 1));
    };

    Step next = step_of(0);
    ROLLED
    for (int round = 0; round < STAGES - 1; round++) fetch(round, round);
    shared.epilogue.fill(a, b, bias, tile, threadIdx.x, THREADS);
    typename Summing::Sum sums[STRIPS][SUMS] = {};
    for (int round = 0; round < rounds; round++) {
      Step step = next;
#if __CUDA_ARCH__ >= 800
      await_copies<STAGES - 2>();
#endif
      __syncthreads();
      fetch(round + STAGES - 1, u32(round + STAGES - 1) % STAGES);
      next = step_of(round + 1);
      Panels& panels = shared.stages[u32(round) % STAGES][layer];
      if (round * DEEP + layer < steps) step.add(sums, panels.tall, top, panels.wide, left);
    }

    __syncthreads();
    UNROLL
    for (int i = 0; i < STRIPS * SUMS; i++) {
      auto* place =
          &shared.partials[layer][left + wide_row(i % SUMS)][top + i / SUMS * 16 + tall_row(i % SUMS)];
      write_shared(place, sums[i / SUMS][i % SUMS]);
    }
    __syncthreads();
    add_and_store(shared, tile);
  }

  // The layers' sums, always in the same order. A thread takes 16 bytes of the result.
  DEVICE void add_and_store(Shared& shared, Tile tile) const {
    constexpr int PACK = 16 / sizeof(typename Out::Element), PER_ROW = B::ROWS / PACK;
    for (int i = threadIdx.x; i < smaller(A::ROWS, tile.end - tile.row) * PER_ROW; i += THREADS) {
      int row = i / PER_ROW, col = i % PER_ROW * PACK;
      float totals[PACK];
      UNROLL
      for (int j = 0; j < PACK; j++) {
        typename Summing::Sum total = 0;
        UNROLL
        for (auto& layer : shared.partials) total = add(total, read_shared(&layer[row][col + j]));
        totals[j] = shared.epilogue(total, row, col + j);
      }
      store<Out::ACCESS, 1>(out.line(tile.batch, tile.row + row, b.rows), tile.col + col,
                            encode<typename Out::Element, PACK>(totals));
    }
  }
};
