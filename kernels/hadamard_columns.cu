// The Hadamard transform down the columns of an array, one tile a thread block. A tile's positions run along
// BREADTH neighbouring columns, row after row, so its stages leave the digits below BREADTH alone.
#include "transform.cuh"

struct Args {
  Shape shape;
  Divisor down, across;
  Strides x, y;
  i64 scale;  // float32 bits
};

// An array from one of a tile's positions on. A group lies within a block, so all its rows exist or none.
template <class T, Access ACCESS>
struct Strip {
  using Value = Held<X_TYPE>;

  Line<T> first;
  i64 stride;

  DEVICE Strip(T* data, Strides strides, Shape shape, Place tile, u32 position, bool inside)
      : stride(strides.row) {
    i64 row = tile.row * (TILE / BREADTH) + position / BREADTH, col = tile.col * BREADTH + position % BREADTH;
    first = {data + strides.offset(tile.batch, row) + col, 1,
             inside && row < shape.rows ? shape.cols - col : 0};
  }

  // A group's runs lie whole rows apart.
  DEVICE Line<T> line(int at) const { return {first.start + at / BREADTH * stride, 1, first.length}; }

  template <int N>
  DEVICE Pack<Value, N> load(int at) const {
    return ::load<ACCESS, N>(line(at), 0);
  }
};

DEVICE Place tile_of(u32 block, const Args& args) {
  u32 col = args.across.split(block), row = args.down.split(block);
  return {block, row, col};
}

KERNEL(hadamard_columns, const X_TYPE* x, const u32* constants, Y_TYPE* y) {
  using In = Strip<const X_TYPE, X_ACCESS>;
  Place tile = tile_of(blockIdx.x, args);
  Table table = {constants, 0};
  await_previous_kernel();

  auto reader = [&](u32 start, bool inside) { return In(x, args.x, args.shape, tile, start, inside); };
  begin_transform(reader, table, [&] {
    if (AHEAD == 0 || blockIdx.x + AHEAD >= gridDim.x) return;
    Place later = tile_of(blockIdx.x + AHEAD, args);
    for (u32 row = threadIdx.x; row < TILE / BREADTH; row += THREADS) {
      auto line = In(x, args.x, args.shape, later, row * BREADTH, true).first;
      if (line.length > 0) prefetch(line.start);
    }
  });
  finish_tile(table, __uint_as_float(args.scale), [&](u32 start, const float* v) {
    Strip<Y_TYPE, Y_ACCESS> out(y, args.y, args.shape, tile, start, true);
    UNROLL
    for (int i = 0; i < Last::VALUES; i += Last::RUN) {
      store<Y_ACCESS, 1>(out.line(Last::offset(i)), 0, encode<Y_TYPE, Last::RUN>(v + i));
    }
  });
}
