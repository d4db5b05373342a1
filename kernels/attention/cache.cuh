// Takes the rows of a cache from global memory straight to registers, and decodes them for the tensor cores.
//
// A row is one head of one slot. The four lanes 4g to 4g + 3 share a row, and take turns with its runs of RUN
// columns. A row decodes to pairs of 16-bit Values, and to one float32 scale that multiplies them all.
//
// A plain 16-bit row is its own Values. Anything else becomes float16, which every GPU's tensor cores take,
// and which codes reach in the fewest instructions. The row's scale makes up for its small range:
//   one block in a row   the Values are the codes, and the scale is the block's
//   several blocks       each block's scale, relative to the row's largest, is multiplied into its Values
//   a plain, wider row   the Values are relative to the row's amax
#pragma once
#include "attention/sequences.cuh"
#include "common/fold.cuh"
#include "formats/layouts.cuh"
#include "mma/widening.cuh"

constexpr int ROW_LANES = 4;

// The largest of a number that each of a row's lanes has. It passes over NaN.
DEVICE float max_in_row(float number) {
  return fold_lanes<ROW_LANES>(number, [](float a, float b) { return fmaxf(a, b); });
}

// A power of two. Divided by it, the largest of some magnitudes is at least 2^LOG2_LARGEST, and under twice
// that.
template <int LOG2_LARGEST>
struct Unit {
  float scale;

  static DEVICE Unit of(float amax) {
    constexpr u32 LEAST = 16 << 23, MOST = 252 << 23;  // so that the unit and its inverse are normal
    u32 binade = smaller(larger(__float_as_uint(amax) & EXPONENT, LEAST), MOST);
    return {__uint_as_float(binade - LOG2_LARGEST * (1 << 23))};
  }

  template <int N>
  static DEVICE Unit of_row(const float (&values)[N]) {
    float amax = 0;
    UNROLL
    for (float value : values) amax = fmaxf(amax, fabsf(value));
    return of(max_in_row(amax));
  }

  DEVICE float inverse() const { return __uint_as_float((254 << 23) - __float_as_uint(scale)); }
};

using Float16Unit = Unit<14>;

// Brings a lane's part of a row into the range of Value, and returns the unit that it is now relative to.
template <class Value, int N>
DEVICE float make_relative(float (&values)[N]) {
  if constexpr (!SAME<Value, float16>) return 1;
  Float16Unit unit = Float16Unit::of_row(values);
  UNROLL
  for (float& value : values) value *= unit.inverse();
  return unit.scale;
}

// The strides from slot to slot in one of a cache's arrays, in bytes.
template <class Config>
struct SlotStrides {
  Config::Stride page, row;  // u32 where they fit, since an address then takes two instructions

  template <class T>
  DEVICE const T* in(Slot slot, const T* first_slot) const {
    return Config::BROADCAST ? first_slot : advanced(advanced(first_slot, slot.page, page), slot.row, row);
  }

  template <class T>
  static DEVICE const T* advanced(const T* address, u32 steps, Config::Stride stride) {
    if constexpr (sizeof(stride) == 4) return bytes_on(address, steps, stride);
    return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(address) + steps * stride);
  }
};

template <>
struct SlotStrides<void> {};

template <class Config>
struct Cache {
  using Element = Config::Element;
  using Value = Config::Value;
  static constexpr int WIDTH = Config::WIDTH, RUN = Config::RUN;
  static constexpr int RUNS = (WIDTH + ROW_LANES * RUN - 1) / (ROW_LANES * RUN);  // of each lane
  static constexpr int LANE_COLS = RUNS * RUN, PAIRS = LANE_COLS / 2;

  static constexpr bool QUANTIZED = USED<typename Config::Scales>;
  static constexpr bool IS_VALUES = SAME<Element, Value>;
  static constexpr int WORD_PAIRS = 16 / BITS_OF<Element>;  // of codes
  static constexpr bool TWO_LEVELS = USED<typename Config::TensorScaleSlots>;
  static constexpr bool HAS_ZERO_POINTS = HAS_ZERO_POINT<Element>;

  using Scale = Config::Scale;
  static constexpr int BLOCK_WIDTH = Config::BLOCK_WIDTH;
  static constexpr bool SEVERAL_BLOCKS = BLOCK_WIDTH < WIDTH;
  static constexpr int LANE_BLOCK_COLS = SEVERAL_BLOCKS ? smaller(BLOCK_WIDTH, RUN) : LANE_COLS;
  static constexpr int LANE_BLOCKS = LANE_COLS / LANE_BLOCK_COLS;
  static constexpr int SCALE_RUN = Config::SCALE_RUN;  // so many of a lane's scales come in one load
  static constexpr int SCALE_LOADS = LANE_BLOCKS / SCALE_RUN;

  // Where blocks' scales are multiplied into the Values, they are as large as the largest code leaves room
  // for. NVFP4's span so little that they need not be compared for that.
  static constexpr int LOG2_LARGEST_SCALE = SAME<Element, float4_e2m1fn> ? 14
                                            : BITS_OF<Element> == 4      ? 10
                                            : SAME<Element, float8_e5m2> ? -1
                                                                         : 6;
  static constexpr float E4M3_SCALES_UNIT = 0x1p-7f;
  using ScaleUnit = Unit<LOG2_LARGEST_SCALE>;

  // The arrays of the first slot, whose rows are its heads.
  const Element* codes;
  i64 head_stride, col_stride;
  ScaleReader<typename Config::Scales> scales;
  FastDivmod block_heads;  // how many heads a block spans

  SlotStrides<typename Config::CodeSlots> code_slots;
  SlotStrides<typename Config::ScaleSlots> scale_slots;
  SlotStrides<typename Config::ZeroPointSlots> zero_point_slots;
  SlotStrides<typename Config::TensorScaleSlots> tensor_scale_slots;

  // The column of the ith of the columns that the lane with this place among a row's four has.
  static DEVICE constexpr int column(int place, int i) {
    return (i / RUN * ROW_LANES + place) * RUN + i % RUN;
  }

  // Which of a lane's columns is the low or high half of a pair. The order is the decoder's to choose.
  static DEVICE constexpr int in_pair(int pair, int half) {
    if constexpr (QUANTIZED)
      return pair / WORD_PAIRS * 2 * WORD_PAIRS + AsFloat16<Element>::index(pair % WORD_PAIRS, half);
    return 2 * pair + half;
  }

  // Where this lane finds its part of one head, in the first slot.
  struct Head {
    const Element* codes;
    const Scale* scales[SCALE_LOADS];
    const u8* zero_points[LANE_BLOCKS];
  };

  // A run beyond the width repeats the row's first. Its queries are zeros, and its results are not stored.
  static DEVICE int loaded_column(int i) {
    int col = column(threadIdx.x % ROW_LANES, i);
    return column(ROW_LANES - 1, i) < WIDTH || col < WIDTH ? col : 0;
  }

  DEVICE i64 offset_of(int col) const {
    return col / PER_ADDRESS<Element> * (Config::ACCESS == Access::Aligned ? 1 : col_stride);
  }

  DEVICE Head head(u32 index) const {
    Head head = {pinned(codes + index * head_stride + offset_of(loaded_column(0)))};
    if constexpr (QUANTIZED) {
      block_heads.divmod(index);
      UNROLL
      for (int block = 0; block < LANE_BLOCKS; block++) {
        Coord at = {0, index, SEVERAL_BLOCKS ? loaded_column(block * LANE_BLOCK_COLS) / BLOCK_WIDTH : 0};
        if (block % SCALE_RUN == 0) head.scales[block / SCALE_RUN] = pinned(scales.data + scales.offset(at));
        if constexpr (HAS_ZERO_POINTS)
          head.zero_points[block] = pinned(scales.zero_points.data + scales.zero_points.strides.offset(at));
      }
    }
    return head;
  }

  // A lane's part of a row, with the bits that it has in memory.
  struct Row {
    Pack<Held<Element>, RUN> runs[RUNS];
    Pack<Scale, SCALE_RUN> scales[SCALE_LOADS];
    u32 zero_points[LANE_BLOCKS];
    float tensor_scale;
  };

  // Starts loading a row. With ONCE, no other warp of this multiprocessor will want it.
  template <bool ONCE>
  DEVICE void load_row(Row& row, const Head& head, Slot slot) const {
    const Element* first_run = code_slots.in(slot, head.codes);
    UNROLL
    for (int run = 0; run < RUNS; run++) {
      constexpr bool WHOLE_RUNS = WIDTH % (ROW_LANES * RUN) == 0;
      int cols_on = WHOLE_RUNS ? column(0, run * RUN) : loaded_column(run * RUN) - loaded_column(0);
      const Element* from = first_run + offset_of(cols_on);
      if constexpr (ONCE && Config::ACCESS == Access::Aligned && RUN * BITS_OF<Element> == 128) {
        row.runs[run] = relabel<Element, RUN>(read_once(from));
      } else {
        row.runs[run] = load<Config::ACCESS, RUN>(Line<const Element>{from, col_stride, RUN}, 0);
      }
    }
    if constexpr (QUANTIZED) {
      struct Joined {
        Scale parts[SCALE_RUN];
      };
      UNROLL
      for (int i = 0; i < SCALE_LOADS; i++)
        row.scales[i] = {read_element(reinterpret_cast<const Joined*>(scale_slots.in(slot, head.scales[i])))};
    }
    if constexpr (HAS_ZERO_POINTS) {
      UNROLL
      for (int i = 0; i < LANE_BLOCKS; i++)
        row.zero_points[i] = read_element(zero_point_slots.in(slot, head.zero_points[i]));
    }
    if constexpr (TWO_LEVELS)
      row.tensor_scale = read<float>(tensor_scale_slots.in(slot, scales.tensor_scales.data));
  }

  // A loaded row, which decodes a pair at a time: all its pairs at once would take too many registers.
  struct Decoded {
    const Row& row;
    float scale = 1;                  // of the whole row
    float factors[LANE_BLOCKS] = {};  // by which each block's codes, or plain values, become Values

    // The whole warp calls this.
    DEVICE explicit Decoded(const Row& row) : row(row) {
      if constexpr (QUANTIZED) {
        read_scales();
      } else if constexpr (!IS_VALUES) {
        float values[LANE_COLS];
        UNROLL
        for (int i = 0; i < LANE_COLS; i++) values[i] = plain_value(i);
        Float16Unit unit = Float16Unit::of_row(values);
        scale = unit.scale;
        factors[0] = unit.inverse();
      }
    }

    DEVICE void read_scales() {
      UNROLL
      for (int i = 0; i < LANE_BLOCKS; i++) factors[i] = decode(row.scales[i / SCALE_RUN], i % SCALE_RUN);
      scale = factors[0];
      if constexpr (SEVERAL_BLOCKS) {
        ScaleUnit unit =
            SAME<Scale, float8_e4m3fn> ? ScaleUnit{E4M3_SCALES_UNIT} : ScaleUnit::of_row(factors);
        scale = unit.scale;
        UNROLL
        for (float& factor : factors) factor = multiply(factor, unit.inverse());
      }
      if constexpr (TWO_LEVELS) scale *= row.tensor_scale;
      if constexpr (AsFloat16<Element>::GAIN != 1) scale *= AsFloat16<Element>::GAIN;
    }

    DEVICE u32 pair(int i) const {
      if constexpr (IS_VALUES) {
        return word(i);
      } else if constexpr (!QUANTIZED) {
        return f32_to_f16x2(plain_value(2 * i) * factors[0], plain_value(2 * i + 1) * factors[0]);
      } else {
        int low = in_pair(i, 0) / LANE_BLOCK_COLS, high = in_pair(i, 1) / LANE_BLOCK_COLS;  // their blocks
        u32 zero_points = HAS_ZERO_POINTS ? f32_to_f16x2(zero_point(low), zero_point(high)) : 0;
        u32 codes = AsFloat16<Element>::pair(word(i / WORD_PAIRS), i % WORD_PAIRS, zero_points);
        if constexpr (!SEVERAL_BLOCKS) return codes;
        return multiply_add_pairs<float16>(codes, f32_to_f16x2(factors[low], factors[high]), MINUS_ZEROS);
      }
    }

    DEVICE u32 word(int i) const {
      constexpr int RUN_WORDS = RUN * BITS_OF<Held<Element>> / 32;
      return row.runs[i / RUN_WORDS].words[i % RUN_WORDS];
    }

    DEVICE float plain_value(int i) const { return decode(row.runs[i / RUN], i % RUN); }

    DEVICE float zero_point(int block) const {
      return __uint_as_float(row.zero_points[block] | __float_as_uint(ROUNDER)) - ROUNDER;
    }
  };
};
