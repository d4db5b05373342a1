// Hopper's loop for operands that wgmma takes as they lie in shared memory. A warpgroup sums 64 rows of the
// tall one by all of the wide one.
#pragma once
#include "common/ptx_mma.cuh"
#include "matmul/pipeline.cuh"
#include "matmul/scale_table.cuh"
#include "matmul/schedule.cuh"

template <class A, class B, bool SWAPPED, bool EXACT, int BYTES>
struct DirectLoop {
  using Tall = Either<SWAPPED, B, A>;
  using Wide = Either<SWAPPED, A, B>;
  using Summing = ::Summing<Tall, Wide, EXACT>;
  using Sum = Summing::Sum;
  using Panels = ::Panels<Tall, Wide>;
  static constexpr int SUMS = Wide::ROWS / 2;
  // Beside the sums there are registers for one step's part of up to 192 wide rows.
  static constexpr int SLICES = Wide::ROWS > 192 ? 2 : 1, SLICE = Wide::ROWS / SLICES;

  struct Tables {
    ScaleTable<Tall, true> tall;
    ScaleTable<Wide, false> wide;
  };

  // What a step learns for the next while the tensor cores work, since whatever comes between its promotion
  // and the next wgmma leaves them idle. Scales for each wide row are too many for that.
  struct Ahead {
    TallFactors<Tall> tall;
    WideFactors<Wide, SLICE / 2> wide[SLICES];
    bool landed;
  };

  static constexpr int STAGES = smaller<int>((BYTES - 2 * sizeof(Tables)) / sizeof(Panels), 8);
  static_assert(STAGES >= 3);

  struct Buffers {
    Panels panels[STAGES];
    Tables tables[2];
  };

  struct Barriers {
    RingBarriers<STAGES> panels;
    RingBarriers<2> tables;

    DEVICE void init(u32 sharers) {
      panels.init(1, MULTIPLIERS * sharers);
      tables.init(2 * 32 * SCALE_FETCHERS, 32 * MULTIPLIERS);  // for copies, and for stores
    }
  };

  Share share;
  Ring<Panels, STAGES> ring;
  Ring<Tables, 2> tables;

  DEVICE DirectLoop(Share share, Buffers& buffers, Barriers& barriers)
      : share(share), ring(buffers.panels, barriers.panels), tables(buffers.tables, barriers.tables) {}

  DEVICE void fetch_step(int step, int a_rows, auto fetch_a, auto fetch_b) {
    Panels& panels = ring.await_empty();
    ring.full().arrive_expecting((a_rows + B::ROWS) * STEP_BYTES);
    fetch_b(either<SWAPPED>(panels.tall, panels.wide), step, ring.full());
    fetch_a(either<SWAPPED>(panels.wide, panels.tall), step, ring.full());
    ring.advance();
  }

  DEVICE void await_sharers() { ring.await_all_empty(); }

  DEVICE void fetch_scales(const A& a, const B& b, Tile tile, u32 thread) {
    int end = share.end_step;
    for (int step = share.first_step & -TABLE_STEPS; Summing::INNER && step < end; step += TABLE_STEPS) {
      Tables& scales = tables.await_empty();
      either<SWAPPED>(scales.wide, scales.tall).fetch(a, tile.batch, tile.row, tile.end, step, end, thread);
      either<SWAPPED>(scales.tall, scales.wide).fetch(b, tile.batch, tile.col, b.rows, step, end, thread);
      tables.full().arrive_after_copies();
      tables.leave_by_lanes(tables.full());
    }
  }

  DEVICE void sum(Sum (&sums)[SUMS], int warp) {
    if constexpr (Summing::PROMOTED) {
      sum_promoting(sums, warp);
    } else {
      sum_in_place(sums, warp);
    }
  }

  // While this warpgroup promotes, the other multiplies.
  DEVICE void sum_promoting(Sum (&sums)[SUMS], int warp) {
    Ahead ahead = {};
    for (int start = share.first_step & -TABLE_STEPS; start < share.end_step; start += TABLE_STEPS) {
      const Tables& scales = Summing::INNER ? tables.await_full() : *tables.stages;
      int first = larger(share.first_step - start, 0), end = smaller(share.end_step - start, TABLE_STEPS);
      load_scales(ahead, warp, scales, first);
      if (Wide::ROWS >= 192 && end - first == TABLE_STEPS) {  // worth 2%, and a second or two of compiling
        UNROLL
        for (int step = 0; step < TABLE_STEPS; step++) promote_step(sums, warp, scales, step, ahead);
      } else {
        ROLLED
        for (int step = first; step < end; step++) promote_step(sums, warp, scales, step, ahead);
      }
      if constexpr (Summing::INNER) tables.leave_by_lanes(tables.empty());
    }
  }

  DEVICE void load_scales(Ahead& ahead, int warp, const Tables& scales, int step) const {
    scales.tall.load(ahead.tall, step, 16 * warp);
    UNROLL
    for (int s = 0; s < SLICES && Wide::UNIFORM; s++) scales.wide.load(ahead.wide[s], step, s * SLICE);
  }

  DEVICE void promote_step(Sum (&sums)[SUMS], int warp, const Tables& scales, int step, Ahead& ahead) {
    constexpr int EARLY =
        Wide::ROWS <= 160 ? SLICE : 32;  // the wide rows whose scales have registers so soon
    auto [tall, wide, landed] = ahead;
    if (!landed) ring.await_full();
    auto stage = ring;
    ring.advance();
    UNROLL
    for (int s = 0; s < SLICES; s++) {
      typename Summing::Part parts[SLICE / 2];
      fence_accumulators(parts);
      start(parts, stage, warp, s * SLICE, false);
      if constexpr (!Wide::UNIFORM) scales.wide.template load<0, EARLY>(wide[s], step, s * SLICE);
      if (s == SLICES - 1) {
        load_scales(ahead, warp, scales, (step + 1) % TABLE_STEPS);
        ahead.landed = ring.is_full();
      }
      await_wgmmas<0>();
      fence_accumulators(parts);
      if (s == SLICES - 1) share.release(stage.empty());
      if constexpr (!Wide::UNIFORM) scales.wide.template load<EARLY, SLICE>(wide[s], step, s * SLICE);
      promote(sums + s * SLICE / 2, parts, tall, wide[s]);
    }
  }

  // One step is always in flight, so a stage is released a step late.
  DEVICE void sum_in_place(Sum (&sums)[SUMS], int warp) {
    Mbarrier* previous = nullptr;
    fence_accumulators(sums);
    ROLLED
    for (int step = share.first_step; step < share.end_step; step++, ring.advance()) {
      ring.await_full();
      start(sums, ring, warp, 0, true);
      await_wgmmas<1>();
      if (step > share.first_step) share.release(*previous);
      previous = &ring.empty();
    }
    await_wgmmas<0>();
    fence_accumulators(sums);
    share.release(*previous);
  }

  // One step, with the wide rows from `top` on.
  template <class Part, int N>
  DEVICE void start(Part (&sums)[N], const auto& stage, int warp, int top, bool adding) const {
    // Counted from the first stage, which leaves one multiply-add in the loop.
    u32 offset = stage.index * u32(sizeof(Panels) / 16);
    auto tall = MatrixDescriptor(&stage.stages->tall) + (offset + warp / 4 * 64 * 8);
    auto wide = MatrixDescriptor(&stage.stages->wide) + (offset + top * 8);
    begin_wgmmas();
    UNROLL
    for (int chunk = 0; chunk < 8; chunk += 2) {
      wgmma<typename Tall::Element, typename Wide::Element>(sums, tall + chunk, wide + chunk,
                                                            adding || chunk);
    }
    commit_wgmmas();
  }
};
