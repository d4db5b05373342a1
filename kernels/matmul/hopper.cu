// out = a @ b.T on Hopper, by TMA and wgmma.
//
// Layout: a is (batch, M, K) and b is (batch, N, K), in rows that are aligned to 16 bytes. A CTA sums tiles
// of A::ROWS x B::ROWS, in steps of 128 bytes. A tile has 128 rows of its tall operand, 16 to a warp, and 16
// to 256 of its wide one. The tall one is a, unless M is small (SWAPPED).
//
// Three rings join its warps:
//   warp 8       has the copy engine fill the ring of panels
//   warps 9-11   fill the rings of inner scales and of epilogues
//   warps 0-7    are two warpgroups, which multiply and store
//
// A CTA goes from tile to tile, unless its cluster divides one tile's steps. schedule.cuh deals them.
#include "matmul/mainloop.cuh"
#include "matmul/splits.cuh"
#include "matmul/staging.cuh"

template <class Config>
struct Hopper {
  using A = Operand<typename Config::A>;
  using B = Operand<typename Config::B>;
  using Out = Output<typename Config::Out>;
  static constexpr bool SWAPPED = Config::SWAPPED;
  using Tall = Either<SWAPPED, B, A>;
  using Wide = Either<SWAPPED, A, B>;
  using Mainloop = ::Mainloop<Tall, Wide, Config::EXACT>;
  using Panels = Mainloop::Panels;
  using Tables = Mainloop::Tables;
  using Epilogue = ::Epilogue<A, B, USED<typename Config::Bias>>;
  // A whole strip leaves at once, unless the widest tile needs that room for a fourth stage or for scales.
  static constexpr bool CROWDED = Wide::ROWS == 256 && (!Mainloop::Summing::PROMOTED || !Wide::UNIFORM);
  using Staging = ::Staging<Out, Wide::ROWS, SWAPPED, !Out::MAPPED ? 1 : CROWDED ? 2 : Wide::ROWS / 64>;

  static constexpr int MULTIPLIERS = 8, SCALE_FETCHERS = 3;  // warps
  static constexpr int PREFETCHED = 2;                       // steps of b, while the previous kernel ends
  static constexpr int FEW_REGISTERS = 40, MANY_REGISTERS = Config::MIN_CTAS == 1 ? 232 : 96;
  static_assert(Config::THREADS == 32 * (MULTIPLIERS + 1 + SCALE_FETCHERS) && Tall::ROWS == 16 * MULTIPLIERS);

  // The panels get what the rest leaves.
  static constexpr int REST = MULTIPLIERS * sizeof(Staging) + 2 * sizeof(Tables) + sizeof(Epilogue) + 256;
  static constexpr int STAGES = smaller<int>((Config::SHARED_BYTES - REST) / sizeof(Panels), 8);

  struct Shared {
    union {
      Panels panels[STAGES];
      SplitSums<Wide::ROWS / 2> split_sums;
    };
    Staging staging[MULTIPLIERS];
    Tables tables[2];
    Epilogue epilogue[1];
    RingBarriers<STAGES> panel_barriers;
    RingBarriers<2> table_barriers;
    RingBarriers<1> epilogue_barriers;
    Mbarrier split_barriers[MULTIPLIERS];
  };
  static_assert(STAGES >= 3 && sizeof(Shared) <= Config::SHARED_BYTES);

  struct Rings {
    Ring<Panels, STAGES> panels;
    Ring<Tables, 2> tables;
    Ring<Epilogue, 1> epilogue;
  };

  A a;
  B b;
  Bias<typename Config::Bias> bias;
  Out out;
  Schedule<A::ROWS, B::ROWS> schedule;

  DEVICE void run() const {
    Shared& shared = *shared_memory<Shared>();
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that lanes agree
    if (warp == 0) prepare(a.map, a.data, shared.panels[0].tall.from_row(0));
    if (warp == 1) prepare(b.map, b.data, shared.panels[0].tall.from_row(1));
    if (warp == 2 && Out::MAPPED) prepare(out.map, out.data, shared.panels[0].tall.from_row(2));
    if (threadIdx.x == 32 * MULTIPLIERS) {
      shared.panel_barriers.init(1, MULTIPLIERS * schedule.sharers);
      shared.table_barriers.init(SCALE_FETCHERS, MULTIPLIERS);
      shared.epilogue_barriers.init(SCALE_FETCHERS, MULTIPLIERS);
      for (Mbarrier& barrier : shared.split_barriers) barrier.init(1);
      publish_barriers();
    }
    __syncthreads();
    if (schedule.sharers > 1) meet_cluster();

    Rings rings = {{shared.panels, shared.panel_barriers},
                   {shared.tables, shared.table_barriers},
                   {shared.epilogue, shared.epilogue_barriers}};
    if (warp >= MULTIPLIERS) {
      shrink_registers<FEW_REGISTERS>();
      if (warp > MULTIPLIERS) {
        fetch_scales(rings);
      } else if (is_elected()) {
        fetch_panels(rings.panels);
      }
    } else {
      grow_registers<MANY_REGISTERS>();
      multiply_tiles(shared, rings, warp);
    }
  }

  DEVICE void fetch_panels(auto& ring) const {
    Boxes a_boxes(a.map), b_boxes(b.map, schedule.down == 1);
    int first = schedule.first_step(), end = schedule.end_step();
    // Of the operand that they share, each sharer fetches its share of the rows for all of them.
    u16 ranks =
        schedule.sharers > 1 ? ((1 << schedule.sharers) - 1) << schedule.rank_of(schedule.split(), 0) : 0;
    u16 a_ranks = schedule.share_a ? ranks : 0, b_ranks = ranks - a_ranks;
    int a_top = a_ranks ? A::ROWS / schedule.sharers * schedule.sharer() : 0;
    int b_top = b_ranks ? B::ROWS / schedule.sharers * schedule.sharer() : 0;

    Tile tile = schedule[schedule.first_job()];
    ROLLED
    for (int step = first; step < smaller(first + PREFETCHED, end); step++) {
      b_boxes.prefetch({b.mapped(tile.batch), tile.col + b_top, step * STEP_BYTES});
    }
    await_previous_kernel(false);
    for (u32 job = schedule.first_job(); job < schedule.jobs; tile = schedule[job += schedule.stride()]) {
      ROLLED
      for (int byte = first * STEP_BYTES; byte < end * STEP_BYTES; byte += STEP_BYTES, ring.advance()) {
        Panels& panels = ring.await_empty();
        ring.full().arrive_expecting(sizeof(Panels));
        b_boxes.load(either<SWAPPED>(panels.tall, panels.wide).from_row(b_top),
                     {b.mapped(tile.batch), tile.col + b_top, byte}, ring.full(), b_ranks);
        a_boxes.load(either<SWAPPED>(panels.wide, panels.tall).from_row(a_top),
                     {a.mapped(tile.batch), tile.row + a_top, byte}, ring.full(), a_ranks);
      }
    }
    let_next_kernel_start();  // any sooner, and b would push what that one prefetches out of the cache
    // The other sharers arrive at this CTA's barriers, so it must outlive their last steps.
    for (int i = 0; i < STAGES && schedule.sharers > 1; i++, ring.advance()) ring.await_empty();
  }

  DEVICE void fetch_scales(Rings& rings) const {
    constexpr int THREADS = 32 * SCALE_FETCHERS;
    u32 thread = threadIdx.x - 32 * (MULTIPLIERS + 1);
    int first = schedule.first_step(), end = schedule.end_step();
    await_previous_kernel(false);
    for (u32 job = schedule.first_job(); job < schedule.jobs; job += schedule.stride()) {
      Tile tile = schedule[job];
      for (int step = first & -TABLE_STEPS; (A::INNER || B::INNER) && step < end; step += TABLE_STEPS) {
        Tables& tables = rings.tables.await_empty();
        either<SWAPPED>(tables.wide, tables.tall).fetch(a, tile.batch, tile.row, step, end, thread, THREADS);
        either<SWAPPED>(tables.tall, tables.wide).fetch(b, tile.batch, tile.col, step, end, thread, THREADS);
        rings.tables.full().expect_copies();
        rings.tables.leave(rings.tables.full());
      }
      if constexpr (!Epilogue::IS_EMPTY) {
        rings.epilogue.await_empty().fill(a, b, bias, tile, thread, THREADS);
        rings.epilogue.leave(rings.epilogue.full());
      }
    }
    commit_copies();
    await_copies<0>();
  }

  DEVICE void multiply_tiles(Shared& shared, Rings& rings, int warp) const {
    Mainloop mainloop = {warp, schedule.first_step(), schedule.end_step(), schedule.sharers,
                         schedule.rank_of(schedule.split(), 0)};
    Boxes boxes(Out::MAPPED ? out.map : a.map);
    await_previous_kernel(false);
    for (u32 job = schedule.first_job(); job < schedule.jobs; job += schedule.stride()) {
      typename Mainloop::Sum sums[Wide::ROWS / 2] = {};
      mainloop.sum(sums, rings.panels, rings.tables);
      if (schedule.splits > 1) {  // and so this is the only tile
        meet_cluster();           // every CTA is done with its panels
        if (!shared.split_sums.gather(sums, shared.split_barriers[warp], schedule, warp)) return;
      }
      if constexpr (!Epilogue::IS_EMPTY) rings.epilogue.await_full();
      shared.staging[warp].store(sums, 16 * warp, shared.epilogue[0], out, boxes, schedule[job], a.rows,
                                 b.rows);
      if constexpr (!Epilogue::IS_EMPTY) rings.epilogue.leave(rings.epilogue.empty());
    }
    if constexpr (Out::MAPPED) await_stores<0>();
  }
};
