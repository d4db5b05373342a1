// Ends the search over blocks that are larger than a tile: `best` is `maxima` times the factor with the least
// error, so that an ordinary cast gives those scales.
//
// Layout: a warp takes a block, and each lane adds up one candidate's parts of `errors`. Planes are dense.
#include "cast/search.cuh"

template <class Config>
struct LeastError {
  using Factors = Config::Factors;
  static_assert(Factors::COUNT <= 32);

  i64 blocks;
  Maxima<const u32> maxima, errors;
  Maxima<u32> best;

  DEVICE void run() const {
    Coord block = {0, 0, (i64(blockIdx.x) * Config::THREADS + threadIdx.x) / 32};
    int lane = threadIdx.x % 32;
    await_previous_kernel();
    if (block.col >= blocks) return;

    float sum = 0;
    if (lane < Factors::COUNT) {
      for (i64 part = 0; part < errors.parts; part++) sum += read<float>(errors.address(part, lane, block));
    }
    Best found;
    ROLLED
    for (int candidate = 0; candidate < Factors::COUNT; candidate++)
      found.offer(factor_of<Factors>(candidate), __shfl_sync(~0u, __float_as_uint(sum), candidate));
    if (lane < Config::SIDES) {
      write(best.address(0, lane, block), times(read<u32>(maxima.address(0, lane, block)), found.factor));
    }
  }
};
