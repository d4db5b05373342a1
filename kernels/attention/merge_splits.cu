// Adds up the Partials that the splits of each sequence left, and stores the result. See splits.cuh.
//
// Layout: `query_warps` neighbouring warps take turns with the splits of one query, and meet in shared
// memory.
#include "attention/splits.cuh"

template <class Config>
struct MergeSplits {
  using Result = ::Result<typename Config::Result>;
  using Partial = Result::Partial;
  static constexpr int WARPS = Config::THREADS / 32;

  const float* partials;
  const PartRange* part_ranges;
  u32 queries;  // of the whole batch
  FastDivmod tokens, heads;
  int log2_query_warps;
  Result result;

  DEVICE void run() const {
    let_next_kernel_start();
    int query_warps = 1 << log2_query_warps;
    int warp = threadIdx.x / 32, turn = warp & (query_warps - 1);
    u32 query = (blockIdx.x * WARPS + warp) >> log2_query_warps;
    u32 sequence = query;
    int head = heads.divmod(sequence), token = tokens.divmod(sequence);
    u32 part_bytes = u32(tokens.value) * u32(heads.value) * Partial::GLOBAL_FLOATS * sizeof(float);
    const float* of_part_0 = partials + i64(query) * Partial::GLOBAL_FLOATS;
    await_previous_kernel(/*let_next_start=*/false);

    Partial sum;
    float sink = result.sinks.score(head);
    if (query < queries) {
      auto [first, last] = read<Vector<2>>(part_ranges + sequence).words;
      int own_splits = int(last - first + query_warps - turn) >> log2_query_warps;
      const float* first_row = bytes_on(of_part_0, first + turn, part_bytes);
      sum = Partial::template sum_of<Config::AT_ONCE>(own_splits, [&](int i) {
        return Partial::from_global(bytes_on(first_row, i, query_warps * part_bytes));
      });
    }
    if (query_warps > 1) {
      float* own_row = shared_memory<float>() + warp * Partial::SHARED_FLOATS;
      sum.to_shared(own_row);
      __syncthreads();
      auto of_turn = [&](int i) { return Partial::from_shared(own_row + i * Partial::SHARED_FLOATS); };
      if (turn == 0) sum = Partial::template sum_of<4>(query_warps, of_turn);
    }
    if (turn == 0 && query < queries) result.finish(sum, sequence, token, head, sink);
  }
};
