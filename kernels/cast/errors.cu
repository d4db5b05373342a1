// The search's pass over blocks that are larger than a tile.
//
// Layout: that of regions.cuh. `maxima` is in one part. The results are partial sums of squared errors, with
// a plane for each candidate. A thread has no registers for them all, so it reads its tiles once for each.
#include "cast/regions.cuh"
#include "cast/search.cuh"

template <class Config>
struct Errors : Regions<Config> {
  using Base = Regions<Config>;
  using Block = Base::Block;
  using Blocks = Base::Blocks;
  using Code = Config::Code;
  using Search = ::Search<typename Base::Tile, Block, typename Config::Rule, Code, typename Config::Factors>;

  Maxima<const u32> maxima;

  DEVICE void run() const {
    auto share = this->share();
    await_previous_kernel();

    typename Search::Extents extents = {};
    Blocks::each([&](int r, int i) {
      if (Block block(this->origin(share.region), r, i); block.exists(this->shape)) {
        UNROLL
        for (int side = 0; side < SIDES_OF<Code>; side++)
          extents(r, i).sides[side] = read<u32>(maxima.address(0, side, block.index()));
      }
    });
    Search search(extents, {}, Base::Input::GAIN);
    ROLLED
    for (int candidate = 0; candidate < Config::Factors::COUNT; candidate++) {
      auto trials = search.trials(factor_of<typename Config::Factors>(candidate));
      typename Search::Sums sums = {};
      this->each_fragment(share, [&](const auto& fragment, Coord at, Shape live) {
        search.add_errors(sums, trials, fragment, at.col < live.cols);
      });
      Search::fold_threads(sums);
      this->store(share, candidate, [&](int r, int i) { return sums(r, i); });
    }
  }
};
