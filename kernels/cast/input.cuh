// What the passes of a cast read: tiles of x, perhaps gated or normalized, perhaps rotated after that,
// perhaps of live rows only.
#pragma once
#include "cast/rotated_input.cuh"
#include "common/mask.cuh"
#include "hadamard/lanes.cuh"

// The fragments stay in the registers that they were loaded into, even through a rotation of narrow blocks.
template <class Tile, class Config>
struct DirectInput {
  using Lanes = LaneTransform<Tile, typename Config::Lanes>;
  static constexpr float GAIN = Lanes::GAIN;

  TileReader<Tile, typename Config::X> x;
  Norm<Tile, typename Config::Norm> norm;
  Lanes lanes;

  // Into L2, which is safe whatever the previous kernel still writes.
  DEVICE void prefetch(Coord at, Shape shape) const { x.prefetch(shape, at); }

  DEVICE void each_fragment(Coord at, Shape shape, auto f) const {
    auto rotate = [&](const auto& fragment, Coord at) { f(lanes.forward(fragment), at, shape); };
    if constexpr (USED<typename Config::Norm>) {
      norm.each_fragment(x, at, shape, rotate);
    } else if constexpr (USED<typename Config::Gate>) {
      rotate(load_gated<typename Config::Gate>(x, shape, at), at);
    } else {
      rotate(x.load(shape, at), at);
    }
  }
};

// `each_fragment(at, shape, f)` calls `f(fragment, at, shape)` for this thread's share of a tile. The whole
// CTA must call it. Values are yet to be multiplied by GAIN, which is cheaper to apply to their scales.
template <class Tile, class Config>
using Input = Either<USED<typename Config::Rotation>, RotatedInput<Tile, Config>, DirectInput<Tile, Config>>;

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
