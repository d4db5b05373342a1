// The arrays of the small kernels between a model's products: rows with any strides, taken a pack at a time.
#pragma once
#include "common/memory.cuh"
#include "formats/elements.cuh"

// A vector is one row. `Data` is const where the kernel only reads.
template <class Config, class Data>
struct Matrix {
  using Element = Config::Element;
  using Value = Held<Element>;

  Data* data;
  Strides strides;

  DEVICE Data* address(i64 row, i64 col) const { return data + strides.offset(0, row, col); }

  // Beyond the first `cols` of the row, it loads zeros and stores nothing.
  template <int N>
  DEVICE Pack<Value, N> load(i64 row, i64 col, i64 cols) const {
    return ::load<Config::ACCESS, N>(Line<const Element>{address(row, 0), strides.col, cols}, col);
  }

  template <int N>
  DEVICE void store(i64 row, i64 col, i64 cols, const Pack<Element, N>& pack) const {
    ::store<Config::ACCESS, 1>(Line<Element>{address(row, 0), strides.col, cols}, col, pack);
  }

  // These move one element of a type that C++ has.
  DEVICE Element at(i64 row, i64 col) const { return read<Element>(address(row, col)); }
  DEVICE void set(i64 row, i64 col, Element value) const { write(address(row, col), value); }
};

template <class Config>
struct Reader : Matrix<Config, const typename Config::Element> {};
template <>
struct Reader<void> {};

template <class Config>
struct Writer : Matrix<Config, typename Config::Element> {};
template <>
struct Writer<void> {};

using uint32 = u32;

// Gives each thread of the grid one pack of a matrix.
template <int THREADS>
struct PackGrid {
  static constexpr int PACK = 8;

  i64 rows, cols;
  FastDivmod across;  // the packs of a row

  // The last threads get a row beyond the matrix.
  DEVICE Coord place() const {
    i64 row = i64(blockIdx.x) * THREADS + threadIdx.x;
    i64 col = across.divmod(row) * PACK;
    return {0, row, col};
  }
};

// A float as an unsigned integer that orders in the same way. The two zeros have one key.
DEVICE u32 key_of(float value) {
  u32 bits = __float_as_uint(add(value, 0.f));
  return bits >> 31 ? ~bits : bits | ~MAGNITUDE;
}

DEVICE float value_of(u32 key) { return __uint_as_float(key >> 31 ? key & MAGNITUDE : ~key); }
