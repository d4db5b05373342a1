// What the passes over blocks that are larger than a tile have in common.
//
// Layout: the tiles of x that share their scales form a region. `results.parts` CTAs stride through each
// region, a tile at a time, and each writes its own part of the results: no atomics, so nothing has to be
// zeroed first.
#pragma once
#include "cast/input.cuh"

template <class Config>
struct Regions {
  using Tile = Tiling<typename Config::Tile>;
  using Block = ::Block<typename Config::Block>;
  using Blocks = ::Blocks<Tile, Block>;
  using Input = ::Input<Tile, typename Config::Input>;
  static constexpr bool MASKED = USED<typename Config::Mask>;
  static_assert(Tile::PER_CTA == 1);

  Shape shape;
  FastDivmod regions;
  i64 tiles;                     // in a region
  Tile::Grid region_grid, grid;  // regions in the array, and tiles in a region
  Input input;
  Mask<typename Config::Mask> mask;
  Maxima<u32> results;

  // A CTA's.
  struct Share {
    i64 part;
    Coord region;
  };

  DEVICE Share share() const {
    i64 part = blockIdx.x;
    Coord region = region_grid[regions.divmod(part)];
    return {part, region};
  }

  DEVICE Coord origin(Coord region, Coord tile = {}) const {
    return Tile::origin({region.batch + tile.batch, i64(region.row * grid.down.value) + tile.row,
                         i64(region.col * grid.across.value) + tile.col});
  }

  // As `Input::each_fragment`, for all the tiles of a share.
  DEVICE void each_fragment(Share share, auto f) const {
    if constexpr (MASKED && Block::ONE_SCALE) {
      each_live_tile<Tile, Block>(mask, shape, grid.across,
                                  [&](Coord at, Shape live) { input.each_fragment(at, live, f); });
    } else {
      Shape live = mask.shape(shape, share.region.batch);
      for (i64 tile = share.part; tile < tiles; tile += results.parts) {
        Coord at = origin(share.region, grid[tile]);
        // A tile's threads leave together, since a rotation shuffles among them.
        if (MASKED && at.row / Tile::ROWS * Tile::ROWS >= live.rows) break;
        input.each_fragment(at, live, f);
      }
    }
  }

  // Writes `word(r, i)` for each of the region's blocks.
  DEVICE void store(Share share, int plane, auto word) const {
    Blocks::each([&](int r, int i) {
      if (Block block(origin(share.region), r, i); block.is_mine(shape))
        write<u32>(results.address(share.part, plane, block.index()), word(r, i));
    });
  }
};
