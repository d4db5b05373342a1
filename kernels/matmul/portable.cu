// out = a @ b.T on any GPU, by cp.async and mma.sync.
//
// Layout: a is (batch, M, K) and b is (batch, N, K), in rows that are aligned to 16 bytes. A CTA computes one
// tile of A::TILE_ROWS x B::TILE_ROWS or, for experts, one after another. b is the lhs of the MMA, and a is
// the rhs.
//
// The warps form a grid of N_WARPS x M_WARPS x K_WARPS. The first two divide the tile. The K_WARPS take turns
// with the steps along K, and a stage holds one step for each of them, so that even a small tile has many
// bytes in flight.
//
// All the threads both load and multiply. In each round they start loading one stage, and multiply the one
// that they started STAGES - 1 rounds earlier. At the end, the K_WARPS' accumulators are added up through
// shared memory.
#include "matmul/output.cuh"
#include "matmul/panel_loader.cuh"
#include "matmul/warp_step.cuh"

template <class Config>
struct Portable {
  using A = Operand<typename Config::A>;
  using B = OperandOrWeights<typename Config::B>;
  using Out = Output<typename Config::Out>;
  using Schedule = ::Schedule<A::TILE_ROWS, B::TILE_ROWS, typename Config::Schedule>;
  using Accumulator = Accumulation<A, B, Config::FITS_INT32>::Accumulator;

  static constexpr int THREADS = Config::THREADS;
  static constexpr int STAGES = Config::STAGES;
  static constexpr int N_WARPS = Config::N_WARPS;
  static constexpr int M_WARPS = Config::M_WARPS;
  static constexpr int K_WARPS = THREADS / 32 / (N_WARPS * M_WARPS);

  // A warp has so many fragments of b, and a lane has so many accumulators for each.
  static constexpr int FRAGMENTS = B::TILE_ROWS / N_WARPS / FRAGMENT_ROWS;
  static constexpr int ACCUMULATORS = A::TILE_ROWS / M_WARPS / 2;
  static_assert(STAGES >= 2 && FRAGMENTS >= 1 && ACCUMULATORS % 8 == 0);

  using WarpStep = Either<Config::B::DECODED, DecodingStep<A, B, FRAGMENTS, ACCUMULATORS>,
                          DirectStep<A, B, Config::NATIVE_MMA, FRAGMENTS, ACCUMULATORS>>;

  // One step of both operands.
  struct Panels {
    Panel<B::TILE_ROWS> b;
    Panel<A::TILE_ROWS> a[B::A_PANELS];
  };

  struct Shared {
    union {
      Panels stages[STAGES][K_WARPS];
      // The rows are padded so that a warp's stores meet every bank.
      Accumulator partial_tiles[K_WARPS][A::TILE_ROWS][B::TILE_ROWS + 4];
    };
    Epilogue<A, B, USED<typename Config::Bias>> epilogue;
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  static_assert(!Out::ADDS_RESIDUAL);

  A a;
  B b;
  Bias<typename Config::Bias> bias;
  Out out;
  Schedule schedule;

  DEVICE void run() const {
    Shared& shared = *shared_memory<Shared>();
    await_previous_kernel();
    if constexpr (Schedule::HAS_COUNTS) {
      RowRange covered = schedule.each_tile([&](Tile tile) {
        compute_tile(shared, tile);
        __syncthreads();  // before the next tile's stages overwrite this one's results
      });
      out.zero_outside(covered, a.rows, b.rows, THREADS);
    } else {
      compute_tile(shared, schedule.tile_of(blockIdx.x));
    }
  }

  DEVICE void compute_tile(Shared& shared, Tile tile) const {
    // This warp's place along K, and its first rows of b and of a in the tile.
    int warp = threadIdx.x / 32;
    int k_warp = warp / (N_WARPS * M_WARPS);
    int b_row = warp % N_WARPS * FRAGMENT_ROWS * FRAGMENTS;
    int a_row = warp / N_WARPS % M_WARPS * 2 * ACCUMULATORS;

    StepRange range = schedule.ranges.steps_of(tile.batch, {0, int(schedule.steps)});
    int steps = range.end - range.first;
    int rounds = (steps + K_WARPS - 1) / K_WARPS;

    PanelLoader<A::TILE_ROWS, THREADS, K_WARPS> a_loader(a, tile.batch, tile.row, tile.end_row);
    PanelLoader<B::TILE_ROWS, THREADS, K_WARPS> b_loader(b, tile.batch, tile.col, b.rows);
    auto load_panels = [&](int round, int stage) {
      if (round < rounds) {
        int step = range.first + round * K_WARPS + a_loader.step_in_stage();
        Panels& panels = shared.stages[stage][a_loader.step_in_stage()];
        b_loader.load(panels.b, step);
        UNROLL
        for (int i = 0; i < B::A_PANELS; i++) a_loader.load(panels.a[i], step * B::A_PANELS + i);
      }
#if __CUDA_ARCH__ >= 800
      commit_copies();  // even if there are none, so that every round has one group to wait for
#endif
    };
    // This warp's step of a round. It is made one round early, so that its scales have time to arrive.
    auto load_scales = [&](int round) {
      return WarpStep(a, b, tile.batch, tile.col + b_row, tile.row + a_row,
                      range.first + smaller(round * K_WARPS + k_warp, steps - 1));
    };

    // Fill the pipeline.
    WarpStep next_step = load_scales(0);
    ROLLED
    for (int round = 0; round < STAGES - 1; round++) load_panels(round, round);
    shared.epilogue.fill(a, b, bias, tile, threadIdx.x, THREADS);

    Accumulator accumulators[FRAGMENTS][ACCUMULATORS] = {};
    for (int round = 0; round < rounds; round++) {
      WarpStep step = next_step;
#if __CUDA_ARCH__ >= 800
      await_copies<STAGES - 2>();
#endif
      __syncthreads();  // this round's stage has landed, and the previous round's is free
      int free_stage = u32(round + STAGES - 1) % STAGES;
      load_panels(round + STAGES - 1, free_stage);
      next_step = load_scales(round + 1);
      Panels& panels = shared.stages[u32(round) % STAGES][k_warp];
      if (round * K_WARPS + k_warp < steps)
        step.multiply_panels(accumulators, panels.b, b_row, panels.a, a_row);
    }

    __syncthreads();  // the partial tiles take the stages' place
    UNROLL
    for (int n = 0; n < FRAGMENTS * ACCUMULATORS; n++) {
      int fragment = n / ACCUMULATORS, i = n % ACCUMULATORS;
      auto& row = shared.partial_tiles[k_warp][a_row + rhs_row(i)];
      write_shared(&row[b_row + fragment * FRAGMENT_ROWS + lhs_row(i)], accumulators[fragment][i]);
    }
    __syncthreads();
    reduce_and_store(shared, tile);
  }

  // Adds the partial tiles, in a fixed order so that results can be reproduced, and applies the epilogue. A
  // thread takes one chunk of the result at a time.
  DEVICE void reduce_and_store(Shared& shared, Tile tile) const {
    constexpr int CHUNK_COLS = Out::CHUNK_COLS;
    constexpr int ROW_CHUNKS = B::TILE_ROWS / CHUNK_COLS;
    int live_rows = smaller(A::TILE_ROWS, tile.end_row - tile.row);
    for (int chunk = threadIdx.x; chunk < live_rows * ROW_CHUNKS; chunk += THREADS) {
      int row = chunk / ROW_CHUNKS;
      int col = chunk % ROW_CHUNKS * CHUNK_COLS;
      float results[CHUNK_COLS];
      UNROLL
      for (int i = 0; i < CHUNK_COLS; i++) {
        Accumulator total = 0;
        UNROLL
        for (auto& partial : shared.partial_tiles) total = add(total, read_shared(&partial[row][col + i]));
        results[i] = shared.epilogue.apply(total, row, col + i);
      }
      store<Out::ACCESS, 1>(out.line(tile.batch, tile.row + row, b.rows), tile.col + col,
                            encode<typename Out::Element, CHUNK_COLS>(results));
    }
  }
};
