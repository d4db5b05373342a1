// Deals the result's tiles, and the steps of their sums, to CTAs.
#pragma once
#include "common/mask.cuh"

// By its first element. Its rows from `end` on lie beyond the array, or beyond their expert's.
struct Tile {
  int batch, row, col, end;
};

// Rows from `first` to `end`.
struct Rows {
  u32 first, end;
};

// The steps from `first` to `end`.
struct Steps {
  int first, end;
};

// Each batch sums its own range of the same operands, as the gradient of each expert's weights does.
template <class Config>
struct Ranges {
  const int* bounds;  // for each, where it begins and ends, in values. It has whole steps, and at least one

  DEVICE Steps of(int batch, Steps) const {
    auto step = [&](int side) { return int(read<u32>(bounds + 2 * batch + side) / Config::STEP_VALUES); };
    return {step(0), step(1)};
  }
};

template <>
struct Ranges<void> {
  DEVICE Steps of(int, Steps all) const { return all; }
};

// A cluster works on one or two tiles (`sharers`), which share their rows of a or else those of b.
// It divides the steps of each among `splits` CTAs.
//
// With Counts, a batch is an expert, and only its live rows have tiles. The first begins where they do.
template <int ROWS, int COLS, class Config>
struct Schedule {
  using Counts = Config::Mask;
  static constexpr bool COUNTED = USED<Counts>;

  u32 batches, rows;
  u32 down, across;  // clusters' worth of tiles along each side of a batch, if all its rows are live
  u32 band;          // how far they go down before they go across
  u32 sharers, splits, steps;
  bool share_a;
  Mask<Counts> mask;
  Ranges<typename Config::Ranges> ranges;
  const int* first_row;  // of packed experts, on a device that has only some

  DEVICE u32 cluster_size() const { return sharers * splits; }
  DEVICE u32 sharer() const { return blockIdx.x & (sharers - 1); }
  DEVICE u32 split() const { return blockIdx.x % cluster_size() / sharers; }
  DEVICE u32 rank_of(u32 split, u32 sharer) const { return split * sharers + sharer; }
  DEVICE Steps own_steps() const {
    return {int(steps * split() / splits), int(steps * (split() + 1) / splits)};
  }

  DEVICE u32 first_job() const { return blockIdx.x / cluster_size(); }
  DEVICE u32 stride() const { return gridDim.x / cluster_size(); }

  // Calls `f(tile)` for this CTA's, and returns the rows that any CTA's cover. Counts need the whole warp.
  DEVICE Rows each_tile(auto f) const {
    if constexpr (COUNTED) {
      u32 top = first_row ? read<int>(first_row) : 0;
      auto down_for = [&](u32 live) {
        return share_a || sharers == 1 ? (live + ROWS - 1) / ROWS : (live + 2 * ROWS - 1) / (2 * ROWS);
      };
      auto jobs_for = [&](u32 live) { return down_for(live) * across; };
      auto work = [&](LiveRows live, u32 job) { f(tile(live, job, down_for(live.rows))); };
      u32 end = mask.each_job({batches, rows}, first_job(), stride(), jobs_for, work, top);
      return {top, Counts::PACKED ? end : rows};
    } else {
      u32 job = first_job();  // whose tile may have been found before the previous kernel ended
      for (Tile tile = (*this)[job]; job < batches * down * across; tile = (*this)[job += stride()]) f(tile);
      return {0, rows};
    }
  }

  // If all rows are live.
  DEVICE Tile operator[](u32 job) const {
    return tile({job / (down * across), 0, rows}, job % (down * across), down);
  }

  DEVICE Tile tile(LiveRows live, u32 place, u32 down) const {
    u32 top = place / (band * across) * band, height = smaller(band, down - top);
    place -= top * across;
    u32 row = top + place % height, col = place / height;
    if (share_a) col = col * sharers + sharer();
    if (!share_a) row = row * sharers + sharer();
    return {int(live.batch), int(live.first + row * ROWS), int(col) * COLS, int(live.first + live.rows)};
  }
};
