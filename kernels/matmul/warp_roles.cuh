// What the parts of Hopper's kernel agree on: the roles of its warps, and what they know of their CTA's work.
#pragma once
#include "common/ptx_async.cuh"
#include "matmul/schedule.cuh"

// Two warpgroups of consumers come first. The third warpgroup has the producers: one warp that loads panels
// by TMA, and then those that load scales.
constexpr int CONSUMER_WARPS = 8;
constexpr int TMA_WARP = CONSUMER_WARPS;
constexpr int SCALE_WARPS = 3;
constexpr int CONSUMER_THREADS = 32 * CONSUMER_WARPS;
constexpr int SCALE_THREADS = 32 * SCALE_WARPS;
constexpr int WARPGROUP_ROWS = 64;  // of the lhs, in one wgmma

// The depths of a mainloop's pipelines. Those of panels get what shared memory has room for, up to this.
constexpr int MOST_PANEL_STAGES = 8;
constexpr int TABLE_STAGES = 2;

// The CTAs that multicast to one another, this one among them. They have consecutive ranks in the cluster.
struct Multicast {
  int ctas;
  u32 first_rank;

  // The mask of their ranks for TMA, or 0 if this CTA is alone.
  DEVICE u16 mask() const { return ctas > 1 ? ((1 << ctas) - 1) << first_rank : 0; }

  // A consumer warp is done with a stage. Each of the CTAs writes to that stage, so each must be told.
  DEVICE void release(Mbarrier& empty) const {
    u32 lane = threadIdx.x % 32;
    if (lane < ctas) empty.arrive_in_cta(first_rank + lane);
  }
};

// This CTA's part in each of its tiles.
struct CtaWork {
  StepRange steps;
  Multicast multicast;
  bool has_last_step;  // of the rows, which may end before that step does
};
