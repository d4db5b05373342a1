// Gives each pair of a token and an expert a row, so that each expert's rows follow one another in the order
// of their tokens.
//
// Layout: experts and places are (tokens, top_k), and sources has a token for each row. A CTA takes one
// expert, and one more takes all that are out of range. It reads every pair twice, each warp a run of them:
// first to count the rows that come before that run's, and then to number them. So no CTA waits for another.
#include "common/fold.cuh"
#include "layers/matrix.cuh"

template <class Config>
struct SortPairs {
  static constexpr int THREADS = Config::THREADS;

  // Of the pairs in a warp's run.
  struct alignas(8) Tally {
    u32 earlier, own;  // those of the experts before this CTA's, and of that one
  };

  Reader<typename Config::Experts> experts;
  int *sizes, *places, *sources;
  u32 pairs, count;
  FastDivmod top_k;

  DEVICE void run() const {
    let_next_kernel_start();
    Tally* tallies = shared_memory<Tally>();
    u32 expert = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    auto total = [](u32 value) { return fold_lanes<32>(value, [](u32 a, u32 b) { return a + b; }); };
    await_previous_kernel(/*let_next_start=*/false);

    Tally tally = {};
    each_pair([&](u32, u32, u32 other) {
      tally.earlier += other < expert;
      tally.own += other == expert;
    });
    tally = {total(tally.earlier), total(tally.own)};
    if (lane == 0) write_shared(tallies + warp, tally);
    __syncthreads();

    Tally of_warp = lane < THREADS / 32 ? read_shared(tallies + lane) : Tally{};
    u32 size = total(of_warp.own), next_row = total(of_warp.earlier + (lane < warp ? of_warp.own : 0));
    if (threadIdx.x == 0 && expert < count) write<int>(sizes + expert, size);
    if (tally.own == 0) return;
    each_pair([&](u32 pair, u32 token, u32 other) {
      u32 owners = __ballot_sync(~0u, other == expert);
      if (other == expert) {
        u32 row = next_row + __popc(owners & ((1u << lane) - 1));
        write<int>(places + pair, row);
        write<int>(sources + row, token);
      }
      next_row += __popc(owners);
    });
  }

  // The whole warp calls `f(pair, token, expert)` for its run, 32 pairs at a time. A pair beyond the last has
  // an expert beyond every CTA's.
  DEVICE void each_pair(auto f) const {
    u32 rounds = (pairs + THREADS - 1) / THREADS;
    u32 pair = threadIdx.x / 32 * 32 * rounds + threadIdx.x % 32;
    _Pragma("unroll 4") for (u32 round = 0; round < rounds; round++, pair += 32) {
      u32 token = pair, choice = top_k.divmod(token);
      f(pair, token, pair < pairs ? smaller<u32>(experts.at(token, choice), count) : ~0u);
    }
  }
};
