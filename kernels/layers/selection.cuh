// Finds where the largest keys of a set end, with no sorting.
//
// A CTA counts the keys in a histogram, with a bin for each thread, and then goes on with the range of the
// bin in which the count is reached. That takes four rounds at most.
#pragma once
#include "common/mask.cuh"
#include "common/ptx.cuh"

// It lies in shared memory, and the whole CTA calls its functions.
template <u32 THREADS>
struct Selection {
  // The bin in which a count is reached, and how many of its keys that takes: 0 stands for all.
  struct alignas(8) Crossing {
    u32 bin, rest;
  };

  u32 bins[THREADS];
  u32 of_warps[32];
  Crossing crossing;

  // Gives a threshold that the `count` largest keys reach, and no others but those that tie with them.
  //
  // They must lie from `low` to `high`. `each(low, f)` calls `f` for this thread's share of the keys from
  // that one on, and maybe for others.
  DEVICE u32 threshold(u32 count, u32 low, u32 high, auto each) {
    while (count > 0 && low < high) {
      int shift = 0;
      while ((high - low) >> shift >= THREADS) shift++;
      write_shared(bins + threadIdx.x, 0u);
      __syncthreads();
      each(low, [&](u32 key) {
        if (key >= low && key <= high) add_to_shared(bins + ((high - key) >> shift), 1);
      });
      __syncthreads();
      auto [bin, rest] = find_crossing(count);
      count = rest;
      high -= bin << shift;
      low = high - smaller(high - low, (1u << shift) - 1);
    }
    return low;
  }

  DEVICE Crossing find_crossing(u32 count) {
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    u32 own = read_shared(bins + threadIdx.x), through_own = inclusive_scan(own);
    if (lane == 31) write_shared(of_warps + warp, through_own);
    __syncthreads();
    u32 of_warp = lane < THREADS / 32 ? read_shared(of_warps + lane) : 0;
    u32 before = __shfl_sync(~0u, inclusive_scan(of_warp) - of_warp, warp) + through_own - own;
    if (u32 rest = count - before; before < count && rest <= own)
      write_shared(&crossing, Crossing{threadIdx.x, rest < own ? rest : 0});
    __syncthreads();
    return read_shared(&crossing);
  }
};
