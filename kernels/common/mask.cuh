// Batches of which only the first rows are live.
#pragma once
#include "common/memory.cuh"

template <class Config>
struct Mask {
  PerBatch<typename Config::Count> counts;

  DEVICE bool is_live(Coord at) const { return at.row < counts[at.batch]; }

  DEVICE u32 rows(Shape whole, i64 batch) const {
    return batch < whole.batches ? larger(smaller<i64>(counts[batch], whole.rows), 0ll) : 0;
  }

  // The array as one batch sees it.
  DEVICE Shape shape(Shape whole, i64 batch) const { return {whole.batches, rows(whole, batch), whole.cols}; }

  // A persistent grid: its CTAs take the live work round robin, however unevenly it lies over the batches. A
  // batch has `jobs_for(rows)` jobs, and `work(batch, job, shape)` does one. The whole CTA must call this.
  //
  // Each warp sums the jobs for itself, 32 batches at a time, which needs no barrier and no launch before.
  DEVICE void each_job(Shape whole, auto jobs_for, auto work) const {
    int lane = threadIdx.x % 32;
    u32 job = blockIdx.x, next = rows(whole, lane);
    for (i64 first = 0; first < whole.batches; first += 32) {
      u32 live = next, jobs = first + lane < whole.batches ? jobs_for(live) : 0, end = jobs;
      next = rows(whole, first + 32 + lane);
      UNROLL
      for (int distance = 1; distance < 32; distance *= 2) {
        u32 before = __shfl_up_sync(~0u, end, distance);
        if (lane >= distance) end += before;
      }
      u32 total = __shfl_sync(~0u, end, 31);
      for (; job < total; job += gridDim.x) {
        int owner = __popc(__ballot_sync(~0u, end <= job));
        Shape shape = {whole.batches, __shfl_sync(~0u, live, owner), whole.cols};
        work(first + owner, job - __shfl_sync(~0u, end - jobs, owner), shape);
      }
      job -= total;
    }
  }
};

template <>
struct Mask<void> {
  DEVICE bool is_live(Coord) const { return true; }
  DEVICE Shape shape(Shape whole, i64) const { return whole; }
};
