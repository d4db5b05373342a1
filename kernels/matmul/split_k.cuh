// Split-K within a cluster: adds up the accumulators of the CTAs that divide a tile's steps.
//
// Each consumer warp's part of the tile has an owner among those CTAs, and the warps' owners take turns. The
// same warp of every other CTA sends its accumulators to a slot in the owner's shared memory.
#pragma once
#include "common/ptx_async.cuh"
#include "matmul/accumulator.cuh"

// A lane has COUNT accumulators.
template <int COUNT>
struct SplitKReduction {
  // A CTA owns up to ceil(8 / splits) warps' parts, and needs `splits - 1` slots for each. This is enough for
  // 2, 3, 4 or 8 splits.
  static constexpr int SLOTS = 7;
  using Slot = Vector<4>[COUNT / 4][32];

  Slot slots[SLOTS];

  // Returns whether this CTA is the warp's owner, whose accumulators then hold the totals. They are added in
  // a fixed order, so that results can be reproduced.
  template <class Accumulator>
  DEVICE bool reduce(Accumulator (&accumulators)[COUNT], Mbarrier& landed, const auto& schedule, u32 warp) {
    u32 lane = threadIdx.x % 32;
    u32 split = schedule.split();
    u32 senders = schedule.splits - 1;
    u32 owner = warp % schedule.splits;
    u32 first_slot = warp / schedule.splits * senders;

    if (split != owner) {
      Slot& slot = slots[first_slot + split - (split > owner)];  // the owner needs none
      UNROLL
      for (int i = 0; i < COUNT; i += 4) {
        Vector<4> vector;
        UNROLL
        for (int j = 0; j < 4; j++) vector.words[j] = bit_cast<u32>(accumulators[i + swap_pairs(j)]);
        store_to_cta(&slot[i / 4][lane], vector, landed, schedule.rank_of(owner, schedule.multicast_index()));
      }
      return false;
    }

    if (lane == 0) landed.arrive_expecting(senders * sizeof(Slot));
    landed.await(0);
    ROLLED
    for (u32 sender = 0; sender < senders; sender++) {
      UNROLL
      for (int i = 0; i < COUNT; i += 4) {
        Vector<4> vector = read_shared(&slots[first_slot + sender][i / 4][lane]);
        UNROLL
        for (int j = 0; j < 4; j++) {
          accumulators[i + j] = add(accumulators[i + j], bit_cast<Accumulator>(vector.words[swap_pairs(j)]));
        }
      }
    }
    return true;
  }

  // A vector's words must lie in consecutive registers, so their order here decides the accumulators'
  // registers in the mainloop too. With neighbours swapped, promotion finds an accumulator and its partial
  // sum in different register banks.
  static DEVICE int swap_pairs(int word) { return word ^ 1; }
};
