// Sylvester's transform of narrow blocks, on a tile's fragments where they lie: in registers.
//
// Layout: that of common/tile.cuh. A block covers part of a pack, or the packs of neighbouring lanes, or
// several packs of all the lanes across. Each bit of an element's place in it is one stride of butterflies,
// which is taken within a thread or by a shuffle. For 16-bit values, tensor cores take four strides at once,
// two of them across lanes, and widen the values on the way.
#pragma once
#include "common/tile.cuh"
#include "hadamard/mma_level.cuh"

template <class Tile, class Config>
struct LaneTransform {
  static constexpr int BLOCK = Config::BLOCK, PACK = Tile::PACK, VALUES = Tile::THREAD_PACKS * PACK;
  // A block is RUN consecutive values, in each of PACKS packs, in each of LANES lanes.
  static constexpr int RUN = smaller(BLOCK, PACK), LANES = smaller(BLOCK / RUN, Tile::THREADS_ACROSS);
  static constexpr int PACKS = BLOCK / (RUN * LANES);
  static constexpr float GAIN = Config::GAIN;  // 1 / sqrt(BLOCK), which is left to the caller
  static_assert(Tile::COLS % BLOCK == 0 && is_pow2(LANES) && LANES <= 32, "a warp holds whole blocks");
  static_assert(PACK % 8 == 0);

  const u16* signs;  // 0x8000 or 0 for each element of a block, or of a pack if that is longer

  template <class T>
  DEVICE Fragment<Tile, float32> forward(Fragment<Tile, T> fragment) const {
    flip(fragment);
    return transformed(fragment);
  }

  DEVICE Fragment<Tile, float32> inverse(const Fragment<Tile, float32>& fragment) const {
    auto result = transformed(fragment);
    flip(result);
    return result;
  }

  template <class T>
  DEVICE void flip(Fragment<Tile, T>& fragment) const {
    if constexpr (Config::SIGNED) {
      each_pack<Tile>([&](int r, int p) {
        u32 place = (threadIdx.x % Tile::THREADS_ACROSS * PACK + p * Tile::PACK_STRIDE) % BLOCK;
        auto flips = load<Access::Aligned, PACK>(Line<const u16>{signs, 1, WHOLE}, place);
        auto& words = fragment.packs[r][p].words;
        UNROLL
        for (int w = 0; w < PACK * sizeof(T) / 4; w++) {
          if constexpr (sizeof(T) == 2) {
            words[w] ^= flips.words[w];
          } else {
            words[w] ^= flips.get(w) << 16;
          }
        }
      });
    }
  }

  template <class T>
  static DEVICE Fragment<Tile, float32> transformed(const Fragment<Tile, T>& fragment) {
    constexpr bool MMA = __CUDA_ARCH__ >= 800 && sizeof(T) == 2 && LANES >= 4;
    // What tensor cores leave begins at this stride, both within a run and across lanes.
    constexpr int FROM = MMA ? 4 : 1;
    Fragment<Tile, float32> result;
    UNROLL
    for (int r = 0; r < Tile::THREAD_ROWS; r++) {
      float v[VALUES];
      UNROLL
      for (int i = 0; i < VALUES; i++) {
        auto& pack = fragment.packs[r][i / PACK];
        if constexpr (MMA) {
          if (i % 8 == 0) across_quad<T>(v + i, pack.words + i % PACK / 2);
        } else {
          v[i] = decode(pack, i % PACK);
        }
      }
      butterflies<FROM, RUN>(v);
      butterflies<PACK, PACK * PACKS>(v);
      UNROLL
      for (int distance = FROM; distance < LANES; distance *= 2) {
        float sign = threadIdx.x & distance ? -1 : 1;
        UNROLL
        for (float& value : v) {
          float other = __uint_as_float(__shfl_xor_sync(~0u, __float_as_uint(value), distance));
          value = multiply_add(value, sign, other);
        }
      }
      UNROLL
      for (int p = 0; p < Tile::THREAD_PACKS; p++) result.packs[r][p] = encode<float32, PACK>(v + p * PACK);
    }
    return result;
  }

  // Transforms each four of eight values together with the same four of the quad's other lanes. Those sixteen
  // are a row of an mma's `a`, and each half of Sylvester's matrix leaves a lane two of its own results.
  template <class T>
  static DEVICE void across_quad(float* v, const u32* words) {
    u32 b = sylvester_pair<T>();
    UNROLL
    for (int half = 0; half < 2; half++) {
      float c[4] = {};
      mma<T>(c, {words[0], words[2], words[1], words[3]}, {b, half ? b ^ PAIR_SIGNS : b});
      UNROLL
      for (int i = 0; i < 4; i++) v[i / 2 * 4 + 2 * half + i % 2] = c[i];
    }
  }
};

// In place of a rotation that a call does not have.
template <class Tile>
struct LaneTransform<Tile, void> {
  static constexpr float GAIN = 1;

  DEVICE const auto& forward(const auto& fragment) const { return fragment; }
};
