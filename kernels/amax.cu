// The first pass over blocks that are larger than a tile.
//
// The tiles that share their scales form a region. Several teams take turns through a region, and each
// writes a partial maximum for every block: no atomics, so nothing has to be zeroed first.
#include "reduce.cuh"

using In = Tiled<X_TYPE, X_ACCESS, X_TRANSPOSED>;

struct Args {
  Shape shape;
  Divisor regions;
  Grid region_grid, tile_grid;  // regions in the array, and tiles in a region
  i64 tiles;                    // in a region
  Strides x, maxima;
  i64 part_stride, parts;
};

extern "C" __global__ void __launch_bounds__(THREADS) amax(const In::Element* x, u32* maxima, Args args) {
  i64 part = blockIdx.x;
  Place region = args.region_grid[args.regions.split(part)];
  auto place = [&](Place tile) {
    return thread_place({region.batch + tile.batch, i64(region.row * args.tile_grid.down.value) + tile.row,
                         i64(region.col * args.tile_grid.across.value) + tile.col});
  };
  await_previous_kernel();

  PerBlock<u32> amax = {};
  for (i64 tile = part; tile < args.tiles; tile += args.parts) {
    fold_fragment(amax, In::load(x, args.x, args.shape, place(args.tile_grid[tile])));
  }
  fold_team(amax);
  each_block([&](int r, int i) {
    Block block(place({}), r, i);
    if (block.is_mine(args.shape))
      write(maxima + part * args.part_stride + block.offset(args.maxima), amax(r, i));
  });
}
