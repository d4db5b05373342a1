// Decodes weights' codes to 16-bit values in registers, for the MMA's lhs. The codes lie in their natural
// order, as `quantize` wrote them.
//
// `decode_fragments` takes 64 columns from shared memory, which meet one panel of a in four MMAs. A fragment
// gives lane 4g + t two rows, g and g + 8. Of every 8 columns it has 2t and 2t + 1, as a pair in one
// register. So the four lanes of a row all read the same chunks, which shared memory broadcasts, and each
// picks out its own codes.
//
// `decode_eight` is for a lane that has loaded consecutive columns of its own.
#pragma once
#include "matmul/accumulator.cuh"
#include "matmul/weights.cuh"
#include "mma/nibbles.cuh"

// As `decode`, but E4M3 codes in a word's high half need no shift. The casts keep theirs, because the
// compiler then orders their loads better.
template <class T, int N>
DEVICE float decode_in_place(const Pack<T, N>& pack, int i) {
#if __CUDA_ARCH__ >= 890
  if constexpr (SAME<T, float8_e4m3fn>)
    return f16_to_f32(e4m3x2_to_f16x2(half_of_word(pack.words[i / 4], i & 2)) >> i % 2 * 16);
#endif
  return decode(pack, i);
}

template <class Weights>
struct Decoder {
  using Code = Weights::Code;
  using Value = Weights::MmaType;
  using Scale = Weights::Scale;
  using Nibbles = ::Nibbles<Code, Value, Weights::HAS_ZERO_POINTS>;
  static constexpr bool FOUR_BITS = BITS_OF<Code> == 4;

  // A code that is decoded without its scale must still be multiplied by this.
  static constexpr float UNSCALED_GAIN = FOUR_BITS ? Nibbles::GAIN : 1;

  // A block's factors are its scale and zero point, in the form that decoding uses. 4-bit codes are scaled in
  // pairs, by factors that are Values. 8-bit codes come half as fast, and so have time to go through float32.
  using Factor = Either<FOUR_BITS, Value, float32>;

  // A scale with more bits than a Value is the sum of two factors: itself rounded, and the remainder.
  static constexpr bool SCALE_IS_WIDER =
      SAME<Scale, float32> || (SAME<Scale, float16> && !SAME<Value, float16>);
  static constexpr bool HAS_REMAINDER = FOUR_BITS && SCALE_IS_WIDER;

  // How many factors a block has, which is a power of two, and where each lies among them.
  static constexpr int BLOCK_FACTORS = (HAS_REMAINDER ? 2 : 1) * (Weights::HAS_ZERO_POINTS ? 2 : 1);
  static constexpr int SCALE = 0, REMAINDER = 1, ZERO_POINT = BLOCK_FACTORS - 1;

  template <int BLOCKS>
  using Factors = Pack<Factor, BLOCKS * BLOCK_FACTORS>;

  // A row's factors for 64 columns.
  static constexpr int PANEL_BLOCKS = larger(PANEL_COLS / Weights::BLOCK_WIDTH, 1);
  using PanelFactors = Factors<PANEL_BLOCKS>;

  // Converts N of the `loaded` BlockScales, from the `first` on.
  template <int N>
  static DEVICE Factors<N> factors_of(const auto& loaded, int first = 0) {
    float factors[N][BLOCK_FACTORS] = {};
    UNROLL
    for (int i = 0; i < N; i++) {
      float& scale = factors[i][SCALE];
      scale = decode_in_place(loaded.scales, first + i);
      if constexpr (UNSCALED_GAIN != 1) scale = multiply(scale, UNSCALED_GAIN);
      if constexpr (HAS_REMAINDER) {
        float rounded = decode(encode<Value, 1>(&scale), 0);
        factors[i][REMAINDER] = subtract(scale, rounded);
      }
      if constexpr (Weights::HAS_ZERO_POINTS) factors[i][ZERO_POINT] = loaded.zero_points.get(first + i);
    }
    return encode<Factor, N * BLOCK_FACTORS>(factors[0]);
  }

  // 64 columns of a lane's two rows. Here and below, `half` is 0 for row g, and 1 for row g + 8.
  static constexpr int ROW_CHUNKS = PANEL_COLS * BITS_OF<Code> / 8 / CHUNK_BYTES;
  struct Codes {
    Chunk chunks[2][ROW_CHUNKS];
  };

  // Reads the codes that meet this one of a step's panels of a. The cursor is at row g.
  static DEVICE Codes read_codes(RowCursor row, int a_panel) {
    Codes codes;
    UNROLL
    for (int i = 0; i < 2 * ROW_CHUNKS; i++) {
      int half = i % 2, chunk = i / 2;
      codes.chunks[half][chunk] = read_shared(row.chunk(a_panel * ROW_CHUNKS + chunk, 8 * half));
    }
    return codes;
  }

  static DEVICE void decode_fragments(u32 (&fragments)[PANEL_MMAS][4], const Codes& codes,
                                      const PanelFactors (&factors)[2]) {
    constexpr int MMA_WORDS = MMA_COLS * BITS_OF<Code> / 32;  // of a row's codes
    UNROLL
    for (int i = 0; i < 2 * PANEL_MMAS; i++) {
      int half = i % 2, mma = i / 2;
      int first_word = mma * MMA_WORDS;
      const u32* words = codes.chunks[half][first_word / 4].words + first_word % 4;
      int block = mma * MMA_COLS / Weights::BLOCK_WIDTH;
      u32 pairs[2];
      if constexpr (FOUR_BITS) {
        decode_nibbles(pairs, words, factors[half], block);
      } else {
        decode_bytes(pairs, words, factors[half], block);
      }
      fragments[mma][half] = pairs[0];
      fragments[mma][2 + half] = pairs[1];
    }
  }

  // Gives this lane's two pairs among 16 columns of 4-bit codes, which are two words.
  static DEVICE void decode_nibbles(u32 (&pairs)[2], const u32* words, const PanelFactors& factors,
                                    int block) {
    Nibbles::decode(pairs, words, zero_point(factors, block));
    UNROLL
    for (u32& pair : pairs) {
      if constexpr (Weights::DECODER_SCALES) {
        pair = scaled_pair(pair, factors, block);
      } else if constexpr (UNSCALED_GAIN != 1) {
        pair = multiply_add_pairs<Value>(pair, round_pair(UNSCALED_GAIN, UNSCALED_GAIN), MINUS_ZEROS);
      }
    }
  }

  // Gives this lane's two pairs among 16 columns of 8-bit codes, which are four words.
  static DEVICE void decode_bytes(u32 (&pairs)[2], const u32* words, const PanelFactors& factors, int block) {
    UNROLL
    for (int i = 0; i < 2; i++) {
      u32 t = threadIdx.x % 4;
      u32 own_bytes = t * pick_bytes(2, 2) + pick_bytes(0, 1);  // 2t and 2t + 1
      u32 codes = permute(words[2 * i], words[2 * i + 1], own_bytes);
      pairs[i] = pair_of_bytes<Weights::DECODER_SCALES>(codes, 0, factors, block);
    }
  }

  // Gives 8 consecutive columns of one block. Unless they are SCALED, they are UNSCALED_GAIN times too small.
  template <bool SCALED>
  static DEVICE Chunk decode_eight(const u32* words, const Factors<1>& factors) {
    Chunk values;
    if constexpr (FOUR_BITS) Nibbles::decode_word(values.words, words[0], zero_point(factors, 0));
    UNROLL
    for (int i = 0; i < 4; i++) {
      if constexpr (!FOUR_BITS) values.words[i] = pair_of_bytes<SCALED>(words[i / 2], i % 2 * 2, factors, 0);
      if constexpr (FOUR_BITS && SCALED) values.words[i] = scaled_pair(values.words[i], factors, 0);
    }
    return values;
  }

  // One of the factors of a block of 4-bit codes, in both halves of a register.
  static DEVICE u32 factor(const auto& factors, int block, int which) {
    int index = block * BLOCK_FACTORS + which;
    return both_halves(factors.words[index / 2], index % 2);
  }

  static DEVICE u32 zero_point(const auto& factors, int block) {
    return Weights::HAS_ZERO_POINTS ? factor(factors, block, ZERO_POINT) : 0;
  }

  static DEVICE u32 scaled_pair(u32 pair, const auto& factors, int block) {
    u32 correction = MINUS_ZEROS;
    if constexpr (HAS_REMAINDER)
      correction = multiply_add_pairs<Value>(pair, factor(factors, block, REMAINDER), MINUS_ZEROS);
    return multiply_add_pairs<Value>(pair, factor(factors, block, SCALE), correction);
  }

  // Decodes two 8-bit codes of a word, from its `first_byte` on.
  template <bool SCALED>
  static DEVICE u32 pair_of_bytes(u32 codes, int first_byte, const auto& factors, int block) {
    auto value = [&](int i) {
      float bare = value_of_byte(codes, first_byte + i);
      return SCALED ? multiply(bare, decode(factors, block * BLOCK_FACTORS)) : bare;
    };
    return round_pair(value(0), value(1));
  }

  static DEVICE float value_of_byte(u32 codes, int byte) {
    if constexpr (SAME<Code, int8>) {
      // The instruction that converts an integer is too slow. With its sign bit flipped, the byte is code +
      // 128. As the lowest byte of the float 2^23, whose last bit is worth 1, it makes 2^23 + 128 + code.
      constexpr u32 SIGNS = 0x8080'8080, TWO_TO_THE_23 = 0x4b00'0000;
      u32 based = permute(codes ^ SIGNS, TWO_TO_THE_23, pick_bytes(byte, 4, 4, 7));
      return subtract(__uint_as_float(based), 0x1p23f + 128);
    } else {
      return decode_in_place(Pack<Code, 4>{{codes}}, byte);
    }
  }

  static DEVICE u32 round_pair(float low, float high) {
    float values[] = {low, high};
    return encode<Value, 2>(values).words[0];
  }
};
