// How a (batch, rows, cols) array is divided among threads.
//
// THREADS_DOWN x THREADS_ACROSS threads take one tile, and a CTA takes PER_CTA tiles. A thread's fragment is
// THREAD_ROWS consecutive rows of THREAD_PACKS packs, each of PACK elements. Its packs lie THREADS_ACROSS
// packs apart, so that neighbouring lanes touch neighbouring memory. With 4 across and 2 packs, a row is:
//
//   | thread 0 | thread 1 | thread 2 | thread 3 | thread 0 | thread 1 | thread 2 | thread 3 |
//   |<- PACK ->|                                |<-------------- PACK_STRIDE -------------->|
#pragma once
#include "common/transpose.cuh"
#include "formats/elements.cuh"

// Numbers tiles in C order.
template <class Index, bool ONE_ACROSS = false>
struct Grid {
  FastDivmod down, across;

  DEVICE Coord operator[](Index index) const {
    Index col = ONE_ACROSS ? 0 : across.divmod(index), row = down.divmod(index);
    return {i64(index), i64(row), i64(col)};
  }
};

template <class Config>
struct Tiling : Config {
  using Config::AHEAD;   // how many CTAs ahead a STAGED tile prefetches, if it does
  using Config::COLS;    // what the packs cover, unless the tile is rotated
  using Config::LOOPED;  // a CTA takes tile after tile, and reuses its shared memory
  using Config::PACK, Config::THREAD_ROWS, Config::THREAD_PACKS, Config::THREADS_DOWN, Config::THREADS_ACROSS;
  using Config::PER_CTA;
  using Config::STAGED;          // TRANSPOSED arrays move through shared memory
  using Config::WHOLE_ROWS;      // COLS is the array's width
  using typename Config::Index;  // u32, unless the tiles are too many
  using Grid = ::Grid<Index, WHOLE_ROWS>;

  static constexpr int THREADS = THREADS_DOWN * THREADS_ACROSS, ROWS = THREADS_DOWN * THREAD_ROWS;
  static constexpr int PACK_STRIDE = THREADS_ACROSS * PACK;
  static_assert(THREADS % 32 == 0 || 32 % THREADS == 0, "a tile has whole warps, or a warp whole tiles");
  static_assert(THREADS * PER_CTA % 32 == 0, "shuffles need whole warps");

  // This thread's tile, in a CTA's job.
  static DEVICE Index index(u32 job = blockIdx.x) { return Index(job) * PER_CTA + threadIdx.x / THREADS; }

  // This thread's first element in a tile.
  static DEVICE Coord origin(Coord tile) {
    int thread = threadIdx.x % THREADS;
    return {tile.batch, tile.row * ROWS + thread / THREADS_ACROSS * THREAD_ROWS,
            tile.col * COLS + thread % THREADS_ACROSS * PACK};
  }
};

// The last threads may lie beyond the last batch.
DEVICE i64 nearest_batch(Coord at, Shape shape) { return smaller(at.batch, shape.batches - 1); }

template <class Tile, class T>
struct Fragment {
  Pack<T, Tile::PACK> packs[Tile::THREAD_ROWS][Tile::THREAD_PACKS];
};

// Calls `f(r, p)` for pack p of each row r of a fragment.
template <class Tile>
DEVICE void each_pack(auto f) {
  UNROLL
  for (int r = 0; r < Tile::THREAD_ROWS; r++) {
    UNROLL
    for (int p = 0; p < Tile::THREAD_PACKS; p++) f(r, p);
  }
}

// The same tile of an array that has two columns for each.
template <class Tile>
struct Doubled : Tile {
  static constexpr int PACK = 2 * Tile::PACK, PACK_STRIDE = 2 * Tile::PACK_STRIDE;
};

// An array in global memory. A TRANSPOSED one is contiguous down its columns: it moves in packs of
// THREAD_ROWS elements, to which ACCESS then refers. A STAGED tile takes it in chunks instead.
template <class Config, class T>
struct TiledArray {
  T* data;
  Strides strides;

  DEVICE Line<T> row(Shape shape, i64 batch, i64 index) const {
    bool inside = batch < shape.batches && index < shape.rows;
    return {data + strides.offset(batch, index), Config::ACCESS == Access::Strided ? strides.col : 1,
            inside ? shape.cols : 0};
  }

  // Calls `f(i, line, col)` for COUNT rows from `at` on, STEP apart. `col` is the place of `at` in the line.
  template <int COUNT, int STEP = 1>
  DEVICE void each_row(Shape shape, Coord at, auto f) const {
    // Two rows gain nothing by stepping, and shifting needs each row's own start.
    if constexpr (COUNT <= 2 || Config::ACCESS == Access::Shifted) {
      UNROLL
      for (int i = 0; i < COUNT; i++) f(i, row(shape, at.batch, at.row + i * STEP), at.col);
    } else {
      // Each row follows from the one before. Found afresh, it would take up to 30 instructions.
      auto [start, step, length] = row(shape, at.batch, at.row);
      int rows = smaller<i64>(shape.rows - at.row, COUNT * STEP);
      start += u64(at.col) / PER_ADDRESS<T> * step, length -= at.col;
      UNROLL
      for (int i = 0; i < COUNT; i++, start += STEP * strides.row) {
        f(i, Line<T>{start, step, i == 0 || i * STEP < rows ? length : 0}, 0);
      }
    }
  }

  template <int COUNT, int STEP = 1>
  DEVICE void each_column(Shape shape, Coord at, auto f) const {
    TiledArray transposed = {data, {strides.batch, strides.col, strides.row}};
    transposed.template each_row<COUNT, STEP>({shape.batches, shape.cols, shape.rows},
                                              {at.batch, at.col, at.row}, f);
  }
};

template <class Tile, class Config>
struct TileReader : TiledArray<Config, const typename Config::Element> {
  using Element = Config::Element;
  static constexpr Access ACCESS = Config::ACCESS;
  static constexpr int PACK = Tile::PACK, ROWS = Tile::THREAD_ROWS, PACKS = Tile::THREAD_PACKS;
  static_assert(!Config::TRANSPOSED || PACKS == 1);

  // A thread's packs of contiguous rows, from the `first` on, into L2.
  DEVICE void prefetch(Shape shape, Coord at, int first = 0) const {
    this->template each_row<ROWS>(shape, at, [&](int r, auto line, i64 col) {
      UNROLL
      for (int p = 0; p < PACKS; p++, col += Tile::PACK_STRIDE) {
        if (p * ROWS + r >= first && col < line.length) ::prefetch(line.start + col / PER_ADDRESS<Element>);
      }
    });
  }

  // A whole tile of a TRANSPOSED array, whose threads share out its columns.
  DEVICE void prefetch_tile(Shape shape, Coord tile) const {
    for (int i = threadIdx.x % Tile::THREADS; i < Tile::COLS; i += Tile::THREADS) {
      Coord at = {tile.batch, tile.row * Tile::ROWS, tile.col * Tile::COLS + i};
      this->template each_column<1>(shape, at, [](int, auto line, i64 row) {
        if (row + Tile::ROWS > line.length) return;
        UNROLL
        for (int j = 0; j < Tile::ROWS; j += 128 / sizeof(Element)) ::prefetch(line.start + row + j);
      });
    }
  }

  DEVICE Fragment<Tile, Held<Element>> load(Shape shape, Coord at) const {
    // Shifted loads wait for one another. This has the later ones wait for the L2 cache only.
    if constexpr (ACCESS == Access::Shifted) prefetch(shape, at, 1);
    Fragment<Tile, Held<Element>> fragment = {};
    if constexpr (!Config::TRANSPOSED) {
      this->template each_row<ROWS>(shape, at, [&](int r, auto line, i64 col) {
        UNROLL
        for (int p = 0; p < PACKS; p++) {
          fragment.packs[r][p] = ::load<ACCESS, PACK>(line, col + p * Tile::PACK_STRIDE);
        }
      });
    } else if constexpr (Tile::STAGED) {
      fragment.packs[0][0] = StagedTile<Tile>::template load<Element>(*this, shape, at);
    } else {
      Pack<Held<Element>, ROWS> columns[PACK];
      this->template each_column<PACK>(
          shape, at, [&](int i, auto line, i64 row) { columns[i] = ::load<ACCESS, ROWS>(line, row); });
      UNROLL
      for (int r = 0; r < ROWS; r++) {
        fragment.packs[r][0] = gathered<Held<Element>, PACK>(r, [&](int i) { return columns[i]; });
      }
    }
    return fragment;
  }
};

template <class Tile, class Config>
struct TileWriter : TiledArray<Config, typename Config::Element> {
  using Element = Config::Element;
  static constexpr int ROWS = Tile::THREAD_ROWS, RUN = smaller(Tile::THREADS_ACROSS, 32);
  static_assert(!Config::TRANSPOSED || Tile::THREAD_PACKS == 1);

  DEVICE void store(Shape shape, Coord at, const Fragment<Tile, Element>& fragment) const {
    if constexpr (!Config::TRANSPOSED) {
      this->template each_row<ROWS>(shape, at, [&](int r, auto line, i64 col) {
        UNROLL
        for (int p = 0; p < Tile::THREAD_PACKS; p++) {
          ::store<Config::ACCESS, RUN>(line, col + p * Tile::PACK_STRIDE, fragment.packs[r][p]);
        }
      });
    } else if constexpr (Tile::STAGED) {
      StagedTile<Tile>::store(*this, shape, at, fragment.packs[0][0]);
    } else {
      this->template each_column<Tile::PACK>(shape, at, [&](int i, auto line, i64 row) {
        auto pack = gathered<Element, ROWS>(i, [&](int r) { return fragment.packs[r][0]; });
        ::store<Config::ACCESS, 1>(line, row, pack);
      });
    }
  }
};

// In place of an array that a call does not have.
template <class Tile>
struct TileReader<Tile, void> {
  struct Nothing {};

  DEVICE Nothing load(Shape, Coord) const { return {}; }
};

template <class Tile>
struct TileWriter<Tile, void> {
  DEVICE void store(Shape, Coord, const auto&) const {}
};

// Applies `f(value, r, p, i)` to element i of pack p in row r, and `encoded(values, r, p)` to each pack.
template <class Out, class Tile, class In>
DEVICE Fragment<Tile, Out> convert(const Fragment<Tile, In>& in, auto f, auto encoded) {
  Fragment<Tile, Out> out;
  each_pack<Tile>([&](int r, int p) {
    float values[Tile::PACK];
    UNROLL
    for (int i = 0; i < Tile::PACK; i++) values[i] = f(decode(in.packs[r][p], i), r, p, i);
    out.packs[r][p] = encoded(values, r, p);
  });
  return out;
}
