// The second kernel of sampling, which chooses the token and lengthens its sequence. See logits.cuh.
//
// Layout: a CTA takes a row. It finds a filter's threshold by histograms of ever narrower ranges of keys,
// with a bin for each thread. Their weights are integers, so the order in which they are added does not
// matter.
#include "common/mask.cuh"
#include "layers/logits.cuh"

template <class Config>
struct Draw {
  static constexpr u32 THREADS = Config::THREADS, WARPS = THREADS / 32;
  static constexpr int GROUPS_AT_ONCE = 4;       // that a warp has in flight
  static constexpr float WHOLE_MASS = 0x1p31f;   // as an integer weight
  static constexpr float WEIGHTLESS_DEPTH = 23;  // so many temperatures below the peak, a weight rounds to 0

  // The bin in which a sum reaches its target, and what is left of the target there.
  struct alignas(8) Crossing {
    u32 bin, rest;
  };

  struct Shared {
    u32 bins[THREADS];
    union {
      Bid bids[32];
      u32 words[32];
      float sums[32];
    } of_warps;
    Crossing crossing;
  };

  Logits<typename Config::Logits> logits;
  Reader<typename Config::TopK> top_k;
  Reader<typename Config::TopP> top_p;
  Writer<typename Config::Tokens> tokens;
  Writer<typename Config::Lengths> lengths;
  const Summary* summaries;
  u32 groups;

  static DEVICE Shared& shared() { return *shared_memory<Shared>(); }
  static DEVICE u32 row() { return blockIdx.x; }

  DEVICE void run() const {
    await_previous_kernel();
    u32 length = lengths.at(0, row());
    Draws draws = logits.draws(row(), length);
    int count = top_k.at(0, row());
    float share = top_p.at(0, row());
    Bid best = 0;
    u32 peak = 0;
    each_summary([&](Summary group) {
      best = larger(best, group.best());
      peak = larger(peak, group.peak());
    });

    bool keeps_count = count > 0 && count < logits.vocabulary, keeps_share = share < 1;
    if (draws.temperature > 0 && (keeps_count || keeps_share)) {
      peak = max_over_cta<THREADS>(peak, shared().of_warps.words);
      __syncthreads();
      u32 least = keeps_count ? least_of_top_k(count, peak) : 1;
      if (keeps_share) least = least_of_top_p(share, draws, least, peak);
      best = 0;
      each_quad(least, [&](const Quad& quad) { best = larger(best, draws.best(quad, least)); });
    }
    best = max_over_cta<THREADS>(best, shared().of_warps.bids);
    if (threadIdx.x == 0) {
      tokens.set(row(), 0, token_of(best));
      lengths.set(0, row(), length + 1);
    }
  }

  // So many groups hold at least so many tokens that reach their peaks. That bound spares most of the logits.
  DEVICE u32 least_of_top_k(u32 count, u32 peak) const {
    auto target = [&](u32) { return count; };
    auto one = [](u32) { return 1u; };
    auto each_peak = [&](u32, auto f) { each_summary([&](Summary group) { f(group.peak()); }); };
    u32 bound = count <= groups ? threshold(1, peak, each_peak, one, target) : 1;
    return threshold(bound, peak, [&](u32 low, auto f) { each_key(low, f); }, one, target);
  }

  // Among the keys from `least` on.
  DEVICE u32 least_of_top_p(float share, Draws draws, u32 least, u32 peak) const {
    float mass = 0;
    each_summary([&](Summary group) { accumulate(mass, group.mass(), draws.mass(group.peak(), peak)); });
    float unit = divide(WHOLE_MASS, sum_over_cta<THREADS>(mass, shared().of_warps.sums));
    __syncthreads();
    auto weight = [&](u32 key) { return u32(multiply_add(draws.mass(key, peak), unit, 0.5f)); };
    auto target = [&](u32 total) { return larger(smaller(u32(multiply(share, total)), total), 1u); };
    least = larger(least, key_of(multiply_add(-WEIGHTLESS_DEPTH, draws.temperature, value_of(peak))));
    return threshold(least, peak, [&](u32 low, auto f) { each_key(low, f); }, weight, target);
  }

  // Finds the largest key such that the weights of the keys that reach it add up to a target.
  //
  // Only keys from `low` to `high` count. `each(low, f)` calls `f` for this thread's share of them, and maybe
  // for others. `target_of` takes the total of their weights, and gives from 1 to that.
  DEVICE u32 threshold(u32 low, u32 high, auto each, auto weight_of, auto target_of) const {
    for (u32 target = 0; low < high;) {
      int shift = 0;
      while ((high - low) >> shift >= THREADS) shift++;
      write_shared(shared().bins + threadIdx.x, 0u);
      __syncthreads();
      each(low, [&](u32 key) {
        if (key >= low && key <= high) add_to_shared(shared().bins + ((high - key) >> shift), weight_of(key));
      });
      __syncthreads();
      Crossing crossing = find_crossing([&](u32 total) { return target ? target : target_of(total); });
      target = crossing.rest;
      high -= crossing.bin << shift;
      low = high - smaller(high - low, (1u << shift) - 1);
    }
    return low;
  }

  // Adds up the bins, from the first on.
  static DEVICE Crossing find_crossing(auto target_of) {
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    u32 own = read_shared(shared().bins + threadIdx.x), through_own = inclusive_scan(own);
    if (lane == 31) write_shared(shared().of_warps.words + warp, through_own);
    __syncthreads();
    u32 of_warp = lane < WARPS ? read_shared(shared().of_warps.words + lane) : 0;
    u32 through_warp = inclusive_scan(of_warp);
    u32 target = target_of(__shfl_sync(~0u, through_warp, 31));
    u32 before = __shfl_sync(~0u, through_warp - of_warp, warp) + through_own - own;
    if (before < target && target <= before + own)
      write_shared(&shared().crossing, Crossing{threadIdx.x, target - before});
    __syncthreads();
    return read_shared(&shared().crossing);
  }

  DEVICE Summary summary(u32 group) const { return read<Summary>(summaries + u64(row()) * groups + group); }

  DEVICE void each_summary(auto f) const {
    for (u32 group = threadIdx.x; group < groups; group += THREADS) f(summary(group));
  }

  // Calls `f(quad)` for those that have a key from `low` on. The warps take turns with the groups, since
  // likely tokens tend to have low numbers.
  DEVICE void each_quad(u32 low, auto f) const {
    for (u32 first = threadIdx.x / 32; first < groups; first += THREADS) {
      u32 asked = first + threadIdx.x % 32 * WARPS;
      u32 reaching = __ballot_sync(~0u, asked < groups && summary(asked).peak() >= low);
      while (reaching) {
        Quad quads[GROUPS_AT_ONCE];
        UNROLL
        for (Quad& quad : quads) {
          u32 lane = __popc(~reaching & (reaching - 1));  // the first that is left
          quad = logits.load(row(), reaching ? first + lane * WARPS : groups);
          reaching &= reaching - 1;
        }
        UNROLL
        for (const Quad& quad : quads) {
          if (larger(larger(quad.keys[0], quad.keys[1]), larger(quad.keys[2], quad.keys[3])) >= low) f(quad);
        }
      }
    }
  }

  DEVICE void each_key(u32 low, auto f) const {
    each_quad(low, [&](const Quad& quad) {
      UNROLL
      for (u32 key : quad.keys) f(key);
    });
  }
};
