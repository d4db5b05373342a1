// out = a @ b.T on Hopper, by TMA and wgmma.
//
// Layout: a is (batch, M, K) and b is (batch, N, K), in rows that are aligned to 16 bytes. A CTA computes
// tiles of A::TILE_ROWS x B::TILE_ROWS, and goes along K in steps of 128 bytes of b. One operand gives a tile
// 128 rows, 16 to each consumer warp: it is the lhs of the MMA. The other gives it 16 to 256, and is the rhs.
// The lhs is a, unless M is small or b must be decoded (SWAP_AB).
//
// The warps are specialized, and joined by pipelines in shared memory:
//   warps 0-7    consumers      multiply, and store the results
//   warp 8       TMA warp       loads panels of a and b, and finds the tiles of experts
//   warps 9-11   scale warps    load the scales and the bias
//
// A mainloop decides what the stages hold and how they are multiplied: direct_mainloop.cuh, or
// decoding_mainloop.cuh for weights that must be decoded. CTAs are persistent and go from tile to tile as
// schedule.cuh says, except with split-K, where each has one tile.
#include "matmul/decoding_mainloop.cuh"
#include "matmul/direct_mainloop.cuh"
#include "matmul/output_writer.cuh"
#include "matmul/split_k.cuh"
#include "matmul/tile_scheduler.cuh"

template <class Config>
struct Hopper {
  using A = Operand<typename Config::A>;
  using B = OperandOrWeights<typename Config::B>;
  using Out = Output<typename Config::Out>;
  using Epilogue = ::Epilogue<A, B, USED<typename Config::Bias>>;
  using Schedule = ::Schedule<A::TILE_ROWS, B::TILE_ROWS, typename Config::Schedule>;
  using TileScheduler = ::TileScheduler<Schedule>;

  static constexpr bool SWAP_AB = Config::SWAP_AB;
  static constexpr bool DECODED = Config::B::DECODED;
  static constexpr int LHS_ROWS = SWAP_AB ? B::TILE_ROWS : A::TILE_ROWS;
  static constexpr int RHS_ROWS = SWAP_AB ? A::TILE_ROWS : B::TILE_ROWS;
  static constexpr int ACCUMULATORS = RHS_ROWS / 2;  // in each lane
  static_assert(Config::THREADS == CONSUMER_THREADS + 32 + SCALE_THREADS);
  static_assert(LHS_ROWS == FRAGMENT_ROWS * CONSUMER_WARPS);
  static_assert(SWAP_AB || !DECODED, "only the lhs can come from registers");

  // The TMA warp brings so many steps of b into L2 while the previous kernel ends.
  static constexpr int PREFETCHED_STEPS = 2;

  // Every thread starts with an equal share of the registers. The producers' warpgroup then gives up what it
  // does not need, and the two consumer warpgroups divide that. A thread's registers come in multiples of 8.
  static constexpr int REGISTER_FILE = 64 * 1024;
  static constexpr int INITIAL_REGISTERS = REGISTER_FILE / Config::THREADS / 8 * 8;
  static constexpr int PRODUCER_REGISTERS = DECODED ? 64 : 40;
  static constexpr int CONSUMER_REGISTERS =
      (INITIAL_REGISTERS + (INITIAL_REGISTERS - PRODUCER_REGISTERS) / 2) / 8 * 8;

  // With TMA, a warp has buffers for all of its 16-bit results at once, which are 64 columns to a box. The
  // largest tile makes do with two buffers where it needs the room: for a fourth stage, or for a scale for
  // each row of b.
  static DEVICE constexpr int output_buffers() {
    if constexpr (Out::USES_TMA) {
      bool promotes = Accumulation<A, B, Config::FITS_INT32>::PROMOTES;
      bool needs_room = RHS_ROWS == 256 && (!promotes || !B::UNIFORM_SCALES);
      return needs_room ? 2 : RHS_ROWS / 64;
    }
    return 1;
  }
  using OutputWriter = ::OutputWriter<Out, RHS_ROWS, SWAP_AB, Schedule::HAS_COUNTS, output_buffers()>;

  // The mainloop gets the shared memory that the rest leaves. Its barriers depend on how many stages fit
  // there, so all barriers are counted by an upper bound.
  static constexpr int MOST_BARRIERS = 50;
  static constexpr int OTHER_BYTES = CONSUMER_WARPS * sizeof(OutputWriter) + sizeof(Epilogue) +
                                     sizeof(TileQueue) + MOST_BARRIERS * sizeof(Mbarrier);
  static constexpr int MAINLOOP_BYTES =
      (Config::SHARED_BYTES - OTHER_BYTES) / PANEL_ALIGNMENT * PANEL_ALIGNMENT;
  using Mainloop = Either<DECODED, DecodingMainloop<A, B, Config::LAST_STEP_PANELS, MAINLOOP_BYTES>,
                          DirectMainloop<A, B, SWAP_AB, Config::FITS_INT32, MAINLOOP_BYTES>>;
  using EpiloguePipeline = Pipeline<Epilogue, 1>;

  struct Shared {
    union {
      Mainloop::Stages stages;
      SplitKReduction<ACCUMULATORS> split_k;
    };
    OutputWriter writers[CONSUMER_WARPS];
    Epilogue epilogues[1];
    TileQueue tile_queue;
    Mainloop::Barriers mainloop_barriers;
    PipelineBarriers<1> epilogue_barriers;
    Mbarrier split_k_barriers[CONSUMER_WARPS];
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  A a;
  B b;
  Bias<typename Config::Bias> bias;
  Out out;
  Schedule schedule;

  DEVICE void run() const {
    Shared& shared = *shared_memory<Shared>();
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler that the lanes agree
    set_up(shared, warp);

    StepRange steps = schedule.steps_of_split();
    Multicast multicast = {int(schedule.multicast_ctas), schedule.rank_of(schedule.split(), 0)};
    bool has_last_step = steps.end == schedule.steps;
    Mainloop mainloop({steps, multicast, has_last_step}, shared.stages, shared.mainloop_barriers);
    EpiloguePipeline epilogues(shared.epilogues, shared.epilogue_barriers);
    TileScheduler scheduler(schedule, shared.tile_queue);

    if (warp >= CONSUMER_WARPS) {
      shrink_registers<PRODUCER_REGISTERS>();
      if (warp > TMA_WARP) {
        run_scale_warp(scheduler, mainloop, epilogues);
      } else {
        run_tma_warp(scheduler, mainloop);
      }
    } else {
      grow_registers<CONSUMER_REGISTERS>();
      run_consumer_warp(shared, scheduler, mainloop, epilogues, warp);
    }
  }

  // Prepares the tensor maps and the barriers, each in a different warp.
  DEVICE void set_up(Shared& shared, int warp) const {
    void* draft = reinterpret_cast<TensorDescriptor*>(&shared.stages) + warp;
    if (warp == 0) prepare_tensor_map(a.map, a.data, draft);
    if (warp == 1) prepare_tensor_map(b.map, b.data, draft);
    if (warp == 2 && Out::USES_TMA) prepare_tensor_map(out.map, out.data, draft);
    if (threadIdx.x == 32 * TMA_WARP) {
      shared.mainloop_barriers.init(schedule.multicast_ctas);
      shared.epilogue_barriers.init(SCALE_THREADS, CONSUMER_THREADS);
      for (Mbarrier& barrier : shared.split_k_barriers) barrier.init(1);
      if constexpr (Schedule::HAS_COUNTS) shared.tile_queue.init();
      fence_barrier_init();
    }
    __syncthreads();
    if (schedule.multicast_ctas > 1) cluster_sync();  // they use one another's barriers
  }

  // Where each batch sums its own range of K, a tile's steps depend on its batch.
  DEVICE void begin_tile(Mainloop& mainloop, Tile tile) const {
    mainloop.work.steps = schedule.ranges.steps_of(tile.batch, mainloop.work.steps);
  }

  // How many of a tile's rows of a are loaded. An expert's dead rows would cost as much as live ones, so it
  // is loaded in boxes of a few rows, as far as it is live. The rest of the panel keeps what it held, which
  // reaches only accumulators that are never stored.
  static DEVICE int a_rows_to_load(Tile tile) {
    if constexpr (Schedule::HAS_COUNTS) {
      constexpr int BOX_ROWS = Config::EXPERT_BOX_ROWS;
      int live_rows = larger(smaller(tile.end_row - tile.row, A::TILE_ROWS), 0);
      return (live_rows + BOX_ROWS - 1) / BOX_ROWS * BOX_ROWS;
    } else {
      return A::TILE_ROWS;
    }
  }

  DEVICE void run_tma_warp(TileScheduler& scheduler, Mainloop& mainloop) const {
    Tma a_tma(a.map);
    Tma b_tma(b.map, /*evict_first=*/schedule.jobs_down == 1);  // then no other job reads these rows of b
    const StepRange& steps = mainloop.work.steps;
    const Multicast multicast = mainloop.work.multicast;

    // Of the operand that is multicast, each CTA loads one slice of the tile's rows for all of them. Of the
    // other operand, its slice is all the rows.
    u16 mask = multicast.mask();
    u16 a_mask = schedule.multicast_a ? mask : 0;
    u16 b_mask = mask - a_mask;
    int a_slice_rows = a_mask ? A::TILE_ROWS / multicast.ctas : A::TILE_ROWS;
    int a_slice_top = a_mask ? a_slice_rows * schedule.multicast_index() : 0;
    int b_slice_top = b_mask ? B::TILE_ROWS / multicast.ctas * schedule.multicast_index() : 0;

    // With counts, the first tile is not known until the previous kernel has ended.
    Tile first_tile = schedule.tile_of(schedule.first_job());
    if (!Schedule::HAS_COUNTS && is_elected()) {
      ROLLED
      for (int step = steps.first; step < smaller(steps.first + PREFETCHED_STEPS, steps.end); step++) {
        b_tma.prefetch({b.own_batch(first_tile.batch), first_tile.col + b_slice_top, step * STEP_BYTES});
      }
    }

    auto prefetch_scales = [&](Tile tile) {
      if constexpr (DECODED) mainloop.prefetch_scales(b, tile);
    };

    auto load_tile = [&](Tile tile) {
      begin_tile(mainloop, tile);
      int a_batch = a.own_batch(tile.batch);
      int b_batch = b.own_batch(tile.batch);
      int a_rows = a_rows_to_load(tile);
      int a_slice_end = smaller(a_slice_top + a_slice_rows, a_rows);
      auto load_a = [&](auto& panel, int step, Mbarrier& landed) {
        auto load_box = [&](int top) {
          a_tma.load(panel.from_row(top), {a_batch, tile.row + top, step * STEP_BYTES}, landed, a_mask);
        };
        if constexpr (Schedule::HAS_COUNTS) {
          ROLLED
          for (int top = a_slice_top; top < a_slice_end; top += Config::EXPERT_BOX_ROWS) load_box(top);
        } else {
          load_box(a_slice_top);
        }
      };
      auto load_b = [&](auto& panel, int step, Mbarrier& landed) {
        b_tma.load(panel.from_row(b_slice_top), {b_batch, tile.col + b_slice_top, step * STEP_BYTES}, landed,
                   b_mask);
      };
      ROLLED
      for (int step = steps.first; step < steps.end; step++) mainloop.load_step(step, a_rows, load_a, load_b);
    };

    auto finish = [&] {
      // If the next kernel started any sooner, the rest of b would push what it prefetches out of L2.
      let_next_kernel_start();
      // The other CTA's consumers arrive at this CTA's barriers, so it must not exit before they have.
      if (multicast.ctas > 1) mainloop.drain_multicast_stages();
    };

    await_previous_kernel(/*let_next_start=*/false);
    scheduler.produce_tiles(prefetch_scales, load_tile, finish);
  }

  DEVICE void run_scale_warp(TileScheduler& scheduler, Mainloop& mainloop,
                             EpiloguePipeline& epilogues) const {
    u32 thread = threadIdx.x - 32 * (TMA_WARP + 1);
    await_previous_kernel(/*let_next_start=*/false);
    scheduler.each_tile([&](Tile tile) {
      begin_tile(mainloop, tile);
      mainloop.load_scales(a, b, tile, thread);
      if constexpr (!Epilogue::IS_EMPTY) {
        epilogues.await_empty().fill(a, b, bias, tile, thread, SCALE_THREADS);
        epilogues.commit();
      }
    });
    // A thread must not exit with copies in flight.
    commit_copies();
    await_copies<0>();
  }

  DEVICE void run_consumer_warp(Shared& shared, TileScheduler& scheduler, Mainloop& mainloop,
                                EpiloguePipeline& epilogues, int warp) const {
    Tma out_tma(Out::USES_TMA ? out.map : a.map);  // if the result has no map, this is never used
    await_previous_kernel(/*let_next_start=*/false);
    RowRange covered = scheduler.each_tile([&](Tile tile) {
      typename Mainloop::Accumulator accumulators[ACCUMULATORS] = {};
      begin_tile(mainloop, tile);
      mainloop.multiply_tile(accumulators, warp);

      if (schedule.splits > 1) {
        // This is the cluster's only job, so the reduction can have the stages once every CTA is done.
        cluster_sync();
        // Only the CTA that gets this warp's totals goes on.
        if (!shared.split_k.reduce(accumulators, shared.split_k_barriers[warp], schedule, warp)) return;
      }

      if constexpr (!Epilogue::IS_EMPTY) epilogues.await_full();
      shared.writers[warp].write(accumulators, FRAGMENT_ROWS * warp, shared.epilogues[0], out, out_tma, tile,
                                 b.rows);
      if constexpr (!Epilogue::IS_EMPTY) epilogues.release();
    });
    if constexpr (Schedule::HAS_COUNTS) out.zero_outside(covered, a.rows, b.rows, CONSUMER_THREADS);
    if constexpr (Out::USES_TMA) await_tma_stores<0>();  // shared memory must outlive the stores that read it
  }
};
