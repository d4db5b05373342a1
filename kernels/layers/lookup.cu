// out[i] = table[rows[i]], dequantized if the table has scales. A row that is out of range gives zeros.
//
// Layout: out is (count, cols), with a thread for each pack. The table is (table_rows, cols).
#include "formats/layouts.cuh"
#include "layers/matrix.cuh"

template <class Config>
struct Lookup {
  using Grid = PackGrid<Config::THREADS>;
  using Element = Config::Out::Element;
  static constexpr int PACK = Grid::PACK;

  Grid grid;
  Reader<typename Config::Table> table;
  ScaleReader<typename Config::Scales> scales;
  Reader<typename Config::Rows> rows;
  Writer<typename Config::Out> out;
  u64 table_rows;

  DEVICE void run() const {
    let_next_kernel_start();
    auto [_, i, col] = grid.place();
    await_previous_kernel(/*let_next_start=*/false);
    if (i >= grid.rows) return;
    i64 row = rows.at(0, i);
    out.store(i, col, grid.cols, u64(row) < table_rows ? values_at(row, col) : Pack<Element, PACK>{});
  }

  DEVICE Pack<Element, PACK> values_at(i64 row, i64 col) const {
    auto pack = table.template load<PACK>(row, col, grid.cols);
    float values[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++) values[i] = decode(pack, i);
    if constexpr (USED<typename Config::Scales>) {
      using Block = ::Block<typename Config::Scales::Block>;
      float tensor_scale = scales.tensor_scale(0), scale = 0, zero = 0;
      UNROLL
      for (int i = 0; i < PACK; i++) {
        if (i % Block::COLS == 0 && col + i < grid.cols) {
          Coord block = Block({0, row, col + i}).index();
          scale = scales.load(block, tensor_scale);
          zero = scales.zero_points.load(block);
        }
        values[i] = multiply(subtract(values[i], zero), scale);
      }
      return encode_finite<Element, PACK>(values);
    } else {
      return encode<Element, PACK>(values);
    }
  }
};
