// What the passes of a cast read: tiles of x, perhaps gated, perhaps rotated, perhaps of live rows only.
//
// With a Gate, a row is twice as long as its shape says: the gate, then what it multiplies.
#pragma once
#include "cast/blocks.cuh"
#include "common/mask.cuh"
#include "formats/gates.cuh"
#include "hadamard/transform.cuh"

// `each_fragment(at, shape, f)` calls `f(fragment, at, shape)` for this thread's share of a tile. The whole
// CTA must call it. Values are yet to be multiplied by GAIN, which is cheaper to apply to their scales.
template <class Tile, class Config>
struct Input {
  using Gate = Config::Gate;
  using Value = Held<typename Config::X::Element>;
  static constexpr float GAIN = 1;

  TileReader<Tile, typename Config::X> x;

  // Into L2, which is safe whatever the previous kernel still writes.
  DEVICE void prefetch(Coord at, Shape shape) const { x.prefetch(shape, at); }

  DEVICE void each_fragment(Coord at, Shape shape, auto f) const {
    auto fragment = x.load(shape, at);
    if constexpr (USED<Gate>) {
      auto ups = x;
      ups.data += shape.cols * x.strides.col;
      auto up = ups.load(shape, at);
      UNROLL
      for (int r = 0; r < Tile::THREAD_ROWS; r++) {
        UNROLL
        for (int p = 0; p < Tile::THREAD_PACKS; p++) {
          fragment.packs[r][p] = gated<Gate>(fragment.packs[r][p], up.packs[r][p]);
        }
      }
    }
    f(fragment, at, shape);
  }
};

// A rotated tile is a piece of one row. The transform's last stage leaves a pack with each thread, and takes
// several iterations if the tile is short of threads.
template <class Tile, class Config>
  requires USED<typename Config::Rotation>
struct Input<Tile, Config> {
  using Rotation = Transform<typename Config::Rotation, Tile::PER_CTA>;
  using Last = Rotation::Last;
  using Gate = Config::Gate;
  using X = Config::X::Element;
  using Value = float32;
  static constexpr float GAIN = Config::GAIN;  // 1 / sqrt(the rotation's block)
  static constexpr int TILE = Rotation::TILE, PACK = Tile::PACK;
  static constexpr i64 BLOCK_COLS = Config::BLOCK_COLS;
  static_assert(Tile::ROWS == 1 && Tile::COLS == TILE && Tile::THREADS == Rotation::THREADS);
  static_assert(Last::VALUES == PACK && Last::RADIX == 1, "the last stage leaves consecutive values");

  TileReader<Tile, typename Config::X> x;
  Rotation rotation;

  DEVICE void prefetch(Coord, Shape) const {}  // a tile prefetches for a later one

  DEVICE void each_fragment(Coord at, Shape shape, auto f) const {
    constexpr Access ACCESS = Config::X::ACCESS;
    constexpr int AHEAD = Rotation::PREFETCH_DISTANCE;
    u32 thread = Rotation::thread();
    i64 first = Tile::WHOLE_ROWS ? 0 : at.col - thread * PACK, up = shape.cols;
    shape.cols = Tile::WHOLE_ROWS ? TILE : smaller(shape.cols, first + TILE);
    auto row = x.row(shape, at.batch, at.row);
    int length = larger(row.length - first, 0ll);
    row.start += first * row.step;

    auto source = [&](u32 start, bool inside) {
      // A group lies within whole blocks, unless they are shorter than a run that is not aligned.
      int rest = ACCESS == Access::Aligned ? (start < length ? TILE : 0) : length - int(start);
      return LineReader<X, ACCESS, Gate>{{row.start + start * row.step, row.step, inside ? rest : 0}, up};
    };
    rotation.begin(source, [&] {
      if (AHEAD > 0 && thread == 0 && length > 0 && at.row + AHEAD < shape.rows) {
        UNROLL
        for (int half = 0; half <= USED<Gate>; half++) {
          prefetch_range(row.start + AHEAD * x.strides.row + half * up, length * sizeof(X));
        }
      }
    });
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
      f(Fragment<Tile, Value>{{{encode<Value, PACK>(v)}}}, at, shape);
    }
    if constexpr (Tile::LOOPED) Rotation::template sync_stages<Last, typename Rotation::First>();
  }
};

// Calls `f(at, shape)` for this thread's share of the tiles with live rows, of which so many lie `across`.
template <class Tile, class Block>
DEVICE void each_live_tile(const auto& mask, Shape whole, FastDivmod across, auto f) {
  static_assert(Tile::LOOPED);
  auto jobs_for = [&](u32 rows) {
    // With no rows, a WHOLE block still needs its scale.
    u32 down = (larger<u32>(rows, Block::ROWS == WHOLE) + Tile::ROWS - 1) / Tile::ROWS;
    return u32((u64(down) * u32(across.value) + Tile::PER_CTA - 1) / Tile::PER_CTA);
  };
  mask.each_job(whole, blockIdx.x, gridDim.x, jobs_for, [&](LiveRows live, u32 job) {
    typename Tile::Index row = Tile::index(job), col = across.divmod(row);
    f(Tile::origin({live.batch, i64(row), i64(col)}), Shape{whole.batches, live.rows, whole.cols});
  });
}
