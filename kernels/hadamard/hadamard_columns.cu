// The Hadamard transform down columns.
//
// Layout: x and y are (batch, rows, cols), contiguous along their rows. A CTA, or a cluster, takes whole
// blocks, BREADTH columns wide. Its positions run across those columns, row after row, so the levels leave
// the strides below BREADTH alone.
#include "common/tile.cuh"
#include "hadamard/cluster.cuh"

template <class Config>
struct HadamardColumns {
  using Transform = AnyTransform<typename Config::Transform>;
  using Last = Transform::Last;
  using X = Config::X::Element;
  using Y = Config::Y::Element;
  static constexpr int BREADTH = Config::BREADTH, HEIGHT = Transform::TILE / BREADTH;
  static constexpr int AHEAD = Transform::PREFETCH_DISTANCE, CLUSTER = Config::Transform::CLUSTER;
  static_assert(Transform::THREADS == Config::THREADS);
  static_assert(Last::STRIDE % BREADTH == 0, "a group's runs lie whole rows apart");

  // An array from one of a tile's positions on. A group lies within a block, so all its rows exist or none.
  template <class T>
  struct Strip {
    using Value = Held<X>;

    Line<T> first;
    i64 stride;

    DEVICE Line<T> line(int at) const { return {first.start + at / BREADTH * stride, 1, first.length}; }

    template <int N>
    DEVICE Pack<Value, N> load(int at) const {
      return ::load<Config::X::ACCESS, N>(line(at), 0);
    }
  };

  Shape shape;
  Grid<u32> grid;
  TiledArray<typename Config::X, const X> x;
  Transform transform;
  float scale;
  TiledArray<typename Config::Y, Y> y;

  template <class Array, class T>
  DEVICE Strip<T> strip(TiledArray<Array, T> array, Coord tile, u32 position, bool inside = true) const {
    i64 row = tile.row * HEIGHT + position / BREADTH, col = tile.col * BREADTH + position % BREADTH;
    T* start = array.data + array.strides.offset(tile.batch, row) + col;
    i64 length = inside && row < shape.rows ? shape.cols - col : 0;
    return {{start, 1, length}, array.strides.row};
  }

  // The grid numbers clusters, whose tiles lie one below another.
  DEVICE Coord tile_of(u32 cta) const {
    Coord whole = grid[cta / CLUSTER];
    return {whole.batch, whole.row * CLUSTER + cta % CLUSTER, whole.col};
  }

  DEVICE void run() {
    u32 rank = blockIdx.x % CLUSTER;
    Coord tile = tile_of(blockIdx.x), origin = tile_of(blockIdx.x - rank);
    transform.table.phase = rank * Transform::TILE;
    await_previous_kernel();

    auto reader = [&](u32 start, bool inside) { return strip(x, origin, start, inside); };
    auto fetch_ahead = [&] {
      if (AHEAD == 0 || blockIdx.x + AHEAD >= gridDim.x) return;
      Coord later = tile_of(blockIdx.x + AHEAD);
      for (u32 row = threadIdx.x; row < HEIGHT; row += Config::THREADS) {
        auto line = strip(x, later, row * BREADTH).first;
        if (line.length > 0) prefetch(line.start);
      }
    };
    transform.begin(reader, fetch_ahead);
    transform.finish(scale, [&](u32 start, const float* v) {
      auto out = strip(y, tile, start);
      UNROLL
      for (int i = 0; i < Last::VALUES; i += Last::RUN) {
        store<Config::Y::ACCESS, 1>(out.line(Last::offset(i)), 0, encode<Y, Last::RUN>(v + i));
      }
    });
  }
};
