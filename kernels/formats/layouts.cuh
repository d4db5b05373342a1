// Which scale an element has, and where that lies in memory.
#pragma once
#include "common/memory.cuh"
#include "formats/elements.cuh"

// The block of ROWS x COLS that holds an element. With ONE_SCALE it spans the batches too.
template <class Config>
struct Block {
  static constexpr i64 ROWS = Config::ROWS, COLS = Config::COLS;
  static constexpr bool ONE_SCALE = Config::ONE_SCALE;
  static_assert(is_pow2(ROWS) && is_pow2(COLS), "a side is a power of two, or WHOLE");

  i64 batch;
  u64 row, col;

  DEVICE Block(Coord at, int down = 0, int across = 0)
      : batch(at.batch), row(at.row + down), col(at.col + across) {}

  // In an array of scales or maxima.
  DEVICE Coord index() const {
    return {batch, ROWS == WHOLE ? 0 : i64(row / ROWS), COLS == WHOLE ? 0 : i64(col / COLS)};
  }

  // A ragged block exists for the threads beyond the edge too, and an empty axis still has its WHOLE block.
  DEVICE bool exists(Shape shape) const {
    return batch < shape.batches && (ROWS == WHOLE || row - row % ROWS < shape.rows) &&
           (COLS == WHOLE || col - col % COLS < shape.cols);
  }

  // The thread with a block's first element writes its entry.
  DEVICE bool is_mine(Shape shape) const {
    return exists(shape) && row % ROWS == 0 && col % COLS == 0 && (!ONE_SCALE || batch == 0);
  }
};

enum class Addressing {
  Strided,   // by rows or by columns, as the strides say
  Packed,    // the strides count words, each of which holds four of a row's scales
  Swizzled,  // tiles of 128 x 4 scales, as 32 x (4 x 4), lie along one row
};

template <class Config>
struct ScaleLayout {
  Strides strides;
  i64 padded_cols;

  DEVICE i64 offset(Coord at) const {
    if constexpr (Config::ADDRESSING == Addressing::Packed) {
      return 4 * strides.offset(at.batch, at.row, at.col >> 2) + (at.col & 3);
    }
    if constexpr (Config::ADDRESSING == Addressing::Swizzled) {
      int within = (at.row & 31) * 16 + (at.row >> 5 & 3) * 4 + (at.col & 3);
      return strides.offset(at.batch, 0, ((at.row >> 7) * padded_cols + (at.col & ~3)) * 128 + within);
    }
    return strides.offset(at);
  }
};

// A byte for each block, with strides of their own.
template <class Config, class Byte>
struct ZeroPoints {
  Byte* data;
  Strides strides;

  DEVICE float load(Coord at) const {
    return subtract(__uint_as_float(read_element(data + strides.offset(at)) | __float_as_uint(ROUNDER)),
                    ROUNDER);
  }

  DEVICE void store(Coord at, float zero) const {
    write_element(data + strides.offset(at), __float_as_uint(add(zero, ROUNDER)));
  }
};

template <class Byte>
struct ZeroPoints<void, Byte> {
  DEVICE float load(Coord) const { return 0; }
  DEVICE void store(Coord, float) const {}
};

template <class Config>
struct ScaleWriter : ScaleLayout<Config> {
  using Element = Config::Element;

  Element* data;
  i64 rows, cols, padded_rows;
  ZeroPoints<typename Config::ZeroPoints, u8> zero_points;

  // N scales of a row, which must make one aligned element in memory.
  template <int N>
  DEVICE void store(Coord at, const float* scales) const {
    struct Joined {
      Element parts[N];
    };
    write_element(reinterpret_cast<Joined*>(data + this->offset(at)), encode<Element, N>(scales).words[0]);
    if (Config::PADDED && (at.row + rows < padded_rows || at.col + cols < this->padded_cols)) {
      ROLLED
      for (int i = 0; i < N; i++) zero_padding({at.batch, at.row, at.col + i});
    }
  }

  // The scales share out the padding: each zeroes the places where it would fall if the array were tiled.
  DEVICE void zero_padding(Coord at) const {
    ROLLED
    for (i64 row = at.row; row < padded_rows; row += rows) {
      ROLLED
      for (i64 col = row == at.row ? at.col + cols : at.col; col < this->padded_cols; col += cols) {
        write_element(data + this->offset({at.batch, row, col}), 0);
      }
    }
  }
};

// With TWO_LEVELS, each batch has a tensor scale that multiplies its blocks' scales.
template <class Config>
struct ScaleReader : ScaleLayout<Config> {
  using Element = Config::Element;

  const Element* data;
  PerBatch<float> tensor_scales;
  ZeroPoints<typename Config::ZeroPoints, const u8> zero_points;

  DEVICE float tensor_scale(i64 batch) const { return Config::TWO_LEVELS ? tensor_scales[batch] : 1; }

  DEVICE float load(Coord at, float tensor_scale) const {
    float scale = decode(Pack<Element, 1>{{read_element(data + this->offset(at))}}, 0);
    return Config::TWO_LEVELS ? multiply(scale, tensor_scale) : scale;
  }
};

template <>
struct ScaleReader<void> {};
