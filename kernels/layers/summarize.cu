// The first kernel of sampling, which reads every logit. See logits.cuh.
//
// Layout: the summaries are (batch, groups), with a warp for each.
#include "layers/logits.cuh"

template <class Config>
struct Summarize {
  Logits<typename Config::Logits> logits;
  Reader<typename Config::Lengths> lengths;
  Summary* summaries;
  i64 batch;
  FastDivmod groups;

  DEVICE void run() const {
    i64 index = (i64(blockIdx.x) * Config::THREADS + threadIdx.x) / 32, row = index;
    u32 group = groups.divmod(row);
    await_previous_kernel();
    if (row >= batch) return;
    Quad quad = logits.load(row, group);
    Draws draws = logits.draws(row, lengths.at(0, row));

    u32 peak = 0;
    UNROLL
    for (u32 key : quad.keys) peak = larger(peak, key);
    peak = max_over_lanes<32>(peak);
    float mass = 0;
    UNROLL
    for (u32 key : quad.keys) mass = add(mass, key && draws.temperature > 0 ? draws.mass(key, peak) : 0);
    Bid best = max_over_lanes<32>(draws.best(quad, LEAST_KEY));
    Summary summary = Summary::of(peak, sum_over_lanes<32>(mass), peak == NAN_KEY ? NAN_BID : best);
    if (threadIdx.x % 32 == 0) write(summaries + index, summary);
  }
};
