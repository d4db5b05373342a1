// The arrays of a Hadamard transform along rows. Their rows, padded to WIDTH, give the positions.
#pragma once
#include "common/mask.cuh"
#include "formats/gates.cuh"
#include "formats/layouts.cuh"

// Finds the batch, row and column of a position.
template <class Config>
struct Rows {
  i64 positions;
  FastDivmod per_batch;

  DEVICE Coord operator[](i64 position) const {
    typename Config::Index batch = u64(position) / Config::WIDTH;
    i64 row = per_batch.divmod(batch);
    return {i64(batch), row, i64(u64(position) % Config::WIDTH)};
  }
};

// An array's rows hold `cols` elements: beyond them it reads as zeros and is not written. In a FULL one,
// which is unpadded, a group lies wholly inside or outside. A DENSE one is contiguous too, so a position is
// its own offset.
template <class Config, class T>
struct PaddedArray {
  static_assert(Config::ACCESS != Access::Shifted || !(Config::DENSE || Config::FULL),
                "shifting needs the row's ends");

  T* data;
  Strides strides;
  i64 cols;

  // The rest of the row, from a position on.
  DEVICE Line<T> line(auto rows, i64 position, bool inside) const {
    if constexpr (Config::DENSE) return {data + position, 1, inside ? WHOLE : 0};
    Coord at = rows[position];
    i64 step = Config::ACCESS == Access::Strided ? strides.col : 1;
    T* start = data + strides.offset(at.batch, at.row) + u64(at.col) / PER_ADDRESS<T> * step;
    if constexpr (Config::FULL) return {start, step, inside ? WHOLE : 0};
    // A shifted store reaches back from `start`, so even a length that is negative must be right.
    constexpr i64 FAR = 1 << 30;  // beyond any group, and within an int
    i64 length = (inside ? cols : 0) - at.col;
    return {start, step, int(larger(smaller(length, FAR), -FAR))};
  }
};

// Reads codes, and multiplies them by their scales.
template <class Config>
struct CodeReader {
  using Block = ::Block<typename Config::Scales::Block>;
  using Value = float32;

  Line<const typename Config::X::Element> line;  // from an even column on, as every group begins at one
  Block first;
  ScaleReader<typename Config::Scales> scales;
  float tensor_scale;

  template <int N>
  DEVICE Pack<Value, N> load(int at) const {
    auto codes = ::load<Config::X::ACCESS, N>(line, at);
    float values[N], scale = 0, zero = 0;
    UNROLL
    for (int i = 0; i < N; i++) {
      if (i % Block::COLS == 0 && at + i < line.length) {
        // In two steps, so that most of the second is known at compile time.
        Coord index = first.index();
        if constexpr (Block::COLS != WHOLE) {
          index.col += (u32(first.col % Block::COLS) + at + i) / u32(Block::COLS);
        }
        scale = scales.load(index, tensor_scale);
        zero = scales.zero_points.load(index);
      }
      float code = decode(codes, i);
      if constexpr (HAS_ZERO_POINT<typename Config::X::Element>) code = subtract(code, zero);
      values[i] = multiply(code, scale);
    }
    return encode<Value, N>(values);
  }
};

// The input: values, perhaps with a Gate, or codes with Scales. Rows beyond a Mask read as zeros.
template <class Config>
struct Source {
  using X = Config::X::Element;
  static constexpr bool ENCODED = USED<typename Config::Scales>;

  Rows<Config> rows;
  PaddedArray<typename Config::X, const X> x;
  ScaleReader<typename Config::Scales> scales;
  Mask<typename Config::Mask> mask;

  // Reads the rest of a row, from a position on.
  DEVICE auto reader(i64 position, bool inside) const {
    inside = inside && position < rows.positions;
    if (ENCODED && !inside) position = 0;  // which has a tensor scale
    Coord at = rows[position];
    inside = inside && mask.is_live(at);
    if constexpr (ENCODED) {
      float tensor_scale = scales.tensor_scale(at.batch);
      return CodeReader<Config>{x.line(rows, position, inside), at, scales, tensor_scale};
    } else {
      using Reader = LineReader<X, Config::X::ACCESS, typename Config::Gate>;
      return Reader{x.line(rows, position, inside), at.col, x.cols};
    }
  }
};
