// The stages of a Hadamard transform, and the memory between them.
//
// Rows, padded to WIDTH, lie end to end, and an element is known by its position in that sequence. The
// transform is a Kronecker product, so each digit of the position can be transformed on its own, in any
// order.
#pragma once
#include "butterflies.cuh"
#include "formats.cuh"
#include "memory.cuh"

// In a stage a thread holds a group: COUNT runs of RUN consecutive values, the runs STRIDE apart. It
// transforms the digit that counts the runs, by the matrix with these ROWS or else by Sylvester's.
template <int RUN_, int COUNT_, int STRIDE_, u32... ROWS>
struct Stage {
  static constexpr int RUN = RUN_, COUNT = COUNT_, STRIDE = STRIDE_;
  static constexpr int VALUES = RUN * COUNT, LANES = STRIDE / RUN, SPAN = STRIDE * COUNT;
  using Values = float[VALUES];

  template <class Index>
  static DEVICE Index start(Index group) {
    return group / LANES * SPAN + group % LANES * RUN;
  }
  static DEVICE constexpr int offset(int value) { return value / RUN * STRIDE + value % RUN; }
  static DEVICE void transform(Values& v) { transform_columns<RUN, ROWS...>(v); }
};

struct Rows {
  i64 positions;
  Divisor per_batch;
};

// An array's rows hold `cols` elements: beyond them it reads as zeros and is not written.
struct Layout {
  Strides strides;
  i64 cols;
};

// A group as it lies in global memory, which takes half the registers for 16-bit elements.
template <class S, class T>
struct RawGroup {
  Pack<Held<T>, S::RUN> runs[S::COUNT];

  DEVICE void widen(typename S::Values& v) const {
    UNROLL
    for (int i = 0; i < S::VALUES; i++) v[i] = decode(runs[i / S::RUN], i % S::RUN);
  }
};

// An array in global memory. A DENSE one is contiguous, unpadded and not Shifted, so a position is its own
// offset.
template <class T, Access ACCESS, bool DENSE>
struct Padded {
  using Element = T;

  // The rest of the row, from a position on.
  template <class U>
  static DEVICE Line<U> line(U* data, Layout layout, Rows rows, i64 position) {
    bool inside = position < rows.positions;
    if constexpr (DENSE) return {data + position, 1, inside ? WIDTH : 0};
    i64 batch = u64(position) / WIDTH, col = position - batch * WIDTH, row = rows.per_batch.split(batch);
    i64 step = ACCESS == Access::Strided ? layout.strides.col : 1;
    return {data + layout.strides.offset(batch, row) + col * step, step,
            int((inside ? layout.cols : 0) - col)};
  }

  template <class S>
  static DEVICE RawGroup<S, T> load(const T* data, Layout layout, Rows rows, i64 position) {
    auto from = line(data, layout, rows, position);
    RawGroup<S, T> raw;
    UNROLL
    for (int c = 0; c < S::COUNT; c++) raw.runs[c] = ::load<ACCESS, S::RUN>(from, c * S::STRIDE);
    return raw;
  }

  // The whole warp must call this.
  template <class S>
  static DEVICE void store(T* data, Layout layout, Rows rows, i64 position, const typename S::Values& v) {
    auto to = line(data, layout, rows, position);
    UNROLL
    for (int c = 0; c < S::COUNT; c++) {
      ::store<ACCESS, smaller(S::LANES, 32)>(to, c * S::STRIDE, encode<T, S::RUN>(v + c * S::RUN));
    }
  }
};
