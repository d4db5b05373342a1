// Divides the live keys of a whole batch evenly among a fixed number of parts, each of which is some CTAs.
//
// Work is counted in rounds, in each of which a CTA's warps take one tile of keys each. The sequences lie end
// to end, with a few idle rounds in front of each that stand for the cost of starting one. Each part takes an
// equal share of that line, and so has a split of every sequence that its share meets.
//
// A split leaves a Partial for each query. Those of part p and sequence s have the number p + s, which no
// other split has. merge_splits.cu then adds them up.
#pragma once
#include "attention/partial.cuh"
#include "attention/sequences.cuh"
#include "common/mask.cuh"

struct Split {
  int sequence, length;
  KeyRange keys;
  bool is_first, is_last;  // of its sequence
};

// The first and the last part that has a split of a sequence.
struct PartRange {
  int first, last;
};

template <class Config>
struct Splits {
  using Partial = ::Partial<Config::WIDTH>;

  static_assert(Partial::GLOBAL_FLOATS == Config::PARTIAL_FLOATS);

  float* partials;  // (splits, queries of a sequence, a Partial's floats)
  PartRange* part_ranges;
  int queries;
  FastDivmod parts;
  int log2_round_keys, starting_rounds;

  DEVICE void leave(const Partial& partial, int part, Split split, int query) const {
    partial.to_global(partials + (i64(part + split.sequence) * queries + query) * Partial::GLOBAL_FLOATS);
    if (query == 0 && threadIdx.x % 32 == 0) {
      if (split.is_first) write(&part_ranges[split.sequence].first, part);
      if (split.is_last) write(&part_ranges[split.sequence].last, part);
    }
  }

  // Even a sequence with no keys has a round, since its zeros must be written.
  DEVICE int cost_of(KeyRange keys) const {
    return starting_rounds + (larger(keys.size() - 1, 0) >> log2_round_keys) + 1;
  }

  // Calls `work` for each split of a part. Every warp works them out for itself, and
  // so waits for no other.
  DEVICE void each_split(const auto& sequences, int part, auto work) const {
    int lane = threadIdx.x % 32;
    auto cost = [&](int sequence) {
      return sequence < sequences.count ? cost_of(sequences.seen(sequences.length(sequence))) : 0;
    };
    u32 lane_cost = 0;
    for (int sequence = lane; sequence < sequences.count; sequence += 32) lane_cost += cost(sequence);
    u32 total_cost = __shfl_sync(~0u, inclusive_scan(lane_cost), 31);
    u32 share = total_cost + parts.value - 1;
    parts.divmod(share);  // which rounds up

    // Skip the sequences that end before this part's share begins. `start` is counted from that beginning.
    int sequence = 0, start = -part * int(share);
    for (int skipped = 32; skipped == 32 && sequence < sequences.count; sequence += skipped) {
      int end = start + inclusive_scan(cost(sequence + lane));
      skipped = __popc(__ballot_sync(~0u, end <= 0));
      if (skipped) start = __shfl_sync(~0u, end, skipped - 1);
    }

    ROLLED
    for (; sequence < sequences.count && start + starting_rounds < int(share); sequence++) {
      int length = sequences.warp_length(sequence);
      KeyRange seen = sequences.seen(length);
      int keys_start = start + starting_rounds;
      start += cost_of(seen);
      auto key_at = [&](int round) { return seen.first + ((round - keys_start) << log2_round_keys); };
      KeyRange keys = seen.within({key_at(larger(keys_start, 0)), key_at(smaller<int>(start, share))});
      work(Split{sequence, length, keys, keys_start >= 0, start <= int(share)});
    }
  }
};

template <>
struct Splits<void> {};
