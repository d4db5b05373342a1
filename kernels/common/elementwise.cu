// Moves an array, which can transpose it. With CEIL, each magnitude is rounded up to a power of two.
//
// Layout: x and y are (batch, rows, cols), with any strides. Each tile (common/tile.cuh) passes through
// registers, where a thread transposes its own fragment if one array runs down the columns.
#include "common/tile.cuh"
#include "formats/scale_rules.cuh"

template <class Config>
struct Elementwise {
  using Tile = Tiling<typename Config::Tile>;
  using Y = Config::Y::Element;

  Shape shape;
  Tile::Grid grid;
  TileReader<Tile, typename Config::X> x;
  TileWriter<Tile, typename Config::Y> y;

  DEVICE void run() const {
    Coord at = Tile::origin(grid[Tile::index()]);
    await_previous_kernel();
    auto rounded = [](float value, int, int, int) {
      if (!Config::CEIL) return value;
      u32 magnitude = __float_as_uint(value) & MAGNITUDE;
      return __uint_as_float(magnitude > EXPONENT ? QUIET_NAN : ceil_to_pow2(magnitude));
    };
    auto encoded = [](float* values, int, int) { return encode<Y, Tile::PACK>(values); };
    y.store(shape, at, convert<Y>(x.load(shape, at), rounded, encoded));
  }
};
