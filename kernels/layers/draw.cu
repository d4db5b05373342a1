// The second kernel of sampling, which chooses the token and lengthens its sequence. See logits.cuh.
//
// Layout: a CTA takes a row. Its warps share out the groups that it must look at again.
#include "layers/logits.cuh"
#include "layers/selection.cuh"

template <class Config>
struct Draw {
  static constexpr u32 THREADS = Config::THREADS, WARPS = THREADS / 32;
  // That a warp has in flight. After Hopper, there are registers for fewer.
  static constexpr int GROUPS_AT_ONCE = __CUDA_ARCH__ < 1000 ? 4 : 2;

  struct Shared {
    Selection<THREADS> selection;
    Bid bids[32];
    u32 keys[32];
    float masses[32];
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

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
    best = max_over_cta<THREADS>(best, shared().bids);

    bool keeps_count = count > 0 && count < logits.vocabulary;
    if (best != NAN_BID && draws.temperature > 0 && (keeps_count || share < 1)) {
      peak = max_over_cta<THREADS>(peak, shared().keys);
      u32 least = keeps_count ? least_of_top_k(count, peak) : LEAST_KEY;
      if (key_of_token(best) < least) best = best_from(least, draws);
      if (share < 1) {
        float total = keeps_count ? mass_from(least, draws, peak) : whole_mass(draws, peak);
        best = best_of_top_p(best, multiply(share, total), draws, peak);
      }
    }
    if (threadIdx.x == 0) {
      tokens.set(row(), 0, token_of(best));
      lengths.set(0, row(), length + 1);
    }
  }

  // So many groups hold at least so many tokens that reach their peaks. That bound spares most of the logits.
  DEVICE u32 least_of_top_k(u32 count, u32 peak) const {
    auto each_peak = [&](u32, auto f) { each_summary([&](Summary group) { f(group.peak()); }); };
    u32 bound = count <= groups ? shared().selection.threshold(count, LEAST_KEY, peak, each_peak) : LEAST_KEY;
    return shared().selection.threshold(count, bound, peak, [&](u32 low, auto f) { each_key(low, f); });
  }

  // Top-p keeps a token if the likelier ones have less than the `limit` of mass. The best token usually
  // passes. If it does not, no less likely one does, and the best of the likelier ones is tried.
  DEVICE Bid best_of_top_p(Bid best, float limit, Draws draws, u32 peak) const {
    for (u32 key; (key = key_of_token(best)) < peak && mass_from(key + 1, draws, peak) >= limit;) {
      best = best_from(key + 1, draws);
    }
    return best;
  }

  DEVICE u32 key_of_token(Bid bid) const {
    return logits.key_of_logit(logits.values.at(row(), token_of(bid)));
  }

  // These two take the tokens whose keys reach `least`. Masses are in units of the peak's.
  DEVICE Bid best_from(u32 least, Draws draws) const {
    Bid best = 0;
    each_quad(least, [&](const Quad& quad) { best = larger(best, draws.best(quad, least)); });
    __syncthreads();  // before the last maximum's places are used again
    return max_over_cta<THREADS>(best, shared().bids);
  }

  DEVICE float mass_from(u32 least, Draws draws, u32 peak) const {
    float mass = 0;
    each_key(least, [&](u32 key) { mass = add(mass, key >= least ? draws.mass(key, peak) : 0); });
    __syncthreads();
    return sum_over_cta<THREADS>(mass, shared().masses);
  }

  DEVICE float whole_mass(Draws draws, u32 peak) const {
    float mass = 0;
    each_summary([&](Summary group) { accumulate(mass, group.mass(), draws.mass(group.peak(), peak)); });
    return sum_over_cta<THREADS>(mass, shared().masses);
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
