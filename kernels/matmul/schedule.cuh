// Deals the result's tiles, and the steps of their sums, to CTAs.
#pragma once
#include "common/types.cuh"

// By its first element.
struct Tile {
  int batch, row, col;
};

// A cluster works on `sharers` tiles, which share their rows of a or else those of b.
// It divides the steps of each among `splits` CTAs.
template <int ROWS, int COLS>
struct Schedule {
  u32 jobs, down, across;  // clusters' worth of tiles: in all, and along each side of a batch
  u32 band;                // how far they go down before they go across
  u32 sharers, splits, steps;
  bool share_a;

  DEVICE u32 cluster_size() const { return sharers * splits; }
  DEVICE u32 sharer() const { return blockIdx.x & (sharers - 1); }
  DEVICE u32 split() const { return blockIdx.x % cluster_size() / sharers; }
  DEVICE u32 rank_of(u32 split, u32 sharer) const { return split * sharers + sharer; }
  DEVICE int first_step() const { return steps * split() / splits; }
  DEVICE int end_step() const { return steps * (split() + 1) / splits; }

  DEVICE u32 first_job() const { return blockIdx.x / cluster_size(); }
  DEVICE u32 stride() const { return gridDim.x / cluster_size(); }

  DEVICE Tile operator[](u32 job) const {
    u32 batch = job / (down * across), place = job % (down * across);
    u32 top = place / (band * across) * band, height = smaller(band, down - top);
    place -= top * across;
    u32 row = top + place % height, col = place / height;
    if (share_a) col = col * sharers + sharer();
    if (!share_a) row = row * sharers + sharer();
    return {int(batch), int(row) * ROWS, int(col) * COLS};
  }
};
