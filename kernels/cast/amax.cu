// The first pass over blocks that are larger than a tile.
//
// Layout: that of regions.cuh. The results are partial maxima, with a plane for each side of an extent.
#include "cast/regions.cuh"

template <class Config>
struct Amax : Regions<Config> {
  using Blocks = Regions<Config>::Blocks;

  DEVICE void run() const {
    auto share = this->share();
    await_previous_kernel();

    typename Blocks::template Each<Extent<Config::SIDES>> extents = {};
    this->each_fragment(share, [&](const auto& fragment, Coord, Shape) {
      Blocks::fold_fragment(extents, fragment, Regions<Config>::Input::GAIN);
    });
    Blocks::fold_threads(extents);
    UNROLL
    for (int side = 0; side < Config::SIDES; side++)
      this->store(share, side, [&](int r, int i) { return extents(r, i).sides[side]; });
  }
};
