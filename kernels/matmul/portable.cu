// out = a @ b.T on any GPU, by cp.async and mma.sync.
//
// Layout: a is (batch, M, K) and b is (batch, N, K), in rows that are aligned to 16 bytes. A CTA sums one
// tile of A::ROWS x B::ROWS, with b as the tall operand. Its warps lie along b's rows (TALL_WARPS), a's
// (WIDE_WARPS), and DEEP along the sum: a stage holds a step for each of those, so that a small tile still
// has many bytes in flight.
#include "matmul/output.cuh"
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
  Schedule<A::ROWS, B::ROWS> schedule;

  DEVICE void run() const {
    Shared& shared = *shared_memory<Shared>();
    Tile tile = schedule[blockIdx.x];
    int warp = threadIdx.x / 32, layer = warp / (TALL_WARPS * WIDE_WARPS),
        rounds = (schedule.steps + DEEP - 1) / DEEP;
    int top = warp % TALL_WARPS * 16 * STRIPS, left = warp / TALL_WARPS % WIDE_WARPS * 2 * SUMS;
    await_previous_kernel();
    for (int round = 0; round < STAGES - 1; round++) fetch(shared, tile, round, rounds);
    shared.epilogue.fill(a, b, bias, tile, threadIdx.x, THREADS);

    typename Summing::Sum sums[STRIPS][SUMS] = {};
    for (int round = 0; round < rounds; round++) {
      // The scales travel while the codes land.
      int number = round * DEEP + layer;
      Step step(a, b, tile.batch, tile.col + top, tile.row + left, smaller<int>(number, schedule.steps - 1));
#if __CUDA_ARCH__ >= 800
      await_copies<STAGES - 2>();
#endif
      __syncthreads();
      fetch(shared, tile, round + STAGES - 1, rounds);
      Panels& panels = shared.stages[round % STAGES][layer];
      if (number < schedule.steps) step.add(sums, panels.tall, top, panels.wide, left);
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
    for (int i = threadIdx.x; i < smaller(A::ROWS, a.rows - tile.row) * PER_ROW; i += THREADS) {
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

  DEVICE void fetch(Shared& shared, Tile tile, int round, int rounds) const {
    if (round < rounds) {
      // Neighbouring threads take neighbouring chunks of a row, through all the stage's steps.
      int layer = threadIdx.x / 8 % DEEP, step = round * DEEP + layer;
      Panels& panels = shared.stages[round % STAGES][layer];
      fetch_rows(panels.tall, b, tile.batch, tile.col, step);
      UNROLL
      for (int p = 0; p < B::PANELS; p++)
        fetch_rows(panels.wide[p], a, tile.batch, tile.row, step * B::PANELS + p);
    }
#if __CUDA_ARCH__ >= 800
    commit_copies();
#endif
  }

  template <int ROWS>
  DEVICE void fetch_rows(Panel<ROWS>& panel, const auto& operand, int batch, int top, int step) const {
    constexpr int APART = THREADS / (8 * DEEP);
    int byte = step * STEP_BYTES + threadIdx.x % 8 * 16;
    UNROLL
    for (int i = 0; i < larger(ROWS / APART, 1); i++) {
      int row = threadIdx.x / (8 * DEEP) + i * APART;
      if (ROWS < APART && row >= ROWS) break;
      int bytes = top + row < operand.rows ? larger(smaller(operand.bytes - byte, 16), 0) : 0;
      const u8* from =
          operand.data + (bytes ? operand.strides.offset(operand.own(batch), top + row) + byte : 0);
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
