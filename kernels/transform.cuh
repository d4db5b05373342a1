// The Hadamard transform of a tile of TILE positions, by a crew of CREW threads.
//
// Three stages trade float32 values through shared memory. The first takes digits that suit its loads, most
// often one whose runs are far apart, and the last one whose layout suits what follows. The middle one takes
// the rest, if there is any.
#pragma once
#include "product.cuh"

using First = FIRST;
using Middle = MIDDLE;
using Last = LAST;

DEVICE u32 crew_member() { return threadIdx.x % CREW; }

// How many groups a thread takes, one after another.
template <class S>
constexpr int TURNS = (TILE / S::VALUES + CREW - 1) / CREW;

// Unrolling the turns of large groups would only slow compilation.
template <class S>
constexpr int UNROLLED = S::VALUES < 64 ? smaller(TURNS<S>, 8) : 1;

// Where a thread's group starts in the tile. Left-over threads start beyond it.
template <class S>
DEVICE u32 group_start(int turn) {
  return S::start(turn * CREW + crew_member());
}

template <class S>
DEVICE bool in_tile(u32 start) {
  return TILE / S::VALUES % CREW == 0 || start < TILE;
}

// A cropped row has nothing from LIVE on, which matters only to the first stage. Whole warps skip it.
template <class S>
DEVICE bool is_needed(u32 start) {
  return in_tile<S>(start) && (LIVE == UNIT || start % UNIT / (32 * S::VALUES) * (32 * S::VALUES) < LIVE);
}

// Permutes the 16-byte pieces of each 128 bytes, so that the lanes of every stage fall on different banks.
// Where each lane of the middle stage has a narrow block to itself, a GAP after every block does most of
// that.
constexpr u32 SWIZZLED = GAP ? 4 : 28;
DEVICE constexpr u32 swizzle(u32 i) { return i ^ ((i >> 5 ^ i >> 8) << 2 & SWIZZLED); }

// The piece of N values at an offset from a position. Where the two are DISJOINT, sharing no bits, the
// swizzle splits, and most of it becomes an immediate.
template <int N, bool DISJOINT>
DEVICE Vector<N>* piece_at(u32 start, int offset) {
  u32 base = CREW < THREADS ? threadIdx.x / CREW * TILE : 0;
  if constexpr (GAP) base = start / UNIT * (UNIT + GAP), start %= UNIT;
  if constexpr (!GAP && (TILE & (TILE - 1)) == 0) start += base, base = 0;
  u32 byte = DISJOINT
                 ? (4 * swizzle(start) ^ 4 * (swizzle(offset) & SWIZZLED)) + 4 * (swizzle(offset) & ~SWIZZLED)
                 : 4 * swizzle(start + offset);
  return reinterpret_cast<Vector<N>*>(shared_memory<u8>() + byte + 4 * base);
}

// How many of a group's values move through shared memory at once.
template <class S>
constexpr int PIECE = smaller(S::LANES == 1 ? S::VALUES : S::RUN, 4);

template <class S>
DEVICE Vector<PIECE<S>>* piece(u32 start, int i) {
  constexpr bool DISJOINT = GAP || (S::SPAN & (S::SPAN - 1)) == 0 || S::SPAN == TILE;
  return piece_at<PIECE<S>, DISJOINT>(start, S::offset(i));
}

template <class S>
DEVICE void put(u32 start, const float* v) {
  UNROLL
  for (int i = 0; i < S::VALUES; i += PIECE<S>) {
    Vector<PIECE<S>> vector;
    UNROLL
    for (int j = 0; j < PIECE<S>; j++) vector.words[j] = __float_as_uint(v[i + j]);
    write_shared(piece<S>(start, i), vector);
  }
}

template <class S>
DEVICE void take(u32 start, typename S::Values& v) {
  UNROLL
  for (int i = 0; i < S::VALUES; i += PIECE<S>) {
    auto vector = read_shared(piece<S>(start, i));
    UNROLL
    for (int j = 0; j < PIECE<S>; j++) v[i + j] = __uint_as_float(vector.words[j]);
  }
}

// A warp needs no more than its own barrier where it covers the same positions in both stages.
template <class A, class B>
DEVICE void hand_over() {
  if constexpr (CREW <= 32 || (A::VALUES == B::VALUES && 32 % A::LANES == 0 && 32 % B::LANES == 0)) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

template <class S, class Source>
DEVICE void first_stage(Source source, Table table) {
  if constexpr (S::VALUES == 0) {
    ROLLED
    for (u32 job = crew_member() / 32; job < S::jobs(TILE); job += CREW / 32) {
      S::run(job, TILE, source, table, [](u32 position, const float* results) {
        put<Stage<S::RESULTS, 1, S::RESULTS, 1, 1>>(position, results);
      });
    }
  } else {
    // Loads are all in flight before the first is used, as far as registers allow.
    constexpr int AT_ONCE = smaller(TURNS<S>, larger(128 / S::VALUES, 1));
    ROLLED
    for (int first = 0; first < TURNS<S>; first += AT_ONCE) {
      decltype(S::load(source(0, true))) raw[AT_ONCE];
      typename S::Flips flips[AT_ONCE];
      auto inside = [&](int i) {
        return TURNS<S> % AT_ONCE ? group_start<S>(first + i) < TILE : in_tile<S>(group_start<S>(first + i));
      };
      UNROLL
      for (int i = 0; i < AT_ONCE; i++) {
        raw[i] = S::load(source(group_start<S>(first + i), inside(i)));
        flips[i] = S::template flips<Signs::Before>(table, (first + i) * CREW + crew_member());
      }
      UNROLL
      for (int i = 0; i < AT_ONCE; i++) {
        typename S::Values v;
        S::transform(raw[i], flips[i], v);
        if (inside(i)) put<S>(group_start<S>(first + i), v);
      }
    }
  }
}

// All but the last stage. `source(start, inside)` gives a reader of the input from a position on, which must
// read nothing unless that is inside the tile. The whole thread block must call this.
//
// Few blocks fit on a multiprocessor, and none loads while it adds. `fetch_ahead()` should prefetch for a
// later block, which keeps the memory bus busy meanwhile.
template <class Source, class Fetch>
DEVICE void begin_transform(Source source, Table table, Fetch fetch_ahead) {
  first_stage<First>(source, table);
  fetch_ahead();
  if constexpr (Middle::IDLE) {
    hand_over<First, Last>();
  } else {
    hand_over<First, Middle>();
#pragma unroll(UNROLLED<Middle>)
    for (int turn = 0; turn < TURNS<Middle>; turn++) {
      if (u32 start = group_start<Middle>(turn); is_needed<Middle>(start)) {
        Middle::Values v;
        take<Middle>(start, v);
        Middle::transform(v);
        put<Middle>(start, v);
      }
    }
    hand_over<Middle, Last>();
  }
}

// The results for a group that is in the tile.
DEVICE void finish_transform(u32 group, Table table, Last::Values& v) {
  auto flips = Last::flips<Signs::After>(table, group);
  take<Last>(Last::start(group), v);
  Last::transform(v);
  Last::flip(v, flips);
}

// Calls `sink(start, values)` with the scaled results of each of this thread's groups.
template <class Sink>
DEVICE void finish_tile(Table table, float scale, Sink sink) {
#pragma unroll(UNROLLED<Last>)
  for (int turn = 0; turn < TURNS<Last>; turn++) {
    if (u32 start = group_start<Last>(turn); is_needed<Last>(start)) {
      Last::Values v;
      finish_transform(turn * CREW + crew_member(), table, v);
      UNROLL
      for (float& value : v) value = multiply(value, scale);
      sink(start, v);
    }
  }
}
