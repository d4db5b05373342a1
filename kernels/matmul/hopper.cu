// out = a @ b.T on Hopper, by TMA and wgmma.
//
// Layout: a is (batch, M, K) and b is (batch, N, K), in rows that are aligned to 16 bytes. A CTA sums tiles
// of A::ROWS x B::ROWS, in steps of 128 bytes of b. A tile has 128 rows of its tall operand, 16 to a warp,
// and 16 to 256 of its wide one. The tall one is a, unless M is small or b is decoded (SWAPPED).
//
// Rings of stages in shared memory join its warps:
//   warps 0-7       multiply and store
//   warp 8          has the copy engine fetch panels, and deals experts' tiles
//   warps 9-11      fetch scales, and the bias
//
// What the stages hold, and how it is multiplied, is up to a Loop: direct_mainloop.cuh or
// decoding_mainloop.cuh. A CTA goes from tile to tile, unless its cluster divides one tile's steps.
// schedule.cuh deals them.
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
  using Schedule = ::Schedule<A::ROWS, B::ROWS, typename Config::Schedule>;
  using Dealer = ::Dealer<Schedule>;
  static constexpr bool SWAPPED = Config::SWAPPED, DECODED = Config::B::DECODED;
  static constexpr int TALL = SWAPPED ? B::ROWS : A::ROWS, WIDE = SWAPPED ? A::ROWS : B::ROWS;
  static_assert(Config::THREADS == 32 * (MULTIPLIERS + 1 + SCALE_FETCHERS) && TALL == 16 * MULTIPLIERS);
  static_assert(SWAPPED || !DECODED);

  static constexpr int PREFETCHED = 2;  // steps of b, while the previous kernel ends
  // The multipliers get the registers that the other warpgroup leaves.
  static constexpr int REGISTERS = 65536 / Config::MIN_CTAS / Config::THREADS / 8 * 8;
  static constexpr int FEW_REGISTERS = DECODED ? 64 : 40;
  static constexpr int MANY_REGISTERS = (REGISTERS + (REGISTERS - FEW_REGISTERS) / 2) / 8 * 8;

  // A whole strip leaves at once, unless the widest tile needs that room for a fourth stage or for scales.
  static DEVICE constexpr int staged_boxes() {
    if constexpr (Out::MAPPED) {
      bool crowded = WIDE == 256 && (!Summing<A, B, Config::EXACT>::PROMOTED || !B::UNIFORM);
      return crowded ? 2 : WIDE / 64;
    }
    return 1;
  }

  // The loop gets the shared memory that the rest leaves.
  using Staging = ::Staging<Out, WIDE, SWAPPED, Schedule::COUNTED, staged_boxes()>;
  static constexpr int BARRIER_BYTES = 400 + sizeof(Dealt);
  static constexpr int BYTES =
      (Config::SHARED_BYTES - MULTIPLIERS * sizeof(Staging) - sizeof(Epilogue) - BARRIER_BYTES) / 1024 * 1024;
  using Loop = Either<DECODED, DecodingLoop<A, B, Config::LAST_PANELS, BYTES>,
                      DirectLoop<A, B, SWAPPED, Config::EXACT, BYTES>>;

  struct Shared {
    union {
      Loop::Buffers buffers;
      SplitSums<WIDE / 2> split_sums;
    };
    Staging staging[MULTIPLIERS];
    Epilogue epilogue[1];
    Dealt dealt;
    Loop::Barriers barriers;
    RingBarriers<1> epilogue_barriers;
    Mbarrier split_barriers[MULTIPLIERS];
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  A a;
  B b;
  Bias<typename Config::Bias> bias;
  Out out;
  Schedule schedule;

  DEVICE void run() const {
    Shared& shared = *shared_memory<Shared>();
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that lanes agree
    void* draft = reinterpret_cast<TensorDescriptor*>(&shared.buffers) + warp;
    if (warp == 0) prepare_tensor_map(a.map, a.data, draft);
    if (warp == 1) prepare_tensor_map(b.map, b.data, draft);
    if (warp == 2 && Out::MAPPED) prepare_tensor_map(out.map, out.data, draft);
    if (threadIdx.x == 32 * MULTIPLIERS) {
      shared.barriers.init(schedule.sharers);
      shared.epilogue_barriers.init(32 * SCALE_FETCHERS, 32 * MULTIPLIERS);
      for (Mbarrier& barrier : shared.split_barriers) barrier.init(1);
      if constexpr (Schedule::COUNTED) shared.dealt.init();
      fence_barrier_init();
    }
    __syncthreads();
    if (schedule.sharers > 1) cluster_sync();

    auto [first, end] = schedule.own_steps();
    Share share = {first, end, schedule.sharers, schedule.rank_of(schedule.split(), 0),
                   end == schedule.steps};
    Loop loop(share, shared.buffers, shared.barriers);
    Ring<Epilogue, 1> epilogues(shared.epilogue, shared.epilogue_barriers);
    Dealer dealer(schedule, shared.dealt);
    if (warp >= MULTIPLIERS) {
      shrink_registers<FEW_REGISTERS>();
      if (warp > MULTIPLIERS) {
        fetch_scales(dealer, loop, epilogues);
      } else {
        fetch_panels(dealer, loop);
      }
    } else {
      grow_registers<MANY_REGISTERS>();
      multiply_tiles(shared, dealer, loop, epilogues, warp);
    }
  }

  DEVICE void take_steps(Share& share, Tile tile) const {
    auto [first, end] = schedule.ranges.of(tile.batch, {share.first_step, share.end_step});
    share.first_step = first, share.end_step = end;
  }

  // Of a. Dead rows would cost as much as live ones, so an expert's come in boxes of a few. The rest of a
  // panel keeps what it held, which reaches only sums that are never stored.
  static DEVICE int fetched_rows(Tile tile) {
    constexpr int EACH = Config::LIVE_BOX;
    return Schedule::COUNTED ? (larger(smaller(tile.end - tile.row, A::ROWS), 0) + EACH - 1) / EACH * EACH
                             : A::ROWS;
  }

  DEVICE void fetch_panels(Dealer& dealer, Loop& loop) const {
    Tma a_boxes(a.map), b_boxes(b.map, schedule.down == 1);
    const int &first = loop.share.first_step, &end = loop.share.end_step, sharers = loop.share.sharers;
    // Of the operand that they share, each sharer fetches its share of the rows for all of them.
    u16 ranks = sharers > 1 ? ((1 << sharers) - 1) << loop.share.first_sharer : 0;
    u16 a_ranks = schedule.share_a ? ranks : 0, b_ranks = ranks - a_ranks;
    int a_share = a_ranks ? A::ROWS / sharers : A::ROWS, a_top = a_ranks ? a_share * schedule.sharer() : 0;
    int b_top = b_ranks ? B::ROWS / sharers * schedule.sharer() : 0;

    if (Tile tile = schedule[schedule.first_job()]; !Schedule::COUNTED && is_elected()) {
      ROLLED
      for (int step = first; step < smaller(first + PREFETCHED, end); step++) {
        b_boxes.prefetch({b.own(tile.batch), tile.col + b_top, step * STEP_BYTES});
      }
    }
    auto fetch_tile = [&](Tile tile) {
      take_steps(loop.share, tile);
      int a_batch = a.own(tile.batch), b_batch = b.own(tile.batch);
      int a_rows = fetched_rows(tile), a_end = smaller(a_top + a_share, a_rows);
      auto fetch_a = [&](auto& panel, int step, Mbarrier& landed) {
        auto fetch_box = [&](int top) {
          a_boxes.load(panel.from_row(top), {a_batch, tile.row + top, step * STEP_BYTES}, landed, a_ranks);
        };
        if constexpr (Schedule::COUNTED) {
          ROLLED
          for (int top = a_top; top < a_end; top += Config::LIVE_BOX) fetch_box(top);
        } else {
          fetch_box(a_top);
        }
      };
      auto fetch_b = [&](auto& panel, int step, Mbarrier& landed) {
        b_boxes.load(panel.from_row(b_top), {b_batch, tile.col + b_top, step * STEP_BYTES}, landed, b_ranks);
      };
      ROLLED
      for (int step = first; step < end; step++) loop.fetch_step(step, a_rows, fetch_a, fetch_b);
    };
    await_previous_kernel(false);
    auto prefetch_scales = [&](Tile tile) {
      if constexpr (DECODED) loop.prefetch_scales(b, tile);
    };
    dealer.deal(prefetch_scales, fetch_tile, [&] {
      let_next_kernel_start();  // any sooner, and b would push what that one prefetches out of the cache
      if (sharers > 1) loop.await_sharers();  // they arrive at this CTA's barriers, so it must outlive them
    });
  }

  DEVICE void fetch_scales(Dealer& dealer, Loop& loop, auto& epilogues) const {
    u32 thread = threadIdx.x - 32 * (MULTIPLIERS + 1);
    await_previous_kernel(false);
    dealer.each_tile([&](Tile tile) {
      take_steps(loop.share, tile);
      loop.fetch_scales(a, b, tile, thread);
      if constexpr (!Epilogue::IS_EMPTY) {
        epilogues.await_empty().fill(a, b, bias, tile, thread, 32 * SCALE_FETCHERS);
        epilogues.leave_by_lanes(epilogues.full());
      }
    });
    commit_copies();
    await_copies<0>();
  }

  DEVICE void multiply_tiles(Shared& shared, Dealer& dealer, Loop& loop, auto& epilogues, int warp) const {
    Tma boxes(Out::MAPPED ? out.map : a.map);
    await_previous_kernel(false);
    Rows covered = dealer.each_tile([&](Tile tile) {
      typename Loop::Sum sums[WIDE / 2] = {};
      take_steps(loop.share, tile);
      loop.sum(sums, warp);
      if (schedule.splits > 1) {  // and so this is the only tile
        cluster_sync();           // every CTA is done with its buffers
        if (!shared.split_sums.gather(sums, shared.split_barriers[warp], schedule, warp)) return;
      }
      if constexpr (!Epilogue::IS_EMPTY) epilogues.await_full();
      shared.staging[warp].store(sums, 16 * warp, shared.epilogue[0], out, boxes, tile, b.rows);
      if constexpr (!Epilogue::IS_EMPTY) epilogues.leave_by_lanes(epilogues.empty());
    });
    if constexpr (Schedule::COUNTED) out.zero_outside(covered, a.rows, b.rows, 32 * MULTIPLIERS);
    if constexpr (Out::MAPPED) await_tma_stores<0>();
  }
};
