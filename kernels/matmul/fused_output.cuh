// The result of the product of few rows, after any gate and with any residual added.
//
// Tiles count the columns of the sums. Under a gate, each even column holds a gate and the next one its up,
// wherever their weights lie in b. Those two make one column of the result.
#pragma once
#include "formats/gates.cuh"
#include "matmul/output.cuh"

template <class Config>
struct FusedOutput : Output<Config> {
  using Element = Config::Element;
  using Gate = Config::Gate;
  static constexpr int SUMS = USED<Gate> ? 2 : 1;  // that make a result

  // The row of b that makes a column of the sums.
  static DEVICE int row_of_b(int col, int b_rows) {
    if constexpr (USED<Gate>) {
      if (!Gate::INTERLEAVED) return col / 2 + col % 2 * (b_rows / 2);
    }
    return col;
  }

  // These take a row and a column of a tile, and do nothing if that column of the sums is not before
  // `end_col`.
  DEVICE u32 load_residual(Tile tile, int row, int col, int end_col) const {
    if (!Config::ADDS_RESIDUAL || tile.col + col >= end_col) return 0;
    return read_element(this->residual_at(tile.batch, tile.row + row, (tile.col + col) / SUMS));
  }

  // Each step is rounded as a kernel of its own would round it.
  DEVICE void store(Tile tile, int row, int col, int end_col, const float (&sums)[SUMS], u32 residual) const {
    auto result = encode<Element, 1>(sums);
    if constexpr (USED<Gate>) result = gated<Gate>(result, encode<Element, 1>(sums + 1));
    if constexpr (Config::ADDS_RESIDUAL) result = added(result, {{residual}});
    store_result(tile, row, col, end_col, result);
  }

  // For the first row of a tile, which belongs to no expert.
  DEVICE void store_zero(Tile tile, int col, int end_col) const { store_result(tile, 0, col, end_col, {}); }

  DEVICE void store_result(Tile tile, int row, int col, int end_col, Pack<Element, 1> result) const {
    auto line = this->line(tile.batch, tile.row + row, end_col / SUMS);
    ::store<Access::Strided, 1>(line, (tile.col + col) / SUMS, result);
  }
};
