// The result, and what comes between a tile's sums and it: outer scales, and the bias.
#pragma once
#include "matmul/accumulator.cuh"
#include "matmul/schedule.cuh"

template <class Config>
struct Bias {
  const Config::Element* data;
  Strides strides;
  Broadcast own;

  DEVICE float load(int batch, int col) const {
    return decode(
        Pack<Held<typename Config::Element>, 1>{{read_element(data + strides.offset(own(batch), 0, col))}},
        0);
  }
};

template <>
struct Bias<void> {};

template <class Config>
struct Output {
  using Element = Config::Element;
  static constexpr Access ACCESS = Config::ACCESS;
  static constexpr bool MAPPED = Config::MAPPED;

  Element* data;
  Strides strides;
  TensorMap map;

  DEVICE Line<Element> line(int batch, int row, int cols) const {
    return {data + strides.offset(batch, row), strides.col, cols};
  }

  // The rows of no expert. So many threads of every CTA call this, and a warp takes a row at a time.
  DEVICE void zero_outside(Rows covered, u32 rows, int cols, u32 threads) const {
    constexpr int PACK = 16 / sizeof(Element);
    u32 live = covered.end - covered.first, warps = threads / 32;
    for (u64 i = u64(blockIdx.x) * warps + threadIdx.x / 32; i < rows - live; i += u64(gridDim.x) * warps) {
      for (int col = threadIdx.x % 32 * PACK; col < cols; col += 32 * PACK) {
        store<ACCESS, 1>(line(0, i < covered.first ? i : i + live, cols), col, Pack<Element, PACK>{});
      }
    }
  }
};

// In shared memory: what is applied to a tile's sums once they are whole.
template <class A, class B, bool BIASED>
struct alignas(16) Epilogue {
  static constexpr bool IS_EMPTY = !A::OUTER && !B::OUTER && !BIASED;

  float biases[BIASED ? B::ROWS : 4], b_scales[B::OUTER ? B::ROWS : 4], a_scales[A::OUTER ? A::ROWS : 4];

  DEVICE void fill(const A& a, const B& b, const auto& bias, Tile tile, int thread, int threads) {
    for (int i = thread; i < larger(A::ROWS, B::ROWS); i += threads) {
      if constexpr (A::OUTER) {
        if (i < A::ROWS) write_shared(a_scales + i, a.scale(tile.batch, tile.row + i, 0));
      }
      if (i >= B::ROWS) continue;
      if constexpr (B::OUTER) write_shared(b_scales + i, b.scale(tile.batch, tile.col + i, 0));
      if constexpr (BIASED)
        write_shared(biases + i, bias.load(tile.batch, smaller(tile.col + i, b.rows - 1)));
    }
  }

  DEVICE float operator()(float sum, int row, int col) const {
    if constexpr (A::OUTER) sum = multiply(sum, read_shared(a_scales + row));
    if constexpr (B::OUTER) sum = multiply(sum, read_shared(b_scales + col));
    if constexpr (BIASED) sum = add(sum, read_shared(biases + col));
    return sum;
  }
};
