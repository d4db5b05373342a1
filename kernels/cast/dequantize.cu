// Multiplies codes, less any zero points, by their scales.
//
// Layout: the codes and y are (batch, rows, cols), in the same tiles (common/tile.cuh). Packs are sized for
// y, which is most of the traffic. Rows beyond a mask are not read, and become zeros.
#include "cast/blocks.cuh"
#include "common/mask.cuh"

template <class Config>
struct Dequantize {
  using Tile = Tiling<typename Config::Tile>;
  using Block = ::Block<typename Config::Scales::Block>;
  using Blocks = ::Blocks<Tile, Block>;
  using Code = Config::Codes::Element;
  using Y = Config::Y::Element;
  static constexpr bool ALIGNED = Config::Codes::ACCESS == Access::Aligned && !Config::Codes::TRANSPOSED;
  static_assert(Block::ROWS == 1 || Block::ROWS % Tile::THREAD_ROWS == 0,
                "a thread's rows share their block");

  Shape shape;
  Tile::Grid grid;
  TileReader<Tile, typename Config::Codes> codes;
  ScaleReader<typename Config::Scales> scales;
  Mask<typename Config::Mask> mask;
  TileWriter<Tile, typename Config::Y> y;

  DEVICE void run() const {
    Coord at = Tile::origin(grid[Tile::index()]);
    // With zero points, the addresses would crowd the registers.
    if constexpr (ALIGNED && !USED<typename Config::Mask> && !HAS_ZERO_POINT<Code>) {
      if (prefetches_early(Config::THREADS * sizeof(Fragment<Tile, Y>))) codes.prefetch(shape, at);
    }
    await_previous_kernel();
    Shape live = mask.shape(shape, at.batch);
    // The codes take longer to come than the scales, but only aligned loads leave others free to follow.
    Fragment<Tile, Code> fragment;
    if constexpr (ALIGNED) fragment = codes.load(live, at);
    float tensor_scale = scales.tensor_scale(nearest_batch(at, live));

    typename Blocks::template Each<float> scale[Tile::THREAD_PACKS], zero[Tile::THREAD_PACKS];
    UNROLL
    for (int p = 0; p < Tile::THREAD_PACKS; p++) {
      Blocks::each([&](int r, int i) {
        Block block(at, r, p * Tile::PACK_STRIDE + i);
        scale[p](r, i) = block.exists(live) ? scales.load(block.index(), tensor_scale) : 0;
        zero[p](r, i) = block.exists(live) ? scales.zero_points.load(block.index()) : 0;
      });
    }
    if constexpr (!ALIGNED) fragment = codes.load(live, at);

    auto scaled = [&](float code, int r, int p, int i) {
      if (USED<typename Config::Mask> && at.row + r >= live.rows) return 0.f;
      if constexpr (HAS_ZERO_POINT<Code>) code = subtract(code, zero[p](r, i));
      return multiply(code, scale[p](r, i));
    };
    auto encoded = [](float* values, int, int) { return encode_finite<Y, Tile::PACK>(values); };
    y.store(shape, at, convert<Y>(fragment, scaled, encoded));
  }
};
