// Batches of which only the first rows are live.
#pragma once
#include "common/memory.cuh"

// The sum over this lane and those before it. It stops at `most`, which is at most 2^31.
DEVICE u32 running_total(u32 value, u32 most = ~0u) {
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    u32 before = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value = smaller(value + before, most);
  }
  return value;
}

// Of one batch.
struct LiveRows {
  i64 batch;
  u32 first, rows;
};

// PACKED batches follow one another in the rows of one array, and end where it does.
template <class Config>
struct Mask {
  PerBatch<typename Config::Count> counts;

  DEVICE bool is_live(Coord at) const { return at.row < counts[at.batch]; }

  DEVICE u32 rows(Shape whole, i64 batch) const {
    return batch < whole.batches ? larger(smaller<i64>(counts[batch], whole.rows), 0ll) : 0;
  }

  // The array as one batch sees it.
  DEVICE Shape shape(Shape whole, i64 batch) const { return {whole.batches, rows(whole, batch), whole.cols}; }

  // A persistent grid takes the live work round robin, however unevenly it lies over the batches. A batch has
  // `jobs_for(rows)` jobs, and `work(live_rows, job)` does one. The whole warp must call this, and takes
  // `job` and every `stride`th after it. Packed batches begin at row `top`, and where they end is returned.
  //
  // Each warp sums the jobs for itself, 32 batches at a time, which needs no barrier and no launch before.
  DEVICE u32 each_job(Shape whole, u32 job, u32 stride, auto jobs_for, auto work, u32 top = 0) const {
    int lane = threadIdx.x % 32;
    u32 next = rows(whole, lane);
    for (i64 first = 0; first < whole.batches; first += 32) {
      u32 live = next, start = 0;
      next = rows(whole, first + 32 + lane);
      if constexpr (Config::PACKED) {
        u32 bottom = smaller<u32>(top + running_total(live, whole.rows), whole.rows);
        start = __shfl_up_sync(~0u, bottom, 1);
        if (lane == 0) start = top;
        live = bottom - start, top = __shfl_sync(~0u, bottom, 31);
      }
      u32 jobs = first + lane < whole.batches ? jobs_for(live) : 0;
      u32 end = running_total(jobs), total = __shfl_sync(~0u, end, 31);
      for (; job < total; job += stride) {
        int owner = __popc(__ballot_sync(~0u, end <= job));
        auto owners = [&](u32 value) { return __shfl_sync(~0u, value, owner); };
        work(LiveRows{first + owner, Config::PACKED ? owners(start) : 0, owners(live)},
             job - owners(end - jobs));
      }
      job -= total;
    }
    return top;
  }
};

template <>
struct Mask<void> {
  DEVICE bool is_live(Coord) const { return true; }
  DEVICE Shape shape(Shape whole, i64) const { return whole; }
};
