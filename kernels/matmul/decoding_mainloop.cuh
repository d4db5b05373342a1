// Hopper's mainloop for weights that must be decoded. They are the MMA's lhs, which wgmma can take from
// registers, and a is the rhs (accumulator.cuh). Each consumer warp decodes its own 16 rows.
//
// It has three pipelines:
//   codes    The TMA warp fills a stage with one step of b.
//   values   The TMA warp fills a stage with one or more of the two or four panels of a that a step meets.
//   tables   The scale warps fill a stage with the decoder's factors for a few steps, if it applies any.
//
// a's panels are large where M is. With a pipeline of their own they can move in parts of a step, and the
// codes can leave their stage as soon as they are decoded.
#pragma once
#include "matmul/factor_table.cuh"
#include "mma/pipeline.cuh"

// K may end within the last step, which then has only LAST_STEP_PANELS of a to multiply. The stages may take
// up to SHARED_BYTES.
template <class A, class B, int LAST_STEP_PANELS, int SHARED_BYTES>
struct DecodingMainloop {
  using Accumulator = float;
  using Value = A::MmaType;
  using Decoder = ::Decoder<B>;
  using Table = FactorTable<B>;
  static constexpr int ACCUMULATORS = A::TILE_ROWS / 2;

  // Small panels of a share a stage, up to a whole step's or so many rows in all.
  static constexpr int SHARED_STAGE_ROWS = 128;
  static constexpr int STAGE_PANELS = smaller(B::A_PANELS, larger(SHARED_STAGE_ROWS / A::TILE_ROWS, 1));
  static constexpr int STAGES_PER_STEP = B::A_PANELS / STAGE_PANELS;
  using Values = Panel<A::TILE_ROWS>[STAGE_PANELS];
  using Codes = Panel<B::TILE_ROWS>;

  // The codes and the values share what the tables and their padding leave, so that both reach about equally
  // far along K.
  static constexpr int PANEL_BYTES = SHARED_BYTES - TABLE_STAGES * sizeof(Table) - PANEL_ALIGNMENT;
  static constexpr int STEPS_THAT_FIT = PANEL_BYTES / (sizeof(Codes) + STAGES_PER_STEP * sizeof(Values));
  static constexpr int CODE_STAGES = larger(smaller(STEPS_THAT_FIT, MOST_PANEL_STAGES), 2);
  static constexpr int VALUE_STAGES =
      smaller<int>((PANEL_BYTES - CODE_STAGES * sizeof(Codes)) / sizeof(Values), MOST_PANEL_STAGES);
  static_assert(VALUE_STAGES >= 3);

  // The TMA warp loads so many steps, and then waits for the CTA's first table. Queued behind a whole
  // pipeline of codes, the first scales would take microseconds to arrive.
  static constexpr int STEPS_BEFORE_FIRST_TABLE = 2;

  struct Stages {
    Values values[VALUE_STAGES];
    Codes codes[CODE_STAGES];
    Table tables[TABLE_STAGES];
  };

  struct Barriers {
    PipelineBarriers<VALUE_STAGES> values;
    PipelineBarriers<CODE_STAGES> codes;
    PipelineBarriers<TABLE_STAGES> tables;
    Mbarrier first_table;

    // Only a is ever multicast here.
    DEVICE void init(u32 multicast_ctas) {
      first_table.init(SCALE_WARPS);
      values.init(1, CONSUMER_WARPS * multicast_ctas);
      codes.init(1, CONSUMER_WARPS);
      tables.init(SCALE_THREADS, CONSUMER_THREADS);
    }
  };

  CtaWork work;
  Pipeline<Values, VALUE_STAGES> values;
  Pipeline<Codes, CODE_STAGES> codes;
  Pipeline<Table, TABLE_STAGES> tables;
  Mbarrier* first_table;
  int produced = 0;  // by this thread so far: steps in the TMA warp, and tables in a scale warp

  DEVICE DecodingMainloop(CtaWork work, Stages& stages, Barriers& barriers)
      : work(work),
        values(stages.values, barriers.values),
        codes(stages.codes, barriers.codes),
        tables(stages.tables, barriers.tables),
        first_table(&barriers.first_table) {}

  // ---- The TMA warp ----

  // `load_a` and `load_b` start the copies into a panel. Of a, they copy `a_rows`.
  DEVICE void load_step(int step, int a_rows, auto load_a, auto load_b) {
    if constexpr (B::DECODER_SCALES) {
      if (produced++ == STEPS_BEFORE_FIRST_TABLE) first_table->await(0);
    }
    Codes& b_panel = codes.await_empty();
    codes.full_barrier().arrive_expecting(sizeof(Codes));
    load_b(b_panel, step, codes.full_barrier());
    codes.advance();

    ROLLED
    for (int stage = 0; stage < STAGES_PER_STEP; stage++, values.advance()) {
      Values& a_panels = values.await_empty();
      values.full_barrier().arrive_expecting(STAGE_PANELS * a_rows * STEP_BYTES);
      UNROLL
      for (int i = 0; i < STAGE_PANELS; i++) {
        load_a(a_panels[i], step * B::A_PANELS + stage * STAGE_PANELS + i, values.full_barrier());
      }
    }
  }

  // The whole warp brings a tile's first scales into L2 before its turn. Later scales are prefetched by the
  // tables before them, but a short row has too few tables for that.
  DEVICE void prefetch_scales(const B& b, Tile tile) const {
    if constexpr (B::DECODER_SCALES) {
      for (int row = threadIdx.x % 32; row < B::TILE_ROWS; row += 32)
        b.prefetch_scales(tile.batch, tile.col + row, 0);
    }
  }

  DEVICE void drain_multicast_stages() { values.drain(); }

  // ---- The scale warps ----

  DEVICE void load_scales(const A&, const B& b, Tile tile, u32 thread) {
    if constexpr (B::DECODER_SCALES) {
      auto await_table = [&]() -> Table& { return tables.await_empty(); };
      int first_table_step = work.steps.first & -Table::STEPS;
      for (int step = first_table_step; step < work.steps.end; step += Table::STEPS) {
        Table::fill(await_table, b, tile, step, thread);
        tables.commit();
        if (produced++ == 0 && thread % 32 == 0) first_table->arrive();
      }
    }
  }

  // ---- The consumers ----

  // The lhs for one panel of a.
  using Fragments = u32[PANEL_MMAS][4];

  DEVICE void multiply_tile(Accumulator (&accumulators)[ACCUMULATORS], int warp) {
    Fragments fragments[2];  // wgmma reads one while the other is decoded
    auto previous_values = values;
    fence_accumulators(accumulators);
    if constexpr (B::DECODER_SCALES) tables.await_full();

    bool has_short_step = LAST_STEP_PANELS < B::A_PANELS && work.has_last_step;
    int end_of_whole_steps = work.steps.end - has_short_step;
    // This loop changes tables itself. Inside a loop over them, the compiler would wait for every wgmma.
    ROLLED
    for (int step = work.steps.first; step < end_of_whole_steps; step++) {
      multiply_step<B::A_PANELS>(accumulators, fragments, previous_values, tables.stage(), warp, step);
      if (B::DECODER_SCALES && (step + 1) % Table::STEPS == 0 && step + 1 < work.steps.end) {
        tables.release();
        tables.await_full();
      }
    }
    if (end_of_whole_steps < work.steps.end) {
      multiply_step<LAST_STEP_PANELS>(accumulators, fragments, previous_values, tables.stage(), warp,
                                      end_of_whole_steps);
    }

    if constexpr (B::DECODER_SCALES) tables.release();
    await_wgmmas<0>();
    fence_accumulators(accumulators);
    work.multicast.release(previous_values.empty_barrier());
  }

  // Goes through a step's panels of a. The codes for one are decoded while the wgmmas of the one before it
  // run, so a stage of values is released one panel late, as `previous_values`. Any panels beyond the
  // LIVE_PANELS only pass through their pipeline.
  template <int LIVE_PANELS>
  DEVICE void multiply_step(Accumulator (&accumulators)[ACCUMULATORS], Fragments (&fragments)[2],
                            auto& previous_values, const Table& table, int warp, u32 step) {
    typename Decoder::Codes lane_codes;
    typename Decoder::PanelFactors lane_factors[2];
    codes.await_full();
    int row = FRAGMENT_ROWS * warp + lhs_row(0);
    RowCursor cursor(codes.stages, codes.index * sizeof(Codes), row);
    auto read_codes_and_factors = [&](int panel) {
      lane_codes = Decoder::read_codes(cursor, panel);
      bool begins_block = panel * PANEL_COLS % B::BLOCK_WIDTH == 0;  // otherwise the factors stay as they are
      if (B::DECODER_SCALES && begins_block) {
        int block = step % Table::STEPS * B::STEP_BLOCKS + panel * PANEL_COLS / B::BLOCK_WIDTH;
        UNROLL
        for (int half = 0; half < 2; half++) lane_factors[half] = table.read(row + 8 * half, block);
      }
    };

    read_codes_and_factors(0);
    UNROLL
    for (int panel = 0; panel < B::A_PANELS; panel++) {
      bool is_live = panel < LIVE_PANELS;
      bool begins_stage = panel % STAGE_PANELS == 0;
      bool ends_stage = panel % STAGE_PANELS == STAGE_PANELS - 1;

      if (is_live) Decoder::decode_fragments(fragments[panel % 2], lane_codes, lane_factors);
      if (panel + 1 < LIVE_PANELS) read_codes_and_factors(panel + 1);

      if (begins_stage) values.await_full();
      if (is_live) start_wgmmas(accumulators, fragments[panel % 2], panel % STAGE_PANELS);
      commit_wgmmas();
      if (panel == B::A_PANELS - 1) codes.release_as_warp();

      // The wgmmas of the panel before this one are done, if the tile has had any.
      await_wgmmas<1>();
      if (begins_stage && (panel > 0 || step > work.steps.first)) {
        work.multicast.release(previous_values.empty_barrier());
      }
      if (ends_stage) {
        previous_values = values;
        values.advance();
      }
    }
  }

  DEVICE void start_wgmmas(Accumulator (&accumulators)[ACCUMULATORS], const Fragments& lhs,
                           int panel_in_stage) const {
    // The offset counts chunks from the first stage.
    constexpr u32 STAGE_CHUNKS = sizeof(Values) / CHUNK_BYTES;
    auto rhs = MatrixDescriptor(&values.stages[0][panel_in_stage]) + values.index * STAGE_CHUNKS;
    begin_wgmmas();
    UNROLL
    for (int mma = 0; mma < PANEL_MMAS; mma++) {
      wgmma<Value, Value>(accumulators, lhs[mma], rhs + mma * FRAGMENT_CHUNKS, /*adding=*/true);
    }
  }
};
