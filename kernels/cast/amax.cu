// The first pass over blocks that are larger than a tile.
//
// Layout: the tiles of x that share their scales form a region. `maxima.parts` CTAs stride through each
// region, a tile at a time, and each writes its own part of the maxima: no atomics, so nothing has to be
// zeroed first.
#include "cast/input.cuh"

template <class Config>
struct Amax {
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
  Maxima<u32> maxima;

  DEVICE void run() const {
    i64 part = blockIdx.x;
    Coord region = region_grid[regions.divmod(part)];
    auto origin = [&](Coord tile) {
      return Tile::origin({region.batch + tile.batch, i64(region.row * grid.down.value) + tile.row,
                           i64(region.col * grid.across.value) + tile.col});
    };
    await_previous_kernel();

    typename Blocks::template Each<Extent<Config::SIDES>> extents = {};
    auto fold_tile = [&](Coord at, Shape live) {
      input.each_fragment(at, live, [&](const auto& fragment, Coord, Shape) {
        Blocks::fold_fragment(extents, fragment, Input::GAIN);
      });
    };
    if constexpr (MASKED && Block::ONE_SCALE) {
      each_live_tile<Tile, Block>(mask, shape, grid.across, fold_tile);
    } else {
      Shape live = mask.shape(shape, region.batch);
      for (i64 tile = part; tile < tiles; tile += maxima.parts) {
        Coord at = origin(grid[tile]);
        if (MASKED && at.row >= live.rows) break;
        fold_tile(at, live);
      }
    }
    Blocks::fold_threads(extents);
    Blocks::each([&](int r, int i) {
      if (Block block(origin({}), r, i); block.is_mine(shape)) {
        UNROLL
        for (int side = 0; side < Config::SIDES; side++)
          write(maxima.address(part, side, block.index()), extents(r, i).sides[side]);
      }
    });
  }
};
