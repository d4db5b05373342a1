// Quantizes an array and dequantizes it, with codes and scales that never leave the registers.
//
// Layout: y is in the same tiles as x (cast.cuh). With UNROTATE, the rotation is one of hadamard/lanes.cuh.
#include "cast/cast.cuh"

template <class Config>
struct FakeQuantize : Cast<Config> {
  using Base = Cast<Config>;
  using Tile = Base::Tile;
  using Y = Config::Y::Element;

  TileWriter<Tile, typename Config::Y> y;

  DEVICE void run() const {
    this->each_fragment([&](const auto& fragment, Coord at, Shape live, Scale tensor) {
      auto scaling = this->scaling_of(fragment, at, live, tensor);
      auto codes = this->codes_of(fragment, at, scaling);
      auto scaled = [&](float code, int r, int, int i) {
        if constexpr (HAS_ZERO_POINT<typename Base::Code>) code = subtract(code, scaling.zero(r, i));
        float scale = scaling.scale(r, i);
        return multiply(code, Base::TWO_LEVELS ? multiply(scale, tensor.value) : scale);
      };
      auto finite = [](float* values, int, int) { return encode_finite<Y, Tile::PACK>(values); };
      if constexpr (Config::UNROTATE) {
        auto exact = [](float* values, int, int) { return encode<float32, Tile::PACK>(values); };
        auto gained = [](float value, int, int, int) { return multiply(value, Base::Input::GAIN); };
        y.store(
            live, at,
            convert<Y>(this->input.lanes.inverse(convert<float32>(codes, scaled, exact)), gained, finite));
      } else {
        y.store(live, at, convert<Y>(codes, scaled, finite));
      }
    });
  }
};
