// The result, and the epilogue that leads from a tile's accumulators to it: outer scales, and then the bias.
#pragma once
#include "matmul/accumulator.cuh"
#include "matmul/schedule.cuh"

// A value for each column of the result: (batch, 1, N).
template <class Config>
struct Bias {
  using Element = Config::Element;

  const Element* data;
  Strides strides;
  Broadcast<typename Config::Picks> own_batch;

  DEVICE float load(int batch, int col) const {
    u32 bits = read_element(data + strides.offset(own_batch(batch), 0, col));
    return decode(Pack<Held<Element>, 1>{{bits}}, 0);
  }
};

template <>
struct Bias<void> {};

// The result: (batch, M, N), with any strides.
template <class Config>
struct Output {
  using Element = Config::Element;
  static constexpr Access ACCESS = Config::ACCESS;
  static constexpr bool USES_TMA = Config::USES_TMA;
  static constexpr bool ADDS_RESIDUAL = Config::ADDS_RESIDUAL;  // to the rounded sums
  static constexpr int CHUNK_COLS = CHUNK_BYTES / sizeof(Element);

  Element* data;
  Strides strides;
  TensorMap map;  // only if it USES_TMA
  const Element* residual;
  Strides residual_strides;

  DEVICE const Element* residual_at(int batch, int row, int col) const {
    return residual + residual_strides.offset(batch, row, col);
  }

  DEVICE Line<Element> line(int batch, int row, int cols) const {
    return {data + strides.offset(batch, row), strides.col, cols};
  }

  // Stores the results of four accumulators that lie side by side in a tile, unless their row is dead.
  DEVICE void store_four(const auto (&accumulators)[4], const auto& epilogue, Tile tile, int row, int col,
                         int cols) const {
    if (tile.row + row >= tile.end_row) return;
    float results[4];
    UNROLL
    for (int i = 0; i < 4; i++) results[i] = epilogue.apply(accumulators[i], row, col + i);
    store<ACCESS, 1>(line(tile.batch, tile.row + row, cols), tile.col + col, encode<Element, 4>(results));
  }

  // Zeroes the rows that belong to no grouped expert. The first `threads` of every CTA call this, and each
  // warp takes a row at a time.
  DEVICE void zero_outside(RowRange covered, u32 rows, int cols, u32 threads) const {
    u32 covered_rows = covered.end - covered.first;
    u32 warps = threads / 32;
    u64 warp_in_grid = u64(blockIdx.x) * warps + threadIdx.x / 32;
    for (u64 i = warp_in_grid; i < rows - covered_rows; i += u64(gridDim.x) * warps) {
      for (int col = threadIdx.x % 32 * CHUNK_COLS; col < cols; col += 32 * CHUNK_COLS) {
        int row = i < covered.first ? i : i + covered_rows;
        store<ACCESS, 1>(line(0, row, cols), col, Pack<Element, CHUNK_COLS>{});
      }
    }
  }
};

// A tile's outer scales and biases, in shared memory.
template <class A, class B, bool HAS_BIAS>
struct alignas(16) Epilogue {
  static constexpr bool IS_EMPTY = !A::OUTER_SCALES && !B::OUTER_SCALES && !HAS_BIAS;
  static constexpr int UNUSED = 4;  // an array cannot be empty, and this length keeps the next one aligned

  float biases[HAS_BIAS ? B::TILE_ROWS : UNUSED];
  float b_scales[B::OUTER_SCALES ? B::TILE_ROWS : UNUSED];
  float a_scales[A::OUTER_SCALES ? A::TILE_ROWS : UNUSED];

  // So many `threads` call this, each with its own number.
  DEVICE void fill(const A& a, const B& b, const auto& bias, Tile tile, int thread, int threads) {
    fill(a, b, bias, tile, thread, threads, [](int col) { return col; });
  }

  // The same, where the sums in each column come from the row of b that `b_row` gives.
  DEVICE void fill(const A& a, const B& b, const auto& bias, Tile tile, int thread, int threads, auto b_row) {
    for (int i = thread; i < larger(A::TILE_ROWS, B::TILE_ROWS); i += threads) {
      if constexpr (A::OUTER_SCALES) {
        if (i < A::TILE_ROWS) write_shared(a_scales + i, a.outer_scale(tile.batch, tile.row + i));
      }
      if (i >= B::TILE_ROWS) continue;
      if constexpr (B::OUTER_SCALES)
        write_shared(b_scales + i, b.outer_scale(tile.batch, b_row(tile.col + i)));
      if constexpr (HAS_BIAS) {
        write_shared(biases + i, bias.load(tile.batch, smaller(b_row(tile.col + i), b.rows - 1)));
      }
    }
  }

  // Takes the finished accumulator at this row and column of the tile to the result's value.
  DEVICE float apply(float value, int row, int col) const {
    if constexpr (A::OUTER_SCALES) value = multiply(value, read_shared(a_scales + row));
    if constexpr (B::OUTER_SCALES) value = multiply(value, read_shared(b_scales + col));
    if constexpr (HAS_BIAS) value = add(value, read_shared(biases + col));
    return value;
  }
};
