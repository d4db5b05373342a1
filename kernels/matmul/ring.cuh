// Hands stages of shared memory from the warps that fill them to the warps that use them, and back.
#pragma once
#include "common/ptx_async.cuh"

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

  DEVICE bool is_full() const { return full().has_ended(lap); }

  DEVICE void advance() {
    if (++index == STAGES) index = 0, lap ^= 1;
  }

  // For barriers that count warps: the whole warp is done with the stage.
  DEVICE void leave(Mbarrier& barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.arrive();
    advance();
  }
};
