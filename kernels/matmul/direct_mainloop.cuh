// Hopper's mainloop for operands that wgmma reads directly from shared memory.
//
// It has two pipelines:
//   panels   The TMA warp fills a stage with one step of both operands.
//   tables   The scale warps fill a stage with both operands' inner scales for 8 steps, if there are any.
//
// Each consumer warpgroup multiplies 64 rows of the lhs by all of the rhs (accumulator.cuh).
#pragma once
#include "common/ptx_mma.cuh"
#include "matmul/scale_table.cuh"
#include "mma/pipeline.cuh"

// The stages may take up to SHARED_BYTES.
template <class A, class B, bool SWAP_AB, bool FITS_INT32, int SHARED_BYTES>
struct DirectMainloop {
  using Lhs = Either<SWAP_AB, B, A>;
  using Rhs = Either<SWAP_AB, A, B>;
  using Accumulation = ::Accumulation<Lhs, Rhs, FITS_INT32>;
  using Accumulator = Accumulation::Accumulator;
  static constexpr int RHS_ROWS = Rhs::TILE_ROWS;
  static constexpr int ACCUMULATORS = RHS_ROWS / 2;

  // Beside the accumulators, there are registers for the partial sums of up to 192 rows of the rhs. A larger
  // one is multiplied and promoted in two slices.
  static constexpr int SLICES = RHS_ROWS > 192 ? 2 : 1;
  static constexpr int SLICE_ROWS = RHS_ROWS / SLICES;

  struct Panels {
    Panel<Lhs::TILE_ROWS> lhs;
    Panel<Rhs::TILE_ROWS> rhs;
  };

  struct Tables {
    ScaleTable<Lhs, /*IS_LHS=*/true> lhs;
    ScaleTable<Rhs, /*IS_LHS=*/false> rhs;
  };

  static constexpr int PANEL_STAGES =
      smaller<int>((SHARED_BYTES - TABLE_STAGES * sizeof(Tables)) / sizeof(Panels), MOST_PANEL_STAGES);
  static_assert(PANEL_STAGES >= 3);

  struct Stages {
    Panels panels[PANEL_STAGES];
    Tables tables[TABLE_STAGES];
  };

  struct Barriers {
    PipelineBarriers<PANEL_STAGES> panels;
    PipelineBarriers<TABLE_STAGES> tables;

    DEVICE void init(u32 multicast_ctas) {
      panels.init(1, CONSUMER_WARPS * multicast_ctas);
      // Each scale thread arrives twice: for its cp.async copies, and for its plain stores.
      tables.init(2 * SCALE_THREADS, CONSUMER_THREADS);
    }
  };

  CtaWork work;
  Pipeline<Panels, PANEL_STAGES> panels;
  Pipeline<Tables, TABLE_STAGES> tables;

  DEVICE DirectMainloop(CtaWork work, Stages& stages, Barriers& barriers)
      : work(work), panels(stages.panels, barriers.panels), tables(stages.tables, barriers.tables) {}

  // The step with which a tile's first table begins.
  DEVICE int first_table_step() const { return work.steps.first & -TABLE_STEPS; }

  // ---- The TMA warp ----

  // `load_a` and `load_b` start the copies into a panel. Of a, they copy `a_rows`.
  DEVICE void load_step(int step, int a_rows, auto load_a, auto load_b) {
    Panels& stage = panels.await_empty();
    panels.full_barrier().arrive_expecting((a_rows + B::TILE_ROWS) * STEP_BYTES);
    load_b(either<SWAP_AB>(stage.lhs, stage.rhs), step, panels.full_barrier());
    load_a(either<SWAP_AB>(stage.rhs, stage.lhs), step, panels.full_barrier());
    panels.advance();
  }

  DEVICE void drain_multicast_stages() { panels.drain(); }

  // ---- The scale warps ----

  DEVICE void load_scales(const A& a, const B& b, Tile tile, u32 thread) {
    if constexpr (Accumulation::INNER_SCALES) {
      int end_step = work.steps.end;
      for (int step = first_table_step(); step < end_step; step += TABLE_STEPS) {
        Tables& stage = tables.await_empty();
        auto& a_table = either<SWAP_AB>(stage.rhs, stage.lhs);
        auto& b_table = either<SWAP_AB>(stage.lhs, stage.rhs);
        a_table.fill(a, tile.batch, tile.row, tile.end_row, step, end_step, thread);
        b_table.fill(b, tile.batch, tile.col, b.rows, step, end_step, thread);
        tables.full_barrier().arrive_after_copies();
        tables.commit();
      }
    }
  }

  // ---- The consumers ----

  DEVICE void multiply_tile(Accumulator (&accumulators)[ACCUMULATORS], int warp) {
    if constexpr (Accumulation::PROMOTES) {
      multiply_and_promote(accumulators, warp);
    } else {
      multiply_in_place(accumulators, warp);
    }
  }

  // The tensor cores add to the accumulators themselves. One step is always in flight, so each stage is
  // released during the step after its own.
  DEVICE void multiply_in_place(Accumulator (&accumulators)[ACCUMULATORS], int warp) {
    Mbarrier* previous_stage = nullptr;
    fence_accumulators(accumulators);
    ROLLED
    for (int step = work.steps.first; step < work.steps.end; step++, panels.advance()) {
      panels.await_full();
      start_wgmmas(accumulators, panels, warp, /*first_rhs_row=*/0, /*adding=*/true);
      await_wgmmas<1>();
      if (step > work.steps.first) work.multicast.release(*previous_stage);
      previous_stage = &panels.empty_barrier();
    }
    await_wgmmas<0>();
    fence_accumulators(accumulators);
    work.multicast.release(*previous_stage);
  }

  // Whatever comes between one step's promotion and the next step's wgmmas leaves the tensor cores idle. So
  // each step reads this for the next, while its own wgmmas run.
  struct Lookahead {
    LhsScales<Lhs> lhs_scales;
    RhsScales<Rhs, SLICE_ROWS / 2>
        rhs_scales[SLICES];  // only if uniform: others would take too many registers
    bool panels_are_full;
  };

  // A warpgroup waits for each step's wgmmas, and promotes their results while the other warpgroup's run.
  DEVICE void multiply_and_promote(Accumulator (&accumulators)[ACCUMULATORS], int warp) {
    // Unrolling a table's steps gains 2% on large tiles, and costs a second or two of compiling.
    constexpr bool UNROLLS = RHS_ROWS >= 192;
    Lookahead next = {};
    for (int table_step = first_table_step(); table_step < work.steps.end; table_step += TABLE_STEPS) {
      // Without inner scales, nothing fills the tables and nothing reads them.
      const Tables& scales = Accumulation::INNER_SCALES ? tables.await_full() : tables.stages[0];
      // From here on, steps count from the table's first.
      int first = larger(work.steps.first - table_step, 0);
      int end = smaller(work.steps.end - table_step, TABLE_STEPS);
      read_scales_ahead(next, warp, scales, first);
      if (UNROLLS && end - first == TABLE_STEPS) {
        UNROLL
        for (int step = 0; step < TABLE_STEPS; step++) promote_step(accumulators, warp, scales, step, next);
      } else {
        ROLLED
        for (int step = first; step < end; step++) promote_step(accumulators, warp, scales, step, next);
      }
      if constexpr (Accumulation::INNER_SCALES) tables.release();
    }
  }

  DEVICE void read_scales_ahead(Lookahead& next, int warp, const Tables& scales, int step) const {
    scales.lhs.read(next.lhs_scales, step, FRAGMENT_ROWS * warp);
    if constexpr (Rhs::UNIFORM_SCALES) {
      UNROLL
      for (int slice = 0; slice < SLICES; slice++)
        scales.rhs.read(next.rhs_scales[slice], step, slice * SLICE_ROWS);
    }
  }

  // Multiplies and promotes one step. `next` brings this step's lookahead in, and takes the next's out.
  DEVICE void promote_step(Accumulator (&accumulators)[ACCUMULATORS], int warp, const Tables& scales,
                           int step, Lookahead& next) {
    // If each rhs row has a scale, there are registers to read so many of them while the wgmmas run.
    constexpr int EARLY_ROWS = RHS_ROWS <= 160 ? SLICE_ROWS : 32;
    auto [lhs_scales, rhs_scales, panels_are_full] = next;
    if (!panels_are_full) panels.await_full();
    auto current = panels;
    panels.advance();

    UNROLL
    for (int slice = 0; slice < SLICES; slice++) {
      int first_row = slice * SLICE_ROWS;
      bool is_last_slice = slice == SLICES - 1;
      typename Accumulation::Partial partials[SLICE_ROWS / 2];
      fence_accumulators(partials);
      start_wgmmas(partials, current, warp, first_row, /*adding=*/false);

      if constexpr (!Rhs::UNIFORM_SCALES) {
        scales.rhs.template read_vectors<0, EARLY_ROWS>(rhs_scales[slice], step, first_row);
      }
      if (is_last_slice) {
        // A table's last step wraps round, and reads scales that are never used.
        read_scales_ahead(next, warp, scales, (step + 1) % TABLE_STEPS);
        next.panels_are_full = panels.is_full();
      }

      await_wgmmas<0>();
      fence_accumulators(partials);
      if (is_last_slice) work.multicast.release(current.empty_barrier());
      if constexpr (!Rhs::UNIFORM_SCALES) {
        scales.rhs.template read_vectors<EARLY_ROWS, SLICE_ROWS>(rhs_scales[slice], step, first_row);
      }
      promote(accumulators + first_row / 2, partials, lhs_scales, rhs_scales[slice]);
    }
  }

  // Starts the wgmmas of the stage that `pipeline` is at, for 2N rows of the rhs.
  template <class Result, int N>
  DEVICE void start_wgmmas(Result (&results)[N], const auto& pipeline, int warp, int first_rhs_row,
                           bool adding) const {
    // Offsets count chunks from the first stage, which leaves just one multiply-add in the loop.
    u32 stage_offset = pipeline.index * u32(sizeof(Panels) / CHUNK_BYTES);
    const Panels& first_stage = pipeline.stages[0];
    auto lhs = MatrixDescriptor(&first_stage.lhs) + (stage_offset + warp / 4 * WARPGROUP_ROWS * STEP_CHUNKS);
    auto rhs = MatrixDescriptor(&first_stage.rhs) + (stage_offset + first_rhs_row * STEP_CHUNKS);
    begin_wgmmas();
    UNROLL
    for (int chunk = 0; chunk < STEP_CHUNKS; chunk += FRAGMENT_CHUNKS) {
      wgmma<typename Lhs::MmaType, typename Rhs::MmaType>(results, lhs + chunk, rhs + chunk,
                                                          adding || chunk > 0);
    }
    commit_wgmmas();
  }
};
