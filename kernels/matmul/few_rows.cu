// out = a @ b.T for few rows of a, where the time goes in reading b. It needs only mma.sync.
//
// Layout: a is (batch, M, K) and b is (batch, N, K), in rows that are aligned to 16 bytes. A CTA takes some
// whole rows of b, and up to 16 rows of a. b is the lhs of the MMA, and a is the rhs.
//
// The warps form a grid of N_WARPS x K_WARPS. Each has one fragment of b, which it loads straight into
// registers (streamed_row.cuh). The K_WARPS take turns with the steps along K, and meet only at the end, to
// add up their accumulators. The N_WARPS that have the same steps are a team: together they copy the columns
// of a that meet those steps into shared memory (staged_rows.cuh).
//
// With the fewest rows, a team is one warp. CTAs are then small, so those of the next kernel move in one by
// one as these end, and memory never idles between two products. If b is CONSTANT_B, a CTA loads its first
// steps before it waits for the kernel ahead. Otherwise that kernel may still be writing b, and the CTA only
// asks the L2 cache for them.
//
// A model's layer has steps around its product that cost about as much as a small product, if each is a
// kernel. So this one can normalize a (row_norm.cuh), and gate its sums and add a residual to them
// (fused_output.cuh).
#include "matmul/fused_output.cuh"
#include "matmul/row_norm.cuh"
#include "matmul/staged_rows.cuh"
#include "matmul/streamed_row.cuh"
#include "mma/tensor_cores.cuh"

template <class Config>
struct FewRows {
  using A = Operand<typename Config::A>;
  using B = OperandOrWeights<typename Config::B>;
  using Out = FusedOutput<typename Config::Out>;
  using Norm = RowNorm<typename Config::Norm>;
  using Mask = ::Mask<typename Config::Mask, Config::GROUPED>;
  using Row = StreamedRow<B, Config::ROW_END>;
  using TensorCores = ::TensorCores<typename B::MmaType, typename A::MmaType, Config::NATIVE_MMA>;
  using Accumulation = ::Accumulation<A, B, Config::FITS_INT32>;
  using Accumulator = Accumulation::Accumulator;

  static constexpr int THREADS = Config::THREADS;
  static constexpr int N_WARPS = B::TILE_ROWS / FRAGMENT_ROWS;
  static constexpr int K_WARPS = THREADS / 32 / N_WARPS;
  static constexpr int STAGES = Config::STAGES;          // a warp has so many steps in flight
  static constexpr int ACCUMULATORS = A::TILE_ROWS / 2;  // in each lane
  static constexpr bool HAS_COUNTS = USED<typename Config::Mask>;
  static constexpr bool FINDS_EXPERT = HAS_COUNTS || USED<typename Config::B::Picks>;  // before it can load b
  static constexpr bool NORMALIZES = USED<typename Config::Norm>;
  static_assert(!NORMALIZES || (N_WARPS == 1 && STAGES == 1));
  static constexpr int RESULT_COLS = B::TILE_ROWS / Out::SUMS;  // of a tile
  static constexpr bool PROMOTES = Accumulation::PROMOTES || Row::INNER_SCALES;

  // What one team keeps for one row of a: its steps, and at last its part of that row of the result.
  union alignas(STEP_BYTES) TeamRow {
    Chunk stages[STAGES][STEP_CHUNKS * B::A_PANELS];
    Accumulator partial_sums[B::TILE_ROWS];
  };

  // A launch has room only for as many rows as a has. The rest is more useful as L1 cache.
  struct Shared {
    Epilogue<A, B, USED<typename Config::Bias>> epilogue;
    alignas(16) LiveRows group;  // the grouped expert that has the CTA's row
    float squares[Norm::MOST_ROWS][NORMALIZES ? K_WARPS : 1];
    TeamRow team_rows[A::TILE_ROWS][K_WARPS];
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  using StagedRows = ::StagedRows<A, B::A_PANELS, N_WARPS, sizeof(TeamRow[K_WARPS]), Config::ROW_END>;

  // What a lane keeps in registers for one stage: its two rows of b, and the inner scales of its rows of a.
  struct StageRegisters {
    Row::Step b[2];
    StagedRows::Scales a_scales;
  };

  A a;
  B b;
  Bias<typename Config::Bias> bias;
  Norm norm;
  Out out;
  Mask mask;
  const int* first_row;  // where the grouped experts begin, on a device that has a shard of them; or null
  u32 batches, steps;
  FastDivmod tiles_across;
  u32 tile_cols;  // at most B::TILE_ROWS. Narrower tiles can divide b evenly among the multiprocessors

  static DEVICE u32 n_warp() { return threadIdx.x / 32 % N_WARPS; }
  static DEVICE u32 k_warp() { return threadIdx.x / 32 / N_WARPS; }

  DEVICE int end_col(int col) const { return smaller<int>(col + tile_cols, b.rows); }

  // Consecutive CTAs go across the result. `down` counts the batches or, if GROUPED, the rows of a.
  DEVICE void run() const {
    let_next_kernel_start();
    u32 down = Config::ONE_BATCH ? 0 : blockIdx.x;
    int col = tile_cols * (Config::ONE_BATCH ? blockIdx.x : tiles_across.divmod(down));
    if constexpr (NORMALIZES) norm.template prefetch<StagedRows>(k_warp(), a.row_bytes);
    if constexpr (!HAS_COUNTS) {
      if constexpr (FINDS_EXPERT) await_previous_kernel(/*let_next_start=*/false);
      compute_tile({int(down), 0, col, a.rows});
    } else {
      if (threadIdx.x == 0) prefetch(mask.counts.data);
      await_previous_kernel(/*let_next_start=*/false);
      if constexpr (Config::GROUPED) {
        compute_from_row(down, col);
      } else if (int live_rows = mask.rows({batches, a.rows}, down)) {
        compute_tile({int(down), 0, col, live_rows});
      }
    }
  }

  // Any row may begin a group, so each has CTAs. Those whose row does not begin a tile have nothing to do.
  DEVICE void compute_from_row(u32 row, int col) const {
    Shared& shared = *shared_memory<Shared>();
    if (threadIdx.x < 32) {  // one warp searches for all, since that costs half as much as a step
      u32 top = first_row ? read<int>(first_row) : 0;
      LiveRows found = mask.template group_of<Config::LANE_BATCHES>({batches, a.rows}, row, top);
      if (threadIdx.x == 0) write_shared(&shared.group, found);
    }
    __syncthreads();
    LiveRows group = read_shared(&shared.group);
    if (group.rows == 0) {
      out.store_zero({0, int(row), col}, threadIdx.x, end_col(col));
    } else if ((row - group.first) % A::TILE_ROWS == 0) {
      compute_tile({int(group.batch), int(row), col, int(group.first + group.rows)});
    }
  }

  DEVICE void compute_tile(Tile tile) const {
    Shared& shared = *shared_memory<Shared>();
    int live_rows = smaller(A::TILE_ROWS, tile.end_row - tile.row);

    // Each grouped expert has a matrix of b, and they share one of a. `own_batch` would divide to find that.
    int a_batch = Config::GROUPED ? 0 : a.own_batch(tile.batch);
    int b_batch = Config::GROUPED ? tile.batch : b.own_batch(tile.batch);
    StagedRows a_rows(a, a_batch, tile.row, live_rows, shared.team_rows, k_warp() * sizeof(TeamRow));
    auto b_row = [&](int half) {
      // A row beyond the tile's last stands for the last. Its results are never stored.
      int col = smaller<int>(tile.col + n_warp() * FRAGMENT_ROWS + lhs_row(2 * half), end_col(tile.col) - 1);
      return Row(b, b_batch, Out::row_of_b(col, b.rows));
    };
    Row b_rows[2] = {b_row(0), b_row(1)};

    StageRegisters stages[STAGES];
    auto load_b = [&](int stage, u32 step) {
      UNROLL
      for (int half = 0; half < 2; half++) b_rows[half].load(stages[stage].b[half], b, step);
    };
    float squares = 0;
    auto load_a = [&](int stage, u32 step) {
      if constexpr (NORMALIZES) {
        norm.stage(a_rows, step, a.row_bytes, squares);
      } else {
        a_rows.load(stage, stages[stage].a_scales, a, step);
      }
    };

    // Fill the pipeline. The plan gives every warp at least one step.
    if constexpr (!FINDS_EXPERT && !Config::CONSTANT_B) {
      UNROLL
      for (const Row& row : b_rows) row.prefetch(k_warp());
      await_previous_kernel(/*let_next_start=*/false);
    }
    UNROLL
    for (int stage = 0; stage < STAGES; stage++) {
      if (u32 step = k_warp() + stage * K_WARPS; stage == 0 || step < steps) load_b(stage, step);
    }
    if constexpr (!FINDS_EXPERT && Config::CONSTANT_B) await_previous_kernel(/*let_next_start=*/false);
    u32 residual = load_residual(tile, live_rows, threadIdx.x);
    UNROLL
    for (int stage = 0; stage < STAGES; stage++) {
      if (u32 step = k_warp() + stage * K_WARPS; stage == 0 || step < steps) load_a(stage, step);
      a_rows.commit();
    }
    if (threadIdx.x / 32 == THREADS / 32 - 1) {
      auto row_of_b = [&](int col) { return Out::row_of_b(col, b.rows); };
      shared.epilogue.fill(a, b, bias, tile, threadIdx.x % 32, 32, row_of_b);
    }

    Accumulator accumulators[ACCUMULATORS] = {};
    ROLLED
    for (u32 first_step = k_warp(); first_step < steps; first_step += STAGES * K_WARPS) {
      UNROLL
      for (int stage = 0; stage < STAGES; stage++) {
        u32 step = first_step + stage * K_WARPS;
        u32 next_step = step + STAGES * K_WARPS;  // of this stage
        if (stage > 0 && step >= steps) break;
        a_rows.template await<STAGES - 1>();
        sync_team();
        multiply_step(accumulators, stages[stage], a_rows, stage);
        if (next_step < steps) load_b(stage, next_step);
        sync_team();  // before anything overwrites this stage's rows of a
        if (next_step < steps) load_a(stage, next_step);
        a_rows.commit();
      }
    }
    if constexpr (NORMALIZES) Norm::template share<StagedRows>(squares, shared.squares);
    reduce_and_store(shared, accumulators, tile, live_rows, residual);
  }

  static DEVICE void sync_team() {
    if constexpr (N_WARPS == 1) {
      __syncwarp();
    } else {
      sync_threads<32 * N_WARPS>(/*barrier=*/1 + k_warp());
    }
  }

  static DEVICE void multiply_step(Accumulator (&accumulators)[ACCUMULATORS], const StageRegisters& loaded,
                                   const StagedRows& a_rows, int stage) {
    UNROLL
    for (int span = 0; span < STEP_SPANS; span++) {
      typename Accumulation::Partial partials[ACCUMULATORS] = {};
      UNROLL
      for (int part = 0; part < B::A_PANELS; part++) {
        Chunk rhs[StagedRows::OCTETS];
        a_rows.read(rhs, stage, span, part);
        Chunk lhs[2] = {loaded.b[0].values(span, part), loaded.b[1].values(span, part)};
        multiply_chunks(either<PROMOTES>(partials, accumulators), lhs, rhs);
      }
      if constexpr (PROMOTES) {
        LhsScales<Row> b_scales = {loaded.b[0].inner_scale(span), loaded.b[1].inner_scale(span)};
        promote(accumulators, partials, b_scales, loaded.a_scales);
      }
    }
  }

  template <class Partial, int OCTETS>
  static DEVICE void multiply_chunks(Partial (&sums)[4 * OCTETS], const Chunk (&lhs)[2],
                                     const Chunk (&rhs)[OCTETS]) {
    UNROLL
    for (int i = 0; i < 4; i += 2) {
      UNROLL
      for (int octet = 0; octet < OCTETS; octet++) {
        auto& own_sums = reinterpret_cast<Partial(&)[4]>(sums[4 * octet]);
        TensorCores::multiply(own_sums, lhs[0], lhs[1], rhs[octet], i);
      }
    }
  }

  // Adds the teams' accumulators, in a fixed order so that results can be reproduced, and applies the
  // epilogue. A thread takes one result at a time, and has loaded the first one's residual already.
  DEVICE void reduce_and_store(Shared& shared, const Accumulator (&accumulators)[ACCUMULATORS], Tile tile,
                               int live_rows, u32 residual) const {
    UNROLL
    for (int n = 0; n < ACCUMULATORS / 2; n++) {
      int i = n / 2 * 4 + n % 2;  // the first accumulator with the lane's nth row of a
      if (rhs_row(i) >= live_rows) break;
      Accumulator* sums = shared.team_rows[rhs_row(i)][k_warp()].partial_sums + n_warp() * FRAGMENT_ROWS;
      write_shared(sums + lhs_row(i), accumulators[i]);
      write_shared(sums + lhs_row(i) + 8, accumulators[i + 2]);
    }
    __syncthreads();
    // One barrier is enough. But racecheck reports a race across it if some teams were already waiting there
    // while others passed their own barriers, and this one costs a few cycles.
    if constexpr (N_WARPS > 1) __syncthreads();

    ROLLED
    for (u32 i = threadIdx.x; i < live_rows * RESULT_COLS; i += THREADS) {
      int row = i / RESULT_COLS, col = i % RESULT_COLS * Out::SUMS;
      u32 next_residual = load_residual(tile, live_rows, i + THREADS);
      float sums[Out::SUMS];
      UNROLL
      for (int j = 0; j < Out::SUMS; j++) sums[j] = finished_sum(shared, row, col + j);
      out.store(tile, row, col, end_col(tile.col), sums, residual);
      residual = next_residual;
    }
  }

  DEVICE float finished_sum(Shared& shared, int row, int col) const {
    constexpr float GAIN = Row::GAIN * TensorCores::GAIN;
    Accumulator total = 0;
    UNROLL
    for (TeamRow& team_row : shared.team_rows[row])
      total = add(total, read_shared(&team_row.partial_sums[col]));
    float sum = GAIN == 1 ? total : multiply(total, GAIN);
    if constexpr (NORMALIZES) sum = multiply(sum, norm.gain(shared.squares[row]));
    return shared.epilogue.apply(sum, row, col);
  }

  // For result number `i` of a tile, if it has so many.
  DEVICE u32 load_residual(Tile tile, int live_rows, u32 i) const {
    if (i >= live_rows * RESULT_COLS) return 0;
    return out.load_residual(tile, i / RESULT_COLS, i % RESULT_COLS * Out::SUMS, end_col(tile.col));
  }
};
