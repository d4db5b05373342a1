// out = a @ b.T by plain multiply-adds, for what no tensor core takes: float32, and bfloat16 on Turing.
//
// Layout: a is (batch, M, K) and b is (batch, N, K), in rows that are aligned to 16 bytes. A CTA computes one
// tile after another. Its threads form a grid of 16 x 16, and each has every 16th row and column of the tile.
// They go along K in steps, and load the next step's panels while they multiply this one's.
#include "matmul/output.cuh"
#include "matmul/panel_loader.cuh"

template <class Config>
struct Fallback {
  using A = Operand<typename Config::A>;
  using B = Operand<typename Config::B>;
  using Out = Output<typename Config::Out>;
  using Schedule = ::Schedule<A::TILE_ROWS, B::TILE_ROWS, typename Config::Schedule>;
  using Value = A::MmaType;

  static constexpr int SIDE = 16, THREADS = SIDE * SIDE;
  static constexpr int THREAD_ROWS = A::TILE_ROWS / SIDE, THREAD_COLS = B::TILE_ROWS / SIDE;
  static constexpr int CHUNK_COLS = CHUNK_BYTES / sizeof(Value);
  static_assert(THREADS == Config::THREADS && !A::OUTER_SCALES && !B::OUTER_SCALES);

  struct Stage {
    Panel<A::TILE_ROWS> a[1];
    Panel<B::TILE_ROWS> b[1];
  };
  struct Shared {
    Stage stages[2];
    Epilogue<A, B, USED<typename Config::Bias>> epilogue;
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  A a;
  B b;
  Bias<typename Config::Bias> bias;
  Out out;
  Schedule schedule;

  DEVICE void run() const {
    Shared& shared = *shared_memory<Shared>();
    await_previous_kernel();
    RowRange covered = schedule.each_tile([&](Tile tile) {
      compute_tile(shared, tile);
      __syncthreads();  // before the next tile overwrites the stages and the epilogue
    });
    if constexpr (Schedule::HAS_COUNTS) out.zero_outside(covered, a.rows, b.rows, THREADS);
  }

  DEVICE void compute_tile(Shared& shared, Tile tile) const {
    StepRange steps = schedule.ranges.steps_of(tile.batch, {0, int(schedule.steps)});
    PanelLoader<A::TILE_ROWS, /*PANELS=*/1, THREADS> a_loader(a, tile.batch, tile.row, tile.end_row);
    PanelLoader<B::TILE_ROWS, /*PANELS=*/1, THREADS> b_loader(b, tile.batch, tile.col, b.rows);
    int first_row = threadIdx.x / SIDE, first_col = threadIdx.x % SIDE;
    shared.epilogue.fill(a, b, bias, tile, threadIdx.x, THREADS);

    float sums[THREAD_ROWS][THREAD_COLS] = {};
    ROLLED
    for (int step = steps.first - 1; step < steps.end; step++) {
      Stage& next = shared.stages[(step + 1) & 1];
      if (step + 1 < steps.end) a_loader.start(next.a, step + 1), b_loader.start(next.b, step + 1);
      if (step >= steps.first) multiply_step(sums, shared.stages[step & 1], first_row, first_col);
      if (step + 1 < steps.end) a_loader.finish(next.a), b_loader.finish(next.b);
      commit_panels();
      await_panels</*PENDING=*/0>();
    }

    UNROLL
    for (int i = 0; i < THREAD_ROWS * THREAD_COLS; i++) {
      int row = first_row + i / THREAD_COLS * SIDE, col = first_col + i % THREAD_COLS * SIDE;
      float value = shared.epilogue.apply(sums[i / THREAD_COLS][i % THREAD_COLS], row, col);
      auto line = out.line(tile.batch, tile.row + row, tile.row + row < tile.end_row ? b.rows : 0);
      store<Access::Strided, 1>(line, tile.col + col, encode<typename Out::Element, 1>(&value));
    }
  }

  static DEVICE void multiply_step(float (&sums)[THREAD_ROWS][THREAD_COLS], Stage& stage, int first_row,
                                   int first_col) {
    ROLLED
    for (int chunk = 0; chunk < STEP_CHUNKS; chunk++) {
      auto read_values = [&](auto& panel, int row) {
        return relabel<Value, CHUNK_COLS>(read_shared(panel.chunk(row, chunk)));
      };
      Pack<Value, CHUNK_COLS> of_b[THREAD_COLS];
      UNROLL
      for (int j = 0; j < THREAD_COLS; j++) of_b[j] = read_values(stage.b[0], first_col + j * SIDE);
      UNROLL
      for (int i = 0; i < THREAD_ROWS; i++) {
        Pack<Value, CHUNK_COLS> of_a = read_values(stage.a[0], first_row + i * SIDE);
        UNROLL
        for (int n = 0; n < CHUNK_COLS * THREAD_COLS; n++) {
          int col = n / THREAD_COLS, j = n % THREAD_COLS;
          accumulate(sums[i][j], decode(of_a, col), decode(of_b[j], col));
        }
      }
    }
  }
};
