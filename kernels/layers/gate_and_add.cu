// out = gate(x) + residual, after a product whose kernel does neither. Either step may be missing.
//
// Layout: out and the residual are (rows, cols), with a thread for each pack. Under a gate, x is twice as
// wide.
#include "formats/gates.cuh"
#include "layers/matrix.cuh"

template <class Config>
struct GateAndAdd {
  using Grid = PackGrid<Config::THREADS>;
  using Element = Config::X::Element;
  static constexpr int PACK = Grid::PACK;

  Grid grid;
  Reader<typename Config::X> x;
  Reader<typename Config::Residual> residual;
  Writer<typename Config::Out> out;

  DEVICE void run() const {
    let_next_kernel_start();
    auto [_, row, col] = grid.place();
    await_previous_kernel(/*let_next_start=*/false);
    if (row >= grid.rows) return;
    Line<const Element> line = {x.address(row, 0), x.strides.col, grid.cols};
    LineReader<Element, Config::X::ACCESS, typename Config::Gate> through_gate = {line, 0, grid.cols};
    auto values = through_gate.template load<PACK>(col);
    if constexpr (USED<typename Config::Residual>) {
      values = added(values, residual.template load<PACK>(row, col, grid.cols));
    }
    out.store(row, col, grid.cols, values);
  }
};
