// Batches of which only the first rows are live, by counts that lie on the device.
#pragma once
#include "common/memory.cuh"

// Sums `value` over this lane and the lanes before it. The sum saturates at `most`, which is at most 2^31 if
// it is given.
DEVICE u32 inclusive_scan(u32 value, u32 most = ~0u) {
  UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    u32 before = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value = smaller(value + before, most);
  }
  return value;
}

// One batch has so many live `rows`, from its `first` on.
struct LiveRows {
  i64 batch;
  u32 first, rows;
};

// Usually each batch has its own matrix, whose live rows come first. GROUPED batches share one matrix: each
// begins where the one before it ends, and none goes beyond the last row.
template <class Config, bool GROUPED = false>
struct Mask {
  PerBatch<typename Config::Count> counts;

  DEVICE bool is_live(Coord at) const { return at.row < counts[at.batch]; }

  // A batch's count, clipped to the array. A batch beyond the last has no rows.
  DEVICE u32 rows(Shape whole, i64 batch) const {
    return batch < whole.batches ? larger(smaller<i64>(counts[batch], whole.rows), 0ll) : 0;
  }

  // The shape of the array, if every batch had this one's live rows.
  DEVICE Shape shape(Shape whole, i64 batch) const { return {whole.batches, rows(whole, batch), whole.cols}; }

  // Lets a persistent grid take the live work round robin, however unevenly it lies over the batches.
  //
  // A batch with so many live rows has `jobs_for(rows)` jobs, and the jobs of all batches are numbered in
  // order. The whole warp must call this. It takes number `job` and every `stride`th after it, and for each
  // it calls `work(live_rows, job_in_batch)`. GROUPED batches begin at `next_row`, and the row after them is
  // returned.
  //
  // Each warp scans the counts for itself, with a batch to a lane. That needs no barrier and no earlier
  // launch.
  DEVICE u32 each_job(Shape whole, u32 job, u32 stride, auto jobs_for, auto work, u32 next_row = 0) const {
    int lane = threadIdx.x % 32;
    u32 next_count = rows(whole, lane);  // loaded one round ahead
    for (i64 first_batch = 0; first_batch < whole.batches; first_batch += 32) {
      u32 live_rows = next_count;
      u32 first_row = 0;
      next_count = rows(whole, first_batch + 32 + lane);
      if constexpr (GROUPED) {
        u32 end_row = smaller<u32>(next_row + inclusive_scan(live_rows, whole.rows), whole.rows);
        first_row = __shfl_up_sync(~0u, end_row, 1);
        if (lane == 0) first_row = next_row;
        live_rows = end_row - first_row;
        next_row = __shfl_sync(~0u, end_row, 31);
      }

      // Within a round, jobs are numbered from the first of these 32 batches.
      u32 jobs = first_batch + lane < whole.batches ? jobs_for(live_rows) : 0;
      u32 end_job = inclusive_scan(jobs);
      u32 round_jobs = __shfl_sync(~0u, end_job, 31);
      for (; job < round_jobs; job += stride) {
        int owner = __popc(__ballot_sync(~0u, end_job <= job));  // the lane whose batch has this job
        auto from_owner = [&](u32 value) { return __shfl_sync(~0u, value, owner); };
        LiveRows live = {first_batch + owner, GROUPED ? from_owner(first_row) : 0, from_owner(live_rows)};
        u32 job_in_batch = job - from_owner(end_job - jobs);
        work(live, job_in_batch);
      }
      job -= round_jobs;
    }
    return next_row;
  }

  // Finds the GROUPED batch that has a row, or gives one with no rows. The batches begin at row `top`, and
  // their clipped counts must add up to less than 2^32.
  //
  // The whole warp must call this. A lane takes LANE_BATCHES consecutive counts, so one scan is enough.
  template <int LANE_BATCHES>
  DEVICE LiveRows group_of(Shape whole, u32 row, u32 top) const {
    u32 batch = threadIdx.x % 32 * LANE_BATCHES;
    u32 sizes[LANE_BATCHES], lane_rows = 0;
    UNROLL
    for (int i = 0; i < LANE_BATCHES; i++) lane_rows += sizes[i] = rows(whole, batch + i);
    u32 end = top + inclusive_scan(lane_rows);
    u32 owner = __popc(__ballot_sync(~0u, end <= row));

    // Each lane goes on to the first of its batches that ends beyond the row. Only the owner's result is
    // used.
    u32 first = end - lane_rows, size = sizes[0];
    UNROLL
    for (int i = 1; i < LANE_BATCHES; i++) {
      if (first + size > row) break;
      batch++;
      first += size;
      size = sizes[i];
    }
    if (row < top || owner == 32) return {};
    auto from_owner = [&](u32 value) { return __shfl_sync(~0u, value, owner); };
    first = from_owner(first);
    return {from_owner(batch), first, smaller<u32>(from_owner(size), whole.rows - first)};
  }
};

// Without counts, every row is live.
template <bool GROUPED>
struct Mask<void, GROUPED> {
  DEVICE bool is_live(Coord) const { return true; }
  DEVICE Shape shape(Shape whole, i64) const { return whole; }
};
