// The Hadamard transform along rows. FINITE results saturate.
//
// Layout: the rows of the source and of y, padded to whole blocks, lie end to end (rows.cuh). A CTA takes one
// tile of that sequence: some narrow blocks, one wide block, or its part of a cluster's. The last level takes
// a radix whose runs are far apart, which keeps the stores coalesced.
#include "hadamard/cluster.cuh"
#include "hadamard/rows.cuh"

template <class Config>
struct HadamardRows {
  using Transform = AnyTransform<typename Config::Transform>;
  using Last = Transform::Last;
  using X = Config::Source::X::Element;
  using Y = Config::Y::Element;
  static constexpr int TILE = Transform::TILE, AHEAD = Transform::PREFETCH_DISTANCE;
  static_assert(Transform::THREADS == Config::THREADS);
  static_assert(Config::Y::ACCESS != Access::Shifted || TILE % (32 * Last::VALUES) == 0,
                "shifting takes whole warps");

  Source<typename Config::Source> source;
  Transform transform;
  float scale;
  PaddedArray<typename Config::Y, Y> y;

  DEVICE void run() {
    constexpr int PERIOD = Config::Transform::SIGN_PERIOD;
    i64 tile = i64(blockIdx.x) * TILE, positions = source.rows.positions;
    transform.table.phase = TILE % PERIOD == 0 ? 0 : u32(u64(tile) % PERIOD);
    // An early prefetch would cost larger tiles 2% of their rate.
    constexpr bool MAY_PREFETCH = Config::Source::X::DENSE && TILE <= 8192;
    if (MAY_PREFETCH && prefetches_early(TILE * sizeof(X))) prefetch_own_tile(tile);
    await_previous_kernel();

    u32 rank = blockIdx.x % Config::Transform::CLUSTER;
    i64 origin = tile - rank * TILE;  // of the cluster's first tile
    auto reader = [&](u32 start, bool inside) { return source.reader(origin + start, inside); };
    auto fetch_ahead = [&] {
      i64 later = tile + AHEAD * i64(TILE);
      if (AHEAD > 0 && threadIdx.x == 0 && later < positions - TILE) {
        prefetch_range(source.x.data + later / PER_ADDRESS<X>, TILE * BITS_OF<X> / 8);
      }
    };
    transform.begin(reader, fetch_ahead);
    transform.finish(scale, [&](u32 start, const float* v) {
      auto line = y.line(source.rows, tile + start, tile + start < positions);
      UNROLL
      for (int c = 0; c < Last::RADIX; c++) {
        const float* run = v + c * Last::RUN;
        auto pack = Config::FINITE ? encode_finite<Y, Last::RUN>(run) : encode<Y, Last::RUN>(run);
        store<Config::Y::ACCESS, smaller(Last::LANES, 32)>(line, c * Last::STRIDE, pack);
      }
    });
  }

  // The threads take the tile's lines of the cache in turn.
  DEVICE void prefetch_own_tile(i64 tile) const {
    constexpr int LINE = 128 / sizeof(X);
    UNROLL
    for (int first = 0; first < TILE; first += LINE * Config::THREADS) {
      u32 at = first + threadIdx.x * LINE;
      if (at < TILE && tile + at < source.rows.positions) prefetch(source.x.data + tile + at);
    }
  }
};
