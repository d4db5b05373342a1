// The first pass of a rule with two levels: the largest magnitude in the blocks that are wholly finite.
//
// Layout: the CTAs stride through the tiles of x, which hold whole blocks. `maxima` has a word for each warp.
// In a STACKED call each batch has CTAs of its own, as many as `parts`.
#include "cast/input.cuh"

template <class Config>
struct FiniteAmax {
  using Tile = Tiling<typename Config::Tile>;
  using Block = ::Block<typename Config::Block>;
  using Blocks = ::Blocks<Tile, Block>;
  using Input = ::Input<Tile, typename Config::Input>;
  static_assert(Tile::LOOPED);

  Shape shape;
  Tile::Grid grid;
  i64 jobs;  // of the array, or of a batch
  FastDivmod parts;
  Input input;
  Mask<typename Config::Mask> mask;
  u32* maxima;

  DEVICE void run() const {
    u32 largest = 0;
    auto fold_tile = [&](Coord at, Shape live) {
      input.each_fragment(at, live, [&](const auto& fragment, Coord, Shape) {
        typename Blocks::template Each<Extent<1>> extents = {};
        Blocks::fold_fragment(extents, fragment, Input::GAIN);
        Blocks::fold_threads(extents);
        Blocks::each([&](int r, int i) {
          u32 amax = extents(r, i).sides[0];
          largest = larger(largest, amax < EXPONENT ? amax : 0);
        });
      });
    };

    await_previous_kernel();
    if constexpr (Config::STACKED) {
      u32 batch = blockIdx.x, job = parts.divmod(batch);
      for (Shape live = mask.shape(shape, batch); job < jobs; job += parts.value) {
        typename Tile::Index row = Tile::index(job), col = grid.across.divmod(row);
        fold_tile(Tile::origin({batch, i64(row), i64(col)}), live);
      }
    } else if constexpr (USED<typename Config::Mask>) {
      each_live_tile<Tile, Block>(mask, shape, grid.across, fold_tile);
    } else {
      for (u32 job = blockIdx.x; job < jobs; job += gridDim.x)
        fold_tile(Tile::origin(grid[Tile::index(job)]), shape);
    }
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) largest = max_with_lane(largest, distance);
    if (threadIdx.x % 32 == 0) write(maxima + (blockIdx.x * Config::THREADS + threadIdx.x) / 32, largest);
  }
};
