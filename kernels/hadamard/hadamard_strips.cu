// Sylvester's transform down columns of 16-bit values, for blocks so tall that hadamard_columns.cu would hold
// too little of each row. Here only the input waits in shared memory, and no float32 value goes there.
//
// Layout: x and y are (batch, rows, cols), with aligned rows. A CTA takes a strip: one block, 16 columns
// wide. Its row `high * LOW + low` is transformed over `low` by tensor cores, and over `high` in registers. A
// warp gives 16 values of `low`, for which it reads the whole strip.
//
// In shared memory the even pairs of columns make one plane, and the odd pairs another. An mma leaves a lane
// one pair of a plane, so both give it four consecutive results, and a quad stores a whole sector.
#include "common/tile.cuh"
#include "hadamard/register_level.cuh"

template <class Config>
struct HadamardStrips {
  using T = Config::X::Element;
  static constexpr int HIGH = 32, LOW = Config::THREADS / 2, BLOCK = HIGH * LOW, BREADTH = 16;
  static constexpr int AT_ONCE = HIGH / 2;  // the first half is multiplied while the second arrives
  static_assert(sizeof(T) == 2 && LOW % 16 == 0 && __CUDA_ARCH__ >= 800);

  using Sums = float[HIGH][4];
  using Columns = Pack<T, 2>[HIGH][4];  // a lane's four columns, each with rows g and g + 8

  Shape shape;
  Grid<u32> grid;
  TiledArray<typename Config::X, const T> x;
  const u32* signs;  // a word for each `low`, whose bit `high` flips that row
  float scale;
  TiledArray<typename Config::Y, T> y;

  DEVICE void run() const {
    Coord strip = grid[blockIdx.x];
    await_previous_kernel();
    u32 low = threadIdx.x / 2, side = threadIdx.x % 2, flips = flips_of<Signs::Before>(low);
    Pack<T, 8> chunks[HIGH] = {};
    each_high(x, strip, low, 8 * side, [&](int high, auto line, i64 col) {
      if (col < line.length) chunks[high] = relabel<T, 8>(read_widely(line.start + col));
    });

    Columns results;
    UNROLL
    for (int plane = 0; plane < 2; plane++) {
      Sums sums = {};
      UNROLL
      for (int first = 0; first < HIGH; first += AT_ONCE) {
        if (plane == 0) {
          UNROLL
          for (int high = first; high < first + AT_ONCE; high++) {
            put_input(flipped(chunks[high], flips, high), high * LOW + low, side);
          }
          __syncthreads();
        }
        over_low(sums, plane, first);
      }
      over_high(sums, plane, results);
    }
    store_rows(results, strip);
  }

  // Calls `f(high, line, col)` for each of a strip's rows `high * LOW + low`, from one of its columns on.
  DEVICE void each_high(const auto& array, Coord strip, u32 low, u32 col, auto f) const {
    Coord at = {strip.batch, strip.row * BLOCK + low, strip.col * BREADTH + col};
    // All of a strip's rows exist. Saying so spares a check of each.
    array.template each_row<HIGH, LOW>({WHOLE, WHOLE, shape.cols}, at, f);
  }

  template <Signs WHEN>
  DEVICE u32 flips_of(u32 low) const {
    return Config::SIGNS == WHEN ? read<u32>(signs + low) : 0;
  }

  template <int N>
  static DEVICE Pack<T, N> flipped(Pack<T, N> pack, u32 flips, int high) {
    u32 everywhere = int(flips << (31 - high)) >> 31;  // bit `high`, in every bit
    UNROLL
    for (u32& word : pack.words) word ^= everywhere & PAIR_SIGNS;
    return pack;
  }

  static DEVICE Vector<4>* row_of(int plane, u32 row) {
    return shared_memory<Vector<4>>() + plane * BLOCK + row;
  }

  // Divides the left or right `side` of a row between the planes.
  static DEVICE void put_input(Pack<T, 8> pairs, u32 row, u32 side) {
    UNROLL
    for (int plane = 0; plane < 2; plane++) {
      auto* sides = reinterpret_cast<Vector<2>*>(row_of(plane, row));
      write_shared(sides + side, Vector<2>{{pairs.words[plane], pairs.words[plane + 2]}});
    }
  }

  // Transforms a plane over `low`, for AT_ONCE values of `high` from the `first` on. Sylvester's matrix is
  // made of the one of order 16, with the signs of a smaller one, whose row is the warp and whose column is
  // the step.
  static DEVICE void over_low(Sums& sums, int plane, int first) {
    const auto* rows = row_of(plane, threadIdx.x % 32 / 16 * LOW + threadIdx.x % 16);
#pragma unroll 2  // any more would spill
    for (u32 step = 0; step < LOW / 16; step++) {
      u32 a = sylvester_pair<T>() ^ (__popc(threadIdx.x / 32 & step) % 2 ? PAIR_SIGNS : 0);
      UNROLL
      for (int high = first; high < first + AT_ONCE; high += 2) {
        u32 b[4];
        load_columns(b, rows + high * LOW + 16 * step);
        mma<T>(sums[high], {a, a, a, a ^ PAIR_SIGNS}, {b[0], b[1]});
        mma<T>(sums[high + 1], {a, a, a, a ^ PAIR_SIGNS}, {b[2], b[3]});
      }
    }
  }

  // Transforms a plane's sums over `high`, and scales them. Each word of the results pairs two rows: with two
  // columns to a word, the first plane's results would each hold a register free for the second's, and spill.
  DEVICE void over_high(const Sums& sums, int plane, Columns& results) const {
    float v[4 * HIGH];
    UNROLL
    for (int i = 0; i < 4 * HIGH; i++) v[i] = sums[i / 4][i % 4];
    butterflies<4, 4 * HIGH>(v);
    UNROLL
    for (int i = 0; i < 2 * HIGH; i++) {
      int high = i / 2, col = i % 2;
      float rows[] = {multiply(v[4 * high + col], scale), multiply(v[4 * high + col + 2], scale)};
      results[high][2 * plane + col] = encode<T, 2>(rows);
    }
  }

  DEVICE void store_rows(const Columns& results, Coord strip) const {
    u32 low = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    u32 flips[] = {flips_of<Signs::After>(low), flips_of<Signs::After>(low + 8)};
    each_high(y, strip, low, threadIdx.x % 4 * 4, [&](int high, auto line, i64 at) {
      UNROLL
      for (int i = 0; i < 2; i++) {
        auto pack = gathered<T, 4>(i, [&](int col) { return results[high][col]; });
        Line<T> row = {line.start + 8 * i * y.strides.row, 1, line.length};
        store<Access::Aligned, 1>(row, at, flipped(pack, flips[i], high));
      }
    });
  }
};
