// Rounds a few columns of a weight in turn, and makes up for each one's error in those that follow, as GPTQ
// does. With `Factors`, the columns are one block: each candidate scale goes through all of them, and the one
// whose errors are least is kept. Otherwise every value's scale is given. With REVISES the columns have been
// rounded before, and what each passes on is how far it moves from its `previous` value.
//
// Layout: arrays are (columns, rows), which is the weight transposed, and `factor` is (columns, columns), of
// which the lower triangle is read. TRIALS neighbouring lanes take a row, one for each candidate. Each thread
// has a slot of shared memory for each column, which holds the value until it is rounded, and its error from
// then on.
#include "cast/search.cuh"

template <class T>
struct Matrix {
  T* data;
  i64 column_stride, row_stride;

  DEVICE T* at(i64 column, i64 row) const { return data + column * column_stride + row * row_stride; }
};

template <class Config>
struct Feedback {
  using Code = Config::Code;
  using Rule = Config::Rule;
  using Factors = Config::Factors;
  using StoredScale = Config::StoredScale;
  static constexpr int THREADS = Config::THREADS, TRIALS = Config::TRIALS;

  // A value is `(code - zero) * step`.
  struct Grid {
    float step, inverse, zero;
  };

  int columns;
  i64 rows;
  Matrix<const float> values, factor, given_steps, given_zeros, previous;
  const float* tensor_scale;
  Matrix<float> errors;
  Matrix<u8> codes, zero_points;
  Matrix<StoredScale> scales;

  DEVICE float* slot(int column, int thread) const {
    return shared_memory<float>() + column * THREADS + thread;
  }

  DEVICE u8* code_slot(int column, int thread) const {
    return reinterpret_cast<u8*>(slot(columns, 0)) + column * THREADS + thread;
  }

  // Fills this thread's slots, and returns the largest magnitudes above 0 and below.
  DEVICE Extent<2> load(i64 row) const {
    u32 above = 0, below = 0;
#pragma unroll 8
    for (int column = 0; column < columns; column++) {
      u32 bits = read<u32>(values.at(column, row));
      above = max_on_side<float>(above, bits, false);
      below = max_on_side<float>(below, bits, true);
      write_shared(slot(column, threadIdx.x), __uint_as_float(bits));
    }
    return {above, below};
  }

  DEVICE Scale candidate(Extent<2> extent, float multiple, Scale tensor) const {
    u32 above = times(extent.sides[0], multiple), below = times(extent.sides[1], multiple);
    if constexpr (HAS_ZERO_POINT<Code>) {
      return scale_for<Rule, Code>({above, below}, 0, tensor);
    } else {
      Scale scale = scale_for<Rule, Code>({larger(above, below)}, 0, tensor);
      // int4 has a code more below 0, which a negative scale gives to a largest value that is above.
      bool flips = SAME<Code, int4x2> && extent.sides[0] > extent.sides[1];
      return flips ? Scale{-scale.value, -scale.inverse} : scale;
    }
  }

  // Rounds every column, and returns the sum of the squared errors, each times `unit`.
  DEVICE float round_in_turn(i64 row, auto grid_of, float unit) const {
    float loss = 0;
    for (int column = 0; column < columns; column++) {
      Grid grid = grid_of(column);
      float pivot = read<float>(factor.at(column, column)), owed = 0;
      float before = Config::REVISES ? read<float>(previous.at(column, row)) : 0;
#pragma unroll 8
      for (int earlier = 0; earlier < column; earlier++)
        accumulate(owed, read<float>(factor.at(column, earlier)), read_shared(slot(earlier, threadIdx.x)));

      float value = subtract(read_shared(slot(column, threadIdx.x)), owed);
      float scaled = multiply(value, grid.inverse);
      if constexpr (HAS_ZERO_POINT<Code>) scaled = round_and_add(scaled, grid.zero);
      auto code = encode<Code, 1>(&scaled);
      float rounded = multiply(subtract(decode(code, 0), grid.zero), grid.step);
      float error = Config::REVISES ? subtract(rounded, before) : divide(subtract(value, rounded), pivot);

      write_shared(slot(column, threadIdx.x), error);
      write_shared(code_slot(column, threadIdx.x), u8(code.get(0)));
      accumulate(loss, multiply(error, unit), multiply(error, unit));
    }
    return loss;
  }

  // The first of this row's threads that has the least loss. As bits, NaN is the largest.
  static DEVICE int best_thread(float loss) {
    int first = threadIdx.x / TRIALS * TRIALS, best = first;
    u32 least = EXPONENT;
    for (int thread = first; thread < first + TRIALS; thread++) {
      u32 its_loss = __shfl_sync(~0u, __float_as_uint(loss), thread % 32);
      if (its_loss < least) least = its_loss, best = thread;
    }
    return best;
  }

  // Rounds with this thread's candidate, stores the row's best scale, and returns the thread that had it.
  DEVICE int try_scales(i64 row, bool is_live, Extent<2> extent) const {
    Scale tensor = plain_scale(HAS_TWO_LEVELS<Rule> ? read<float>(tensor_scale) : 1);
    int trial = smaller<int>(threadIdx.x % TRIALS, Factors::COUNT - 1);
    Scale scale = candidate(extent, factor_of<Factors>(trial), tensor);
    Grid grid = {multiply(scale.value, tensor.value), scale.inverse, scale.zero};
    // Losses count in the plain rule's steps, whose squares stay within float32.
    float unit = candidate(extent, 1, tensor).inverse;

    int best = best_thread(round_in_turn(row, [&](int) { return grid; }, unit));
    if (is_live && best == threadIdx.x) {
      write_element(scales.at(0, row), encode<StoredScale, 1>(&scale.value).get(0));
      if constexpr (HAS_ZERO_POINT<Code>) write(zero_points.at(0, row), u8(scale.zero));
    }
    return best;
  }

  DEVICE Grid given_grid(int column, i64 row) const {
    float step = read<float>(given_steps.at(column, row));
    return {step, reciprocal(step), HAS_ZERO_POINT<Code> ? read<float>(given_zeros.at(column, row)) : 0};
  }

  DEVICE void run() const {
    i64 own_row = (i64(blockIdx.x) * THREADS + threadIdx.x) / TRIALS;
    bool is_live = own_row < rows;
    i64 row = smaller(own_row, rows - 1);  // spare threads repeat the last row, since they join the shuffles
    await_previous_kernel();

    Extent<2> extent = load(row);
    int best = threadIdx.x;
    if constexpr (USED<Factors>) {
      best = try_scales(row, is_live, extent);
      __syncwarp();
    } else {
      round_in_turn(row, [&](int column) { return given_grid(column, row); }, 0);
    }
    if (!is_live) return;
    for (int column = threadIdx.x % TRIALS; column < columns; column += TRIALS) {
      write(errors.at(column, row), read_shared(slot(column, best)));
      write(codes.at(column, row), read_shared(code_slot(column, best)));
    }
  }
};
