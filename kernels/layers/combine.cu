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

  Grid grid;
  Reader<typename Config::Y> y;
  Reader<typename Config::Residual> residual;
  Reader<typename Config::Experts> experts;
  Reader<typename Config::Weights> weights;
  Reader<typename Config::Places> places;
  Writer<typename Config::Out> out;
  u32 count;  // of experts. One beyond them adds nothing, whatever its row holds

  DEVICE void run() const {
    auto [_, token, col] = grid.place();
    await_previous_kernel();
    if (token >= grid.rows) return;
    Values stream = {};
    if constexpr (ADDS) stream = residual.template load<PACK>(token, col, grid.cols);

    float sums[PACK] = {};
    _Pragma("unroll 8") for (int choice = 0; choice < TOP_K; choice++) {
      auto row = y.template load<PACK>(row_of(token, choice), col, grid.cols);
      float weight = weights.at(token, choice);
      bool is_present = u32(experts.at(token, choice)) < count;
      UNROLL
      for (int i = 0; i < PACK; i++) {
        float sum = multiply_add(decode(row, i), weight, sums[i]);
        sums[i] = is_present ? sum : sums[i];
      }
    }
    Values values = encode<typename Config::Out::Element, PACK>(sums);
    out.store(token, col, grid.cols, ADDS ? added(values, stream) : values);
  }

  DEVICE i64 row_of(i64 token, int choice) const {
    if constexpr (USED<typename Config::Places>) {
      return places.at(token, choice);
    } else {
      return token * TOP_K + choice;
    }
  }
};
