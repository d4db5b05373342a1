// Adds each token's TOP_K rows of y, times their weights, to any residual.
//
// Layout: out and the residual are (tokens, cols), with a thread for each pack. experts, weights and any
// places are (tokens, TOP_K). Without places, a token's rows of y follow one another.
#include "layers/matrix.cuh"

template <class Config>
struct Combine {
  using Grid = PackGrid<Config::THREADS>;
  using Values = Pack<typename Config::Out::Element, Grid::PACK>;
  static constexpr int PACK = Grid::PACK, TOP_K = Config::TOP_K;
  static constexpr bool ADDS = USED<typename Config::Residual>;
  static constexpr int AT_ONCE = smaller(TOP_K, 8);  // terms that a thread has in flight

  struct Term {
    Values row;
    float weight;
    u32 expert;
  };

  Grid grid;
  Reader<typename Config::Y> y;
  Reader<typename Config::Residual> residual;
  Reader<typename Config::Experts> experts;
  Reader<typename Config::Weights> weights;
  Reader<typename Config::Places> places;
  Writer<typename Config::Out> out;
  u32 count;  // of experts. One beyond them adds nothing, whatever its row holds

  DEVICE void run() const {
    let_next_kernel_start();
    auto [_, token, col] = grid.place();
    await_previous_kernel(/*let_next_start=*/false);
    if (token >= grid.rows) return;
    Values stream = {};
    if constexpr (ADDS) stream = residual.template load<PACK>(token, col, grid.cols);

    float sums[PACK] = {};
    ROLLED
    for (int first = 0; first < TOP_K; first += AT_ONCE) {
      Term terms[AT_ONCE];
      UNROLL
      for (int j = 0; j < AT_ONCE; j++) terms[j] = load_term(token, smaller(first + j, TOP_K - 1), col);
      UNROLL
      for (int j = 0; j < AT_ONCE; j++) {
        bool is_present = first + j < TOP_K && terms[j].expert < count;
        UNROLL
        for (int i = 0; i < PACK; i++) {
          float sum = multiply_add(decode(terms[j].row, i), terms[j].weight, sums[i]);
          sums[i] = is_present ? sum : sums[i];
        }
      }
    }
    Values values = encode<typename Config::Out::Element, PACK>(sums);
    out.store(token, col, grid.cols, ADDS ? added(values, stream) : values);
  }

  DEVICE Term load_term(i64 token, int choice, i64 col) const {
    i64 row = token * TOP_K + choice;
    if constexpr (USED<typename Config::Places>) row = places.at(token, choice);
    return {y.template load<PACK>(row, col, grid.cols), weights.at(token, choice),
            u32(experts.at(token, choice))};
  }
};
