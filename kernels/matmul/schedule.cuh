// Which tiles of the result a CTA computes, and which of their steps along K.
//
// A job is what one cluster takes at a time: one tile or, with multicast, two neighbours. Two tiles side by
// side have the same rows of a, and two above one another have the same rows of b. Each of their two CTAs
// loads half of those rows for both. With split-K, several CTAs of the cluster also divide each tile's steps.
//
// Jobs are numbered batch by batch. A batch is divided into bands of rows, and within a band the jobs go down
// each column in turn. The jobs that run at one time then read fewer rows of a and b than whole columns
// would.
//
// With counts, a batch is an expert. Only its live rows have tiles, and they begin at its first row.
#pragma once
#include "common/mask.cuh"

// A tile begins at this row and column. Any rows of it from `end_row` on lie beyond the array or the expert.
struct Tile {
  int batch, row, col, end_row;
};

// These ranges do not include their `end`.
struct RowRange {
  u32 first, end;
};

struct StepRange {
  int first, end;
};

// Lets each batch sum its own range of K of the same two operands, as the gradient of each expert's weights
// does. A range is made of whole steps, and is not empty.
template <class Config>
struct BatchRanges {
  const int* bounds;  // (batches, 2): where each range begins and ends, in columns

  DEVICE StepRange steps_of(int batch, StepRange) const {
    auto bound = [&](int i) { return int(read<u32>(bounds + 2 * batch + i) / Config::STEP_COLS); };
    return {bound(0), bound(1)};
  }
};

// Without ranges, every batch has the usual steps.
template <>
struct BatchRanges<void> {
  DEVICE StepRange steps_of(int, StepRange usual) const { return usual; }
};

template <int TILE_ROWS, int TILE_COLS, class Config>
struct Schedule {
  static constexpr bool HAS_COUNTS = USED<typename Config::Mask>;
  static constexpr bool GROUPED = Config::GROUPED;  // the counts are `group_sizes`, and not `masked_m`

  u32 batches, rows;
  u32 jobs_down, jobs_across;  // in a batch whose rows are all live
  u32 band_height;             // in jobs
  u32 multicast_ctas;          // 1 or 2
  u32 splits;                  // of K
  u32 steps;                   // in all of K
  bool multicast_a;            // a job's tiles lie side by side, and not above one another
  Mask<typename Config::Mask, GROUPED> mask;
  BatchRanges<typename Config::Ranges> ranges;
  const int* first_row;  // where the grouped experts begin, on a device that has a shard of them; or null

  // A CTA's rank in its cluster is made of its split and its place among the multicast CTAs.
  DEVICE u32 cluster_size() const { return multicast_ctas * splits; }
  DEVICE u32 multicast_index() const { return blockIdx.x & (multicast_ctas - 1); }
  DEVICE u32 split() const { return blockIdx.x % cluster_size() / multicast_ctas; }
  DEVICE u32 rank_of(u32 split, u32 multicast_index) const {
    return split * multicast_ctas + multicast_index;
  }

  DEVICE StepRange steps_of_split() const {
    return {int(steps * split() / splits), int(steps * (split() + 1) / splits)};
  }

  // The clusters take the jobs round robin.
  DEVICE u32 first_job() const { return blockIdx.x / cluster_size(); }
  DEVICE u32 clusters() const { return gridDim.x / cluster_size(); }

  // Calls `work(tile)` for each of this CTA's tiles, and returns the rows that the whole grid's tiles cover.
  // With counts, the whole warp must call this.
  DEVICE RowRange each_tile(auto work) const {
    if constexpr (HAS_COUNTS) {
      return each_live_tile(first_job(), clusters(), work);
    } else {
      // The first tile is found outside the loop, so that the compiler can reuse one that was found for a
      // prefetch, while the previous kernel was still running.
      u32 job = first_job();
      Tile tile = tile_of(job);
      while (job < batches * jobs_down * jobs_across) {
        work(tile);
        job += clusters();
        tile = tile_of(job);
      }
      return {0, rows};
    }
  }

  // The same with counts, for one job. If there are not so many, `found` stays as it is.
  DEVICE RowRange find_live_tile(u32 job, Tile& found) const {
    constexpr u32 BEYOND_ALL_JOBS = 1u << 31;
    return each_live_tile(job, BEYOND_ALL_JOBS, [&](Tile tile) { found = tile; });
  }

  // Takes the tile of this job among the live ones, and that of every `stride`th job after it.
  DEVICE RowRange each_live_tile(u32 first, u32 stride, auto work) const {
    u32 top = first_row ? read<int>(first_row) : 0;
    // A job is one tile high, unless b is multicast to two tiles above one another.
    auto jobs_down_for = [&](u32 live_rows) {
      return multicast_a || multicast_ctas == 1 ? (live_rows + TILE_ROWS - 1) / TILE_ROWS
                                                : (live_rows + 2 * TILE_ROWS - 1) / (2 * TILE_ROWS);
    };
    auto jobs_in_batch = [&](u32 live_rows) { return jobs_down_for(live_rows) * jobs_across; };
    auto do_job = [&](LiveRows live, u32 job) { work(tile_in_batch(live, job, jobs_down_for(live.rows))); };
    u32 end = mask.each_job({batches, rows}, first, stride, jobs_in_batch, do_job, top);
    return {top, GROUPED ? end : rows};
  }

  // Finds this CTA's tile of a job, where there are no counts.
  DEVICE Tile tile_of(u32 job) const {
    u32 batch_jobs = jobs_down * jobs_across;
    LiveRows all_rows = {job / batch_jobs, 0, rows};
    return tile_in_batch(all_rows, job % batch_jobs, jobs_down);
  }

  // Finds this CTA's tile of a job, in a batch that is `batch_height` jobs high. The last band may be short.
  DEVICE Tile tile_in_batch(LiveRows live, u32 job, u32 batch_height) const {
    u32 band_top = job / (band_height * jobs_across) * band_height;
    u32 height = smaller(band_height, batch_height - band_top);
    u32 job_in_band = job - band_top * jobs_across;
    u32 down = band_top + job_in_band % height;
    u32 across = job_in_band / height;

    // So far these count jobs, and from here on tiles.
    if (multicast_a) across = across * multicast_ctas + multicast_index();
    if (!multicast_a) down = down * multicast_ctas + multicast_index();
    return {int(live.batch), int(live.first + down * TILE_ROWS), int(across) * TILE_COLS,
            int(live.first + live.rows)};
  }
};
