// Chooses each token's TOP_K experts, and weights them by a softmax of their scores.
//
// Layout: scores is (tokens, EXPERTS), and both results are (tokens, TOP_K). A CTA takes a token, and a
// thread an expert. It counts the experts that beat its own, which gives its place in the results with no
// sorting.
#include "common/fold.cuh"
#include "formats/gates.cuh"
#include "layers/matrix.cuh"

template <class Config>
struct Route {
  static constexpr int THREADS = Config::THREADS, EXPERTS = Config::EXPERTS;

  struct Shared {
    Vector<4> keys[THREADS / 4];
    float of_warps[32];
  };

  Reader<typename Config::Scores> scores;
  Writer<typename Config::Experts> experts;
  Writer<typename Config::Weights> weights;
  i64 tokens;

  DEVICE void run() const {
    let_next_kernel_start();
    Shared& shared = *shared_memory<Shared>();
    u32 token = blockIdx.x, expert = threadIdx.x;
    await_previous_kernel(/*let_next_start=*/false);
    float score = decode(scores.template load<1>(token, expert, EXPERTS), 0);
    // NaN comes first, so that the weights show it. Spare threads come last.
    u32 key = expert >= EXPERTS ? 0 : score != score ? ~0u : key_of(score);
    write_shared(shared.keys[expert / 4].words + expert % 4, key);
    __syncthreads();

    u32 place = 0, best_key = 0;
    _Pragma("unroll 8") for (u32 first = 0; first < EXPERTS; first += 4) {
      Vector<4> others = read_shared(shared.keys + first / 4);
      UNROLL
      for (int i = 0; i < 4; i++) {
        place += (u64(others.words[i]) << 32 | ~(first + i)) > (u64(key) << 32 | ~expert);
        best_key = larger(best_key, others.words[i]);
      }
    }

    bool is_chosen = place < Config::TOP_K;
    float share = rough_exp2(multiply(subtract(score, value_of(best_key)), gates::LOG2_E));
    bool counts = Config::RENORMALIZES ? is_chosen : expert < EXPERTS;
    float total = sum_over_cta<THREADS>(counts ? share : 0, shared.of_warps);
    if (is_chosen) {
      experts.set(token, place, expert);
      weights.set(token, place, divide(share, total));
    }
  }
};
