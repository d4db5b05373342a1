// Adds up the sums of the CTAs that divide a tile's steps. Each warp's strip has an owner among them, whose
// shared memory the same warp of every other writes to.
#pragma once
#include "common/ptx_async.cuh"
#include "matmul/accumulator.cuh"

template <int SUMS>
struct SplitSums {
  static constexpr int SLOTS = 7;  // enough for 8 warps in up to 4 splits, or in 8

  Vector<4> slots[SLOTS][SUMS / 4][32];

  // Returns whether this warp owns its strip, and so has the totals. They are added in a fixed order.
  template <class Sum>
  DEVICE bool gather(Sum (&sums)[SUMS], Mbarrier& landed, const auto& schedule, u32 warp) {
    u32 lane = threadIdx.x % 32, split = schedule.split(), others = schedule.splits - 1;
    u32 owner = warp % schedule.splits, first = warp / schedule.splits * others;
    if (split != owner) {
      auto& slot = slots[first + split - (split > owner)];
      UNROLL
      for (int i = 0; i < SUMS; i += 4) {
        // A vector fixes its registers. Swapped in pairs, a sum lies in another bank than its part.
        Vector<4> four;
        UNROLL
        for (int j = 0; j < 4; j++) four.words[j] = bits_as<u32>(sums[i + (j ^ 1)]);
        store_to_cta(&slot[i / 4][lane], four, landed, schedule.rank_of(owner, schedule.sharer()));
      }
      return false;
    }
    if (lane == 0) landed.arrive_expecting(others * sizeof(slots[0]));
    landed.await(0);
    ROLLED
    for (u32 other = 0; other < others; other++) {
      UNROLL
      for (int i = 0; i < SUMS; i += 4) {
        Vector<4> four = read_shared(&slots[first + other][i / 4][lane]);
        UNROLL
        for (int j = 0; j < 4; j++) sums[i + j] = add(sums[i + j], bits_as<Sum>(four.words[j ^ 1]));
      }
    }
    return true;
  }

  template <class To, class From>
  static DEVICE To bits_as(From value) {
    return reinterpret_cast<To&>(value);
  }
};
