// From an array to its scales and codes, in registers. The kernels that include this say where they go.
//
// Layout: x is (batch, rows, cols), in tiles (common/tile.cuh). A tile stays in registers between finding its
// scales and encoding it, so memory is read once.
#pragma once
#include "cast/input.cuh"
#include "cast/search.cuh"
#include "formats/noise.cuh"
#include "formats/scale_rules.cuh"

// Where the scales come from. With two levels, tiles always hold whole blocks, and this is of the tensor
// scale.
enum class ScaleSource {
  Tile,      // the tile holds whole blocks
  Maxima,    // a first pass left `maxima`, in no parts if the array is one tile
  Buffer,    // each batch has one of `given_scales`
  Argument,  // `given_scale` is the only one
};

template <class Config>
struct Cast {
  using Tile = Tiling<typename Config::Tile>;
  using Block = ::Block<typename Config::Block>;
  using Blocks = ::Blocks<Tile, Block>;
  using Input = ::Input<Tile, typename Config::Input>;
  using X = Config::Input::X;
  using Code = Config::Code;
  using Rule = Config::Rule;
  using Extents = Blocks::template Each<Extent<SIDES_OF<Code>>>;

  static constexpr ScaleSource SOURCE = Config::SOURCE;
  static constexpr bool MASKED = USED<typename Config::Mask>, STOCHASTIC = USED<typename Config::Noise>;
  static constexpr bool TWO_LEVELS = HAS_TWO_LEVELS<Rule>,
                        IN_TILE = TWO_LEVELS || SOURCE == ScaleSource::Tile;
  static constexpr bool COMPUTED = IN_TILE || SOURCE == ScaleSource::Maxima;
  static constexpr bool IN_ORDER = !MASKED && SOURCE != ScaleSource::Maxima;  // CTA i takes job i
  static constexpr bool SEARCHES = USED<typename Config::Factors>;
  static_assert(IN_TILE || !SEARCHES, "larger blocks are searched in passes of their own");

  Shape shape;
  Tile::Grid grid;
  Input input;
  Mask<typename Config::Mask> mask;
  Noise<Tile, typename Config::Noise> noise;
  float floor;  // under a block's largest magnitude
  Maxima<const u32> maxima;
  FastDivmod sharing;  // in a STACKED call, how many batches share each of the maxima of two levels
  PerBatch<float> given_scales;
  float given_scale;

  // Of a thread's blocks.
  struct Scaling {
    Blocks::template Each<float> scale, inverse, zero;
  };

  // Calls `f(fragment, at, live, tensor)` for this thread's share of the array, with the scale of its batch.
  DEVICE void each_fragment(auto f) const {
    auto take_tile = [&](Coord at, Shape live) {
      Scale tensor = {};
      if constexpr (TWO_LEVELS || !COMPUTED) tensor = plain_scale(tensor_scale(nearest_batch(at, live)));
      input.each_fragment(at, live, [&](const auto& fragment, Coord at, Shape live) {
        prefetch_later_tile();
        f(fragment, at, live, tensor);
      });
    };
    Coord at = origin();
    constexpr bool PLAIN_ROWS = Tile::THREADS_DOWN == 1 && X::ACCESS == Access::Aligned && !X::TRANSPOSED;
    if constexpr (PLAIN_ROWS && IN_ORDER && !USED<typename Config::Input::Gate>) {
      // Short packs are for latency, and asking whether to prefetch would add a twentieth to it.
      Tile::PACK == 8 ? input.prefetch(at, shape) : prefetch_early(at);
    }
    await_previous_kernel();
    if constexpr (MASKED) {
      each_live_tile<Tile, Block>(mask, shape, grid.across, take_tile);
    } else {
      take_tile(at, shape);
    }
  }

  // A second pass runs backwards, to begin with what the first left in the L2 cache.
  DEVICE Coord tile_of(u32 cta) const {
    return grid[Tile::index(SOURCE == ScaleSource::Maxima ? gridDim.x - 1 - cta : cta)];
  }

  // Of this thread's fragment.
  DEVICE Coord origin() const { return Tile::origin(tile_of(blockIdx.x)); }

  DEVICE void prefetch_early(Coord at) const {
    constexpr u32 BYTES = Tile::PER_CTA * Tile::ROWS * Tile::COLS * sizeof(Held<typename X::Element>);
    if (X::ACCESS != Access::Strided && !X::TRANSPOSED && prefetches_early(BYTES)) input.prefetch(at, shape);
  }

  // Few large tiles fit on a multiprocessor, and none loads while it is cast.
  DEVICE void prefetch_later_tile() const {
    if constexpr (Tile::AHEAD > 0) {
      u32 later = blockIdx.x + Tile::AHEAD;
      if (later < gridDim.x) input.x.prefetch_tile(shape, tile_of(later));
    }
  }

  // The one scale of a batch, or the one above its blocks' scales.
  DEVICE float tensor_scale(i64 batch) const {
    if constexpr (SOURCE == ScaleSource::Maxima) {
      if constexpr (Config::STACKED) sharing.divmod(batch);
      return Rule::tensor_scale(read<u32>(maxima.data + (Config::STACKED ? batch : 0)));
    }
    return SOURCE == ScaleSource::Buffer ? valid_or_nan(given_scales[batch]) : given_scale;
  }

  DEVICE Scaling scaling_of(const auto& fragment, Coord at, Shape live, Scale tensor) const {
    Extents extents = {};
    if constexpr (COMPUTED) find_extents(extents, fragment, at, live);
    if constexpr (SEARCHES) {
      Search<Tile, Block, Rule, Code, typename Config::Factors> search(extents, tensor, Input::GAIN);
      extents = search.best_extents(fragment, at.col < live.cols);
    }
    Scaling scaling;
    Blocks::each([&](int r, int i) {
      Scale found = COMPUTED ? scale_for<Rule, Code>(extents(r, i), floor, tensor) : tensor;
      if constexpr (COMPUTED && Block::ROWS == WHOLE && Block::COLS == WHOLE) {
        if (extents(r, i).is_zero() && floor == 0) found = scale_of_zeros<Code>();
      }
      scaling.scale(r, i) = found.value;
      scaling.zero(r, i) = found.zero;
      scaling.inverse(r, i) = Input::GAIN == 1 ? found.inverse : multiply(found.inverse, Input::GAIN);
    });
    return scaling;
  }

  DEVICE Fragment<Tile, Code> codes_of(const auto& fragment, Coord at, Scaling scaling) const {
    auto draws = noise.draw(shape, at);
    auto scaled = [&](float value, int r, int, int i) { return multiply(value, scaling.inverse(r, i)); };
    auto encoded = [&](float* values, int r, int p) {
      if constexpr (HAS_ZERO_POINT<Code>) {
        UNROLL
        for (int i = 0; i < Tile::PACK; i++) {
          float zero = scaling.zero(r, i);
          values[i] = STOCHASTIC ? add(Format<Code>::dither(values[i], draws.packs[r][p].get(i)), zero)
                                 : round_and_add(values[i], zero);
        }
      }
      return STOCHASTIC && !HAS_ZERO_POINT<Code> ? encode<Code>(values, draws.packs[r][p])
                                                 : encode<Code, Tile::PACK>(values);
    };
    return convert<Code>(fragment, scaled, encoded);
  }

  DEVICE void find_extents(Extents& extents, const auto& fragment, Coord at, Shape live) const {
    if constexpr (IN_TILE) {
      Blocks::fold_fragment(extents, fragment, Input::GAIN);
    } else {
      // The threads of a block share out its partial maxima.
      for (int part = Blocks::rank_in_block(); part < maxima.parts; part += Blocks::SHARING) {
        Blocks::each([&](int r, int i) {
          Block block(at, r, i);
          UNROLL
          for (int side = 0; side < SIDES_OF<Code>; side++) {
            u32& amax = extents(r, i).sides[side];
            const u32* entry = maxima.address(part, side, block.index());
            if (block.exists(live)) amax = larger(amax, read<u32>(entry));
          }
        });
      }
      if constexpr (Block::ONE_SCALE && !MASKED && !USED<typename Config::Input::Rotation>) {
        if (maxima.parts == 0) Blocks::fold_fragment(extents, fragment, Input::GAIN);
      }
    }
    Blocks::fold_threads(extents, SEARCHES);
  }
};
