// A warpgroup's sums over a tile's steps, by wgmma: 64 rows of the tall operand by all of the wide one.
#pragma once
#include "common/ptx_mma.cuh"
#include "matmul/ring.cuh"
#include "matmul/scale_table.cuh"

template <class Tall, class Wide, bool EXACT>
struct Mainloop {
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

  int warp, first_step, end_step;
  u32 sharers, first_sharer;

  DEVICE void sum(Sum (&sums)[SUMS], auto& panels, auto& tables) const {
    if constexpr (Summing::PROMOTED) {
      sum_promoting(sums, panels, tables);
    } else {
      sum_in_place(sums, panels);
    }
  }

  // While this warpgroup promotes, the other multiplies.
  DEVICE void sum_promoting(Sum (&sums)[SUMS], auto& panels, auto& tables) const {
    Ahead ahead = {};
    for (int start = first_step & -TABLE_STEPS; start < end_step; start += TABLE_STEPS) {
      const Tables& scales = Summing::INNER ? tables.await_full() : *tables.stages;
      int first = larger(first_step - start, 0), end = smaller(end_step - start, TABLE_STEPS);
      load_scales(ahead, scales, first);
      if (Wide::ROWS >= 192 && end - first == TABLE_STEPS) {  // worth 2%, and a second or two of compiling
        UNROLL
        for (int step = 0; step < TABLE_STEPS; step++) promote_step(sums, panels, scales, step, ahead);
      } else {
        ROLLED
        for (int step = first; step < end; step++) promote_step(sums, panels, scales, step, ahead);
      }
      if constexpr (Summing::INNER) tables.leave(tables.empty());
    }
  }

  DEVICE void load_scales(Ahead& ahead, const Tables& scales, int step) const {
    scales.tall.load(ahead.tall, step, 16 * warp);
    UNROLL
    for (int s = 0; s < SLICES && Wide::UNIFORM; s++) scales.wide.load(ahead.wide[s], step, s * SLICE);
  }

  DEVICE void promote_step(Sum (&sums)[SUMS], auto& ring, const Tables& scales, int step,
                           Ahead& ahead) const {
    constexpr int EARLY =
        Wide::ROWS <= 160 ? SLICE : 32;  // the wide rows whose scales have registers so soon
    auto [tall, wide, landed] = ahead;
    if (!landed) ring.await_full();
    auto stage = ring;
    ring.advance();
    UNROLL
    for (int s = 0; s < SLICES; s++) {
      typename Summing::Part parts[SLICE / 2];
      pin(parts);
      start(parts, stage, s * SLICE, false);
      if constexpr (!Wide::UNIFORM) scales.wide.template load<0, EARLY>(wide[s], step, s * SLICE);
      if (s == SLICES - 1)
        load_scales(ahead, scales, (step + 1) % TABLE_STEPS), ahead.landed = ring.is_full();
      await_wgmmas<0>();
      pin(parts);
      if (s == SLICES - 1) release(stage.empty());
      if constexpr (!Wide::UNIFORM) scales.wide.template load<EARLY, SLICE>(wide[s], step, s * SLICE);
      promote(sums + s * SLICE / 2, parts, tall, wide[s]);
    }
  }

  // One step is always in flight, so a stage is released a step late.
  DEVICE void sum_in_place(Sum (&sums)[SUMS], auto& ring) const {
    Mbarrier* previous = nullptr;
    pin(sums);
    ROLLED
    for (int step = first_step; step < end_step; step++, ring.advance()) {
      ring.await_full();
      start(sums, ring, 0, true);
      await_wgmmas<1>();
      if (step > first_step) release(*previous);
      previous = &ring.empty();
    }
    await_wgmmas<0>();
    pin(sums);
    release(*previous);
  }

  // One step, with the wide rows from `top` on.
  template <class Part, int N>
  DEVICE void start(Part (&sums)[N], const auto& stage, int top, bool adding) const {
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

  // Every sharer waits for this warp before it refills the stage.
  DEVICE void release(Mbarrier& empty) const {
    if (threadIdx.x % 32 < sharers) empty.arrive_in_cta(first_sharer + threadIdx.x % 32);
  }
};
