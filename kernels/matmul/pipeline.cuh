// Hands stages of shared memory from the warps that fill them to the warps that use them, and back.
#pragma once
#include "common/ptx_async.cuh"

constexpr int MULTIPLIERS = 8, SCALE_FETCHERS = 3;  // warps

// A CTA's share of each tile's steps, and the CTAs of its cluster that fill its stages too.
struct Share {
  int first_step, end_step;
  u32 sharers, first_sharer;
  bool is_last;  // its steps reach the rows' end

  // Every sharer waits for this warp before it refills the stage.
  DEVICE void release(Mbarrier& empty) const {
    if (threadIdx.x % 32 < sharers) empty.arrive_in_cta(first_sharer + threadIdx.x % 32);
  }
};

template <int STAGES>
struct RingBarriers {
  Mbarrier full[STAGES], empty[STAGES];

  DEVICE void init(u32 fillers, u32 users) {
    UNROLL
    for (int i = 0; i < STAGES; i++) full[i].init(fillers), empty[i].init(users);
  }
};

// One thread's place in a ring.
template <class Stage, int STAGES>
struct Ring {
  Stage* stages;
  RingBarriers<STAGES>* barriers;
  u32 index = 0, lap = 0;

  DEVICE Ring(Stage (&stages)[STAGES], RingBarriers<STAGES>& barriers)
      : stages(stages), barriers(&barriers) {}

  DEVICE Mbarrier& full() const { return barriers->full[index]; }
  DEVICE Mbarrier& empty() const { return barriers->empty[index]; }

  DEVICE Stage& await_empty() const { return empty().await(lap ^ 1), stages[index]; }
  DEVICE Stage& await_full() const { return full().await(lap), stages[index]; }

  DEVICE bool is_full() const { return full().has_completed(lap); }

  DEVICE void advance() {
    if (++index == STAGES) index = 0, lap ^= 1;
  }

  DEVICE void await_all_empty() {
    for (int i = 0; i < STAGES; i++, advance()) await_empty();
  }

  // For stages that threads fill. racecheck does not let one lane arrive for the others.
  DEVICE void leave_by_lanes(Mbarrier& barrier) {
    barrier.arrive();
    advance();
  }

  // For barriers that count warps: the whole warp is done with the stage.
  DEVICE void leave(Mbarrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.arrive();
    advance();
  }
};
