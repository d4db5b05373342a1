// RMSNorm with no cast after it.
//
// Layout: x and y are (batch, rows, cols), in the tiles and segments of norm.cuh.
#include "cast/input.cuh"

template <class Config>
struct RmsNorm {
  using Tile = Tiling<typename Config::Tile>;

  Shape shape;
  Tile::Grid grid;
  Input<Tile, typename Config::Input> input;
  TileWriter<Tile, typename Config::Y> y;

  DEVICE void run() const {
    Coord at = Tile::origin(grid[Tile::index()]);
    await_previous_kernel();
    input.each_fragment(at, shape,
                        [&](const auto& fragment, Coord at, Shape) { y.store(shape, at, fragment); });
  }
};
