// Hopper's loop for weights that are decoded: they are the tall operand, and reach the tensor cores through
// registers.
//
// A step's codes meet two or four panels of a, which are large where M is. So each has a ring of its own, and
// the codes leave theirs as soon as they are decoded.
#pragma once
#include "matmul/factor_table.cuh"
#include "matmul/pipeline.cuh"

// Only the last step's LAST_PANELS begin inside a row.
template <class A, class B, int LAST_PANELS, int BYTES>
struct DecodingLoop {
  using Sum = float;
  using Value = A::Element;
  using Decoder = ::Decoder<B>;
  using Table = FactorTable<B>;
  static constexpr int SUMS = A::ROWS / 2;

  // A stage of a has so many panels, and a step takes SUBSTEPS of them.
  static constexpr int PANELS = smaller(B::PANELS, larger(128 / A::ROWS, 1)), SUBSTEPS = B::PANELS / PANELS;
  using Values = Panel<A::ROWS>[PANELS];
  using Codes = Panel<B::ROWS>;

  // The two rings reach about equally far ahead.
  static constexpr int ROOM = BYTES - 2 * sizeof(Table) - 1024;
  static constexpr int CODE_STAGES =
      larger<int>(smaller<int>(ROOM / (sizeof(Codes) + SUBSTEPS * sizeof(Values)), 8), 2);
  static constexpr int VALUE_STAGES = smaller<int>((ROOM - CODE_STAGES * sizeof(Codes)) / sizeof(Values), 8);
  static_assert(VALUE_STAGES >= 3);

  struct Buffers {
    Values values[VALUE_STAGES];
    Codes codes[CODE_STAGES];
    Table tables[2];
  };

  struct Barriers {
    RingBarriers<VALUE_STAGES> values;
    RingBarriers<CODE_STAGES> codes;
    RingBarriers<2> tables;
    Mbarrier begun;  // the first table is full

    DEVICE void init(u32 sharers) {
      begun.init(SCALE_FETCHERS);
      values.init(1, MULTIPLIERS * sharers);
      codes.init(1, MULTIPLIERS);
      tables.init(32 * SCALE_FETCHERS, 32 * MULTIPLIERS);
    }
  };

  Share share;
  Ring<Values, VALUE_STAGES> values;
  Ring<Codes, CODE_STAGES> codes;
  Ring<Table, 2> tables;
  Mbarrier* begun;
  int fetched = 0;  // steps, or tables

  DEVICE DecodingLoop(Share share, Buffers& buffers, Barriers& barriers)
      : share(share),
        values(buffers.values, barriers.values),
        codes(buffers.codes, barriers.codes),
        tables(buffers.tables, barriers.tables),
        begun(&barriers.begun) {}

  DEVICE void fetch_step(int step, int a_rows, auto fetch_a, auto fetch_b) {
    // Behind a whole ring of codes, the first scales would take microseconds to come.
    if (B::GROUPED && fetched++ == 2) begun->await(0);
    Codes& panel = codes.await_empty();
    codes.full().arrive_expecting(sizeof(Codes));
    fetch_b(panel, step, codes.full());
    codes.advance();
    ROLLED
    for (int substep = 0; substep < SUBSTEPS; substep++, values.advance()) {
      Values& panels = values.await_empty();
      values.full().arrive_expecting(PANELS * a_rows * STEP_BYTES);
      UNROLL
      for (int p = 0; p < PANELS; p++)
        fetch_a(panels[p], step * B::PANELS + substep * PANELS + p, values.full());
    }
  }

  // By a whole warp, before a tile's turn: a short row's scales have no earlier table to prefetch them.
  DEVICE void prefetch_scales(const B& b, Tile tile) const {
    for (int i = threadIdx.x % 32; B::GROUPED && i < B::ROWS; i += 32)
      b.prefetch_group(tile.batch, tile.col + i, 0);
  }

  DEVICE void await_sharers() { values.await_all_empty(); }

  DEVICE void fetch_scales(const A&, const B& b, Tile tile, u32 thread) {
    for (int step = share.first_step & -Table::STEPS; B::GROUPED && step < share.end_step;
         step += Table::STEPS) {
      Table::template fill<32 * SCALE_FETCHERS>([&]() -> Table& { return tables.await_empty(); }, b, tile,
                                                step, thread);
      tables.leave_by_lanes(tables.full());
      if (fetched++ == 0 && thread % 32 == 0) begun->arrive();
    }
  }

  DEVICE void sum(Sum (&sums)[SUMS], int warp) {
    u32 operands[2][4][4];
    auto previous = values;
    fence_accumulators(sums);
    if constexpr (B::GROUPED) tables.await_full();
    int whole = share.end_step - (LAST_PANELS < B::PANELS && share.is_last);
    ROLLED  // and not nested, where the compiler would wait for every wgmma
    for (int step = share.first_step; step < whole; step++) {
      add_step<B::PANELS>(sums, operands, previous, tables.stages[tables.index], warp, step);
      if (B::GROUPED && (step + 1) % Table::STEPS == 0 && step + 1 < share.end_step) {
        tables.leave_by_lanes(tables.empty());
        tables.await_full();
      }
    }
    if (whole < share.end_step)
      add_step<LAST_PANELS>(sums, operands, previous, tables.stages[tables.index], warp, whole);
    if constexpr (B::GROUPED) tables.leave_by_lanes(tables.empty());
    await_wgmmas<0>();
    fence_accumulators(sums);
    share.release(previous.empty());
  }

  // One panel is decoded while the one before it is multiplied, so a stage of a is released a panel late.
  // Panels beyond the LIVE ones only pass through the ring.
  template <int LIVE>
  DEVICE void add_step(Sum (&sums)[SUMS], u32 (&operands)[2][4][4], auto& previous, const Table& table,
                       int warp, u32 step) {
    typename Decoder::Codes loaded;
    typename Decoder::template Factors<Decoder::PANEL_GROUPS> factors[2];
    codes.await_full();
    RowCursor row(codes.stages, codes.index * sizeof(Codes), 16 * warp + tall_row(0));
    auto load = [&](int p) {
      loaded = Decoder::load(row, 64 * p);
      UNROLL
      for (int lower = 0; lower < 2 && B::GROUPED && 64 * p % B::GROUP == 0; lower++) {
        factors[lower] = table.template factors<Decoder::PANEL_GROUPS>(
            16 * warp + tall_row(0) + 8 * lower, step % Table::STEPS * B::GROUPS + 64 * p / B::GROUP);
      }
    };
    load(0);
    UNROLL
    for (int p = 0; p < B::PANELS; p++) {
      if (p < LIVE) Decoder::decode_rows(operands[p % 2], loaded, factors);
      if (p + 1 < LIVE) load(p + 1);
      if (p % PANELS == 0) values.await_full();
      if (p < LIVE) start_multiplying(sums, operands[p % 2], p % PANELS);
      commit_wgmmas();
      if (p == B::PANELS - 1) codes.leave(codes.empty());
      await_wgmmas<1>();
      if (p % PANELS == 0 && (p > 0 || step > share.first_step)) share.release(previous.empty());
      if (p % PANELS == PANELS - 1) {
        previous = values;
        values.advance();
      }
    }
  }

  DEVICE void start_multiplying(Sum (&sums)[SUMS], const u32 (&operands)[4][4], int panel) const {
    auto wide = MatrixDescriptor(values.stages[0] + panel) + values.index * u32(sizeof(Values) / 16);
    begin_wgmmas();
    UNROLL
    for (int k = 0; k < 4; k++) wgmma<Value, Value>(sums, operands[k], wide + 2 * k, true);
  }
};
