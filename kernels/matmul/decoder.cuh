// From a panel of weights' codes, in their natural order, to the tensor cores' tall operand in registers.
//
// Of every 8 columns, lane 4g + t wants 2t and 2t + 1 in one register: one byte of 4-bit codes. So a row's
// four lanes all read the same 16 bytes, which shared memory broadcasts, and each picks out its own.
#pragma once
#include "matmul/accumulator.cuh"
#include "matmul/weights.cuh"

// Two 16-bit floats in a register.
template <class Value>
DEVICE u32 pair_of(float low, float high) {
  float values[] = {low, high};
  return encode<Value, 2>(values).words[0];
}

// `centred` takes two words of 4-bit codes to this lane's pair from each, less `zero` and GAIN times too
// small.
template <class Code, class Value, bool CENTRED>
struct Nibbles {
  static constexpr bool HALF = SAME<Value, float16>;
  static constexpr float GAIN = HALF ? 1 : 64;

  // Both halves get the byte, and each keeps one nibble where it lies. As float16 those are the last bits of
  // 1024 and 64. bfloat16 has no room for that, but its bits count evenly from 0 through the subnormals.
  // Integers with no zero point are two's complement, and flipping the sign bit adds 8.
  static DEVICE void centred(u32 (&pairs)[2], const u32* words, u32 zero) {
    constexpr u32 FLIP = !CENTRED ? 0x00800008 : 0, EXPONENTS = HALF ? 0x54006400 : 0;
    constexpr u32 UNITS = HALF ? 0x3c003c00 : 0x7d007f00;
    if (!CENTRED) zero = HALF ? 0x48004800 : 0x41004100;  // 8
    u32 centre = multiply_add_pairs<Value>(zero, HALF ? 0xbc00bc00 : 0xbc80bc80, HALF ? 0xd400e400 : 0);
    UNROLL
    for (int i = 0; i < 2; i++) {
      u32 bits = and_xor(permute(words[i], 0, threadIdx.x % 4 * 0x0101), 0x00f0000f, EXPONENTS | FLIP);
      pairs[i] = multiply_add_pairs<Value>(bits, UNITS, centre);
    }
  }
};

template <class Value>
struct Nibbles<float4_e2m1fn, Value, false> {
  static constexpr bool HALF = SAME<Value, float16>;
  static constexpr float GAIN = 1;

  // Four codes look up 12 + twice their value, in a table for each sign. To `permute`, a code of the other
  // sign asks for an entry's own sign bit, which is 0. The sums become the last bits of 1024, or 128.
  static DEVICE void centred(u32 (&pairs)[2], const u32* words, u32) {
    u32 codes = permute(words[0], words[1], threadIdx.x % 4 * 0x11 + 0x40);
    u32 sums =
        permute(held(0x0f0e0d0c), 0x18141210, codes) + permute(held(0x090a0b0c), 0x00040608, codes ^ 0x8888);
    UNROLL
    for (int i = 0; i < 2; i++) {
      u32 bits = permute(sums, HALF ? 0x64 : 0x43, i ? 0x4342 : 0x4140);
      pairs[i] =
          multiply_add_pairs<Value>(bits, HALF ? 0x38003800 : 0x3f003f00, HALF ? 0xe00ce00c : 0xc28cc28c);
    }
  }
};

template <class Weights>
struct Decoder {
  using Code = Weights::Code;
  using Value = Weights::Element;
  using Scale = Weights::Scale;
  using Nibbles = ::Nibbles<Code, Value, Weights::CENTRED>;
  static constexpr bool NIBBLES = BITS_OF<Code> == 4;

  // A group's factors are its scale; the rest of that, if a Value has too few bits for it; and its zero
  // point. 8-bit codes have time to go through float32.
  using Factor = Either<NIBBLES, Value, float32>;
  static constexpr bool SPLIT =
      NIBBLES && (SAME<Scale, float32> || (SAME<Scale, float16> && !SAME<Value, float16>));
  static constexpr int FACTORS = SPLIT && Weights::CENTRED ? 4 : SPLIT || Weights::CENTRED ? 2 : 1;
  static constexpr int PANEL_GROUPS = larger(64 / Weights::GROUP, 1);

  template <int GROUPS>
  using Factors = Pack<Factor, GROUPS * FACTORS>;

  // Of N groups, from the `first` on.
  template <int N>
  static DEVICE Factors<N> factors(const auto& groups, int first = 0) {
    float values[N][FACTORS] = {};
    UNROLL
    for (int i = 0; i < N; i++) {
      float& scale = values[i][0] = decode(groups.scales, first + i);
      if constexpr (NIBBLES) scale = Nibbles::GAIN == 1 ? scale : multiply(scale, Nibbles::GAIN);
      if constexpr (SPLIT) values[i][1] = subtract(scale, decode(encode<Value, 1>(&scale), 0));
      if constexpr (Weights::CENTRED) values[i][FACTORS - 1] = groups.zero_points.get(first + i);
    }
    return encode<Factor, N * FACTORS>(values[0]);
  }

  // 64 columns of rows g and g + 8.
  static constexpr int CHUNKS = NIBBLES ? 2 : 4;
  struct Codes {
    Vector<4> chunks[2][CHUNKS];
  };

  static DEVICE Codes load(RowCursor row, int first_column) {
    Codes codes;
    UNROLL
    for (int i = 0; i < 2 * CHUNKS; i++) {
      codes.chunks[i % 2][i / 2] = read_shared(row.at(first_column / 64 * CHUNKS + i / 2, i % 2 * 8));
    }
    return codes;
  }

  // As the operands of four instructions.
  static DEVICE void decode_rows(u32 (&operands)[4][4], const Codes& codes,
                                 const Factors<PANEL_GROUPS> (&factors)[2]) {
    UNROLL
    for (int i = 0; i < 8; i++) {
      int lower = i % 2, k = i / 2;
      u32 pairs[2];
      const u32* words = codes.chunks[lower][k * CHUNKS / 4].words + k * CHUNKS % 4;
      decode_pairs(pairs, words, factors[lower], 16 * k / Weights::GROUP * FACTORS);
      operands[k][lower] = pairs[0], operands[k][2 + lower] = pairs[1];
    }
  }

  // This lane's two pairs among 16 columns of a row.
  static DEVICE void decode_pairs(u32 (&pairs)[2], const u32* words, const auto& factors, int first) {
    if constexpr (NIBBLES) {
      auto both = [&](int i) { return both_halves(factors.words[(first + i) / 2], (first + i) % 2); };
      constexpr u32 MINUS_ZERO = 0x80008000;
      Nibbles::centred(pairs, words, Weights::CENTRED ? both(FACTORS - 1) : 0);
      UNROLL
      for (u32& pair : pairs) {
        if constexpr (Weights::GROUPED) {
          pair = multiply_add_pairs<Value>(
              pair, both(0), SPLIT ? multiply_add_pairs<Value>(pair, both(1), MINUS_ZERO) : MINUS_ZERO);
        } else if constexpr (constexpr float GAIN = Nibbles::GAIN; GAIN != 1) {
          pair = multiply_add_pairs<Value>(pair, pair_of<Value>(GAIN, GAIN), MINUS_ZERO);
        }
      }
    } else {
      UNROLL
      for (int i = 0; i < 2; i++) {
        u32 two = permute(words[2 * i], words[2 * i + 1], threadIdx.x % 4 * 0x22 + 0x10);
        auto value = [&](int j) {
          return Weights::GROUPED ? multiply(value_of(two, j), decode(factors, first)) : value_of(two, j);
        };
        pairs[i] = pair_of<Value>(value(0), value(1));
      }
    }
  }

  static DEVICE float value_of(u32 codes, int i) {
    // An integer as the last bits of 2^23: the instruction that converts it is too slow.
    if constexpr (SAME<Code, int8>)
      return subtract(__uint_as_float(permute(codes ^ 0x8080, 0x4b000000, 0x7440 + i)), 0x1p23f + 128);
    return decode(Pack<Code, 2>{{codes}}, i);
  }
};
