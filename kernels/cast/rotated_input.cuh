// A cast's input, through a rotation whose blocks are too wide or irregular for hadamard/lanes.cuh.
//
// Layout: a tile is a piece of one row, or under a Norm all of it. The transform's last level leaves a pack
// with each thread, and takes several iterations if the tile is short of threads.
#pragma once
#include "cast/blocks.cuh"
#include "cast/norm.cuh"
#include "formats/gates.cuh"
#include "hadamard/transform.cuh"

// The tile in which a row's squares are summed.
template <int COUNT>
struct VectorTile {
  static constexpr int PACK = 8, THREADS = COUNT, THREADS_ACROSS = COUNT, PACK_STRIDE = COUNT * PACK;
  static constexpr int ROWS = 1, THREAD_ROWS = 1, THREAD_PACKS = 1;
};

// As a LineReader, with a norm in place of a gate.
template <class Norm, class Row, class Weights>
struct NormReader {
  using Value = Row::Value;

  const Norm& norm;
  float gain;
  Row h;
  Weights weights;

  template <int N>
  DEVICE Pack<Value, N> load(int at) const {
    if constexpr (Norm::WEIGHTED) {
      return norm.normalized(h.template load<N>(at), gain, weights.template load<N>(at));
    } else {
      return norm.normalized(h.template load<N>(at), gain);
    }
  }
};

template <class Tile, class Config>
struct RotatedInput {
  using Rotation = Transform<typename Config::Rotation, Tile::PER_CTA>;
  using Last = Rotation::Last;
  using Gate = Config::Gate;
  using Vectors = VectorTile<Tile::THREADS>;
  using Norm = ::Norm<Vectors, typename Config::Norm>;
  using X = Config::X::Element;
  static constexpr float GAIN = Config::GAIN;  // 1 / sqrt(the rotation's block)
  static constexpr int TILE = Rotation::TILE, PACK = Tile::PACK;
  static constexpr i64 BLOCK_COLS = Config::BLOCK_COLS;
  static_assert(Tile::ROWS == 1 && Tile::COLS == TILE && Tile::THREADS == Rotation::THREADS);
  static_assert(Last::VALUES == PACK && Last::RADIX == 1, "the last level leaves consecutive values");

  TileReader<Vectors, typename Config::X> x;
  Norm norm;
  Rotation rotation;

  DEVICE void prefetch(Coord at, Shape shape) const {
    auto row = x.row(shape, at.batch, at.row);
    UNROLL
    for (int i = 0; i < Rotation::template ITERATIONS<Last>; i++, at.col += Tile::PACK_STRIDE) {
      if (at.col < row.length) ::prefetch(row.start + at.col);
    }
  }

  DEVICE void each_fragment(Coord at, Shape shape, auto f) const {
    u32 thread = Rotation::thread();
    Piece piece = {shape, {at.batch, at.row, Tile::WHOLE_ROWS ? 0 : at.col - thread * PACK}};
    shape.cols = Tile::WHOLE_ROWS ? TILE : smaller(shape.cols, piece.first.col + TILE);
    bool has_row = at.batch < shape.batches && at.row < shape.rows;
    piece.length = has_row ? larger(shape.cols - piece.first.col, 0ll) : 0;
    rotation.begin(source(piece), [&] { fetch_ahead(piece); });
    ROLLED
    for (int i = 0; i < Rotation::template ITERATIONS<Last>; i++, at.col += Tile::PACK_STRIDE) {
      // Left-over warps stay only to meet the barriers of a WHOLE block, with zeros. Left-over lanes repeat
      // their warp's last pack, which changes no maximum unless they share a block with other values.
      u32 group = i * Tile::THREADS + thread;
      bool idle = Tile::THREADS > 32 && group / 32 * 32 * PACK >= TILE;
      if (idle && BLOCK_COLS != WHOLE) break;
      float v[PACK] = {};
      if (!idle && (BLOCK_COLS == WHOLE || TILE % BLOCK_COLS == 0 || group * PACK < TILE)) {
        rotation.finish_group(smaller<u32>(group, TILE / PACK - 1), v);
      }
      f(Fragment<Tile, float32>{{{encode<float32, PACK>(v)}}}, at, shape);
    }
    if constexpr (Tile::LOOPED) Rotation::template sync_levels<Last, typename Rotation::First>();
  }

  // A tile's place in the whole array.
  struct Piece {
    Shape whole;
    Coord first;
    int length;
  };

  // One array's part of a piece, from a position on.
  template <class ItsGate = void, class Array, class T>
  static DEVICE auto reader(const TiledArray<Array, T>& array, Piece piece, u32 start, bool inside) {
    // A group lies within whole blocks, unless they are shorter than a run that is not aligned.
    int rest =
        Config::X::ACCESS == Access::Aligned ? (start < piece.length ? TILE : 0) : piece.length - int(start);
    auto row = array.row(piece.whole, piece.first.batch, piece.first.row);
    i64 col = piece.first.col + start;
    using Reader = LineReader<typename Array::Element, Array::ACCESS, ItsGate>;
    return Reader{{row.start + col * row.step, row.step, inside ? rest : 0}, col, piece.whole.cols};
  }

  // What the transform reads: x, through a gate or a norm. Under a norm, the whole CTA must call this.
  DEVICE auto source(Piece piece) const {
    if constexpr (USED<typename Config::Norm>) {
      Coord at = {piece.first.batch, piece.first.row, Rotation::thread() * Vectors::PACK};
      return [=, this, gain = norm.gain_of_row(x, at, piece.whole)](u32 start, bool inside) {
        auto h = reader(either<Norm::ADDS>(norm.sum, x), piece, start, inside);
        auto weights = reader(either<Norm::WEIGHTED>(norm.weight, x), piece, start, inside);
        return NormReader<Norm, decltype(h), decltype(weights)>{norm, gain, h, weights};
      };
    } else {
      return [=, this](u32 start, bool inside) { return reader<Gate>(x, piece, start, inside); };
    }
  }

  // Prefetches the same piece of a later row. Here the distance counts rows, not tiles.
  DEVICE void fetch_ahead(Piece piece) const {
    constexpr int AHEAD = Rotation::PREFETCH_DISTANCE;
    auto [batch, row, col] = piece.first;
    if (AHEAD == 0 || Rotation::thread() > 0 || piece.length == 0 || row + AHEAD >= piece.whole.rows) return;
    auto fetch = [&](const auto& array, i64 col, int length) {
      prefetch_range(array.data + array.strides.offset(batch, row + AHEAD) + col, length * sizeof(X));
    };
    if constexpr (!USED<Gate>) {
      fetch(x, col, piece.length);
    } else if constexpr (Gate::INTERLEAVED) {
      fetch(x, 2 * col, 2 * piece.length);
    } else {
      fetch(x, col, piece.length);
      fetch(x, col + piece.whole.cols, piece.length);
    }
    if constexpr (requires { requires Norm::ADDS; }) fetch(norm.residual, col, piece.length);
  }
};
