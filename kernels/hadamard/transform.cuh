// The Hadamard transform of a tile of TILE positions, by THREADS threads. A CTA takes PER_CTA tiles.
//
// Three levels trade float32 values through shared memory. The first takes a radix that suits its loads, most
// often one whose runs are far apart, and the last one whose layout suits what follows. The middle one takes
// the rest, if there is any. Every level's groups lie within a UNIT of whole blocks.
#pragma once
#include "hadamard/staged_mma.cuh"

// Only a first level may be on tensor cores.
template <class Config>
using FirstLevel = Either<!USED<typename Config::Operand>, RegisterLevel<Config>,
                          Either<Config::STAGED, StagedMma<Config>, MmaLevel<Config>>>;

template <class Config, int PER_CTA = 1>
struct Transform {
  using First = FirstLevel<typename Config::First>;
  using Middle = RegisterLevel<typename Config::Middle>;
  using Last = RegisterLevel<typename Config::Last>;
  static constexpr int UNIT = Config::UNIT, TILE = Config::TILE, THREADS = Config::THREADS;
  static constexpr int LIVE = Config::LIVE;                            // a unit's part that is not cropped
  static constexpr int PADDING = Config::PADDING;                      // after each unit in shared memory
  static constexpr int PREFETCH_DISTANCE = Config::PREFETCH_DISTANCE;  // in tiles
  static_assert((TILE % UNIT == 0 || UNIT % TILE == 0) && TILE % Last::VALUES == 0);
  static_assert(!First::MMA || THREADS % 32 == 0, "tensor cores need whole warps");

  Table<Config> table;

  // This thread's number among those of its tile.
  static DEVICE u32 thread() { return threadIdx.x % THREADS; }

  // How many groups a thread takes, one after another.
  template <class S>
  static constexpr int ITERATIONS = (TILE / S::VALUES + THREADS - 1) / THREADS;

  // Unrolling the iterations over large groups would only slow compilation.
  template <class S>
  static constexpr int UNROLLED = S::VALUES < 64 ? smaller(ITERATIONS<S>, 8) : 1;

  // Where a thread's group starts in the tile. Left-over threads start beyond it.
  template <class S>
  static DEVICE u32 group_start(int iteration) {
    return S::start(iteration * THREADS + thread());
  }

  template <class S>
  static DEVICE bool in_tile(u32 start) {
    return TILE / S::VALUES % THREADS == 0 || start < TILE;
  }

  // A cropped row has nothing from LIVE on, which matters only to the first level. Whole warps skip it.
  template <class S>
  static DEVICE bool is_needed(u32 start) {
    constexpr int WARP_VALUES = 32 * S::VALUES;
    return in_tile<S>(start) && (LIVE == UNIT || start % UNIT / WARP_VALUES * WARP_VALUES < LIVE);
  }

  // Permutes the eight chunks of each 128 bytes, so that the lanes of every level fall on different banks:
  // bits 5 to 7 and 8 to 10 of a position both flip bits 2 to 4, which number its chunk. Where each lane of
  // the middle level has a narrow block to itself, PADDING does most of that, and only bit 2 is flipped.
  static constexpr u32 SWIZZLED = PADDING ? 0b00100 : 0b11100;
  static DEVICE constexpr u32 swizzle(u32 position) {
    u32 flips = (position >> 5 ^ position >> 8) << 2;
    return position ^ (flips & SWIZZLED);
  }

  // How many of a group's values move through shared memory at once.
  template <class S>
  static constexpr int PIECE = smaller(S::LANES == 1 ? S::VALUES : S::RUN, 4);

  // The place in shared memory of N values, from position `start + offset` on. Where the two are DISJOINT,
  // sharing no bits, the swizzle splits, and most of it becomes an immediate.
  template <int N, bool DISJOINT>
  static DEVICE Vector<N>* place(u32 start, int offset) {
    u32 base = PER_CTA > 1 ? threadIdx.x / THREADS * TILE : 0;  // is added after the swizzle
    if constexpr (PADDING) {
      base = start / UNIT * (UNIT + PADDING);
      start %= UNIT;
    } else if constexpr (is_pow2(TILE)) {
      start += base;
      base = 0;
    }
    u32 byte;
    if constexpr (DISJOINT) {
      u32 flipped = swizzle(offset) & SWIZZLED, immediate = swizzle(offset) & ~SWIZZLED;
      byte = (4 * swizzle(start) ^ 4 * flipped) + 4 * immediate;
    } else {
      byte = 4 * swizzle(start + offset);
    }
    return reinterpret_cast<Vector<N>*>(shared_memory<u8>() + byte + 4 * base);
  }

  // The place of the piece that begins at a group's value i.
  template <class S>
  static DEVICE Vector<PIECE<S>>* piece(u32 start, int i) {
    constexpr bool DISJOINT = PADDING || is_pow2(S::SPAN) || S::SPAN == TILE;
    return place<PIECE<S>, DISJOINT>(start, S::offset(i));
  }

  // These two move a group of level S to and from shared memory.
  template <class S>
  static DEVICE void put(u32 start, const float* v) {
    UNROLL
    for (int i = 0; i < S::VALUES; i += PIECE<S>) {
      Vector<PIECE<S>> vector;
      UNROLL
      for (int j = 0; j < PIECE<S>; j++) vector.words[j] = __float_as_uint(v[i + j]);
      write_shared(piece<S>(start, i), vector);
    }
  }

  template <class S>
  static DEVICE void take(u32 start, S::Values& v) {
    UNROLL
    for (int i = 0; i < S::VALUES; i += PIECE<S>) {
      auto vector = read_shared(piece<S>(start, i));
      UNROLL
      for (int j = 0; j < PIECE<S>; j++) v[i + j] = __uint_as_float(vector.words[j]);
    }
  }

  // A warp needs no more than its own barrier where it covers the same positions in both levels.
  template <class A, class B>
  static DEVICE void sync_levels() {
    constexpr bool SAME_POSITIONS = requires {  // which is false of a level on tensor cores
      requires A::VALUES == B::VALUES && 32 % A::LANES == 0 && 32 % B::LANES == 0;
    };
    if constexpr (THREADS <= 32 || SAME_POSITIONS) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  // Takes the input through the first level, into shared memory.
  DEVICE void first_level(auto source) const {
    if constexpr (First::STAGED) {
      First::run(*this, source);
    } else if constexpr (First::MMA) {
      ROLLED
      for (u32 job = thread() / 32; job < First::jobs(TILE); job += THREADS / 32) {
        First::run(job, TILE, source, table, [](u32 position, const float* results) {
          put<Group<First::RESULTS, 1, First::RESULTS>>(position, results);
        });
      }
    } else {
      in_registers(source, [](u32 start, const float* v) { put<First>(start, v); });
    }
  }

  // Takes a first level in registers, and calls `sink(start, values)` for each of this thread's groups. Loads
  // are all in flight before the first is used, as far as registers allow.
  DEVICE void in_registers(auto source, auto sink) const {
    constexpr int MOST_IN_FLIGHT = 128;  // values
    constexpr int COUNT = ITERATIONS<First>;
    constexpr int AT_ONCE = smaller(COUNT, larger(MOST_IN_FLIGHT / First::VALUES, 1));
    ROLLED
    for (int first = 0; first < COUNT; first += AT_ONCE) {
      decltype(First::template load<LIVE>(source(0, true))) raw[AT_ONCE];
      typename First::Flips flips[AT_ONCE];
      auto start = [&](int i) { return group_start<First>(first + i); };
      auto inside = [&](int i) { return COUNT % AT_ONCE ? start(i) < TILE : in_tile<First>(start(i)); };
      UNROLL
      for (int i = 0; i < AT_ONCE; i++) {
        raw[i] = First::template load<LIVE>(source(start(i), inside(i)));
        flips[i] = First::template flips<Signs::Before>(table, (first + i) * THREADS + thread());
      }
      UNROLL
      for (int i = 0; i < AT_ONCE; i++) {
        typename First::Values v;
        First::transform(raw[i], flips[i], v);
        if (inside(i)) sink(start(i), v);
      }
    }
  }

  // Takes all but the last level. `source(start, inside)` gives a reader of the input from a position on,
  // which must read nothing unless that is inside the tile. The whole CTA must call this.
  //
  // Few CTAs fit on a multiprocessor, and none loads while it adds. `fetch_ahead()` should prefetch for a
  // later one, which keeps the memory bus busy meanwhile.
  DEVICE void begin(auto source, auto fetch_ahead) const {
    first_level(source);
    fetch_ahead();
    sync_levels<First, Either<Middle::IDLE, Last, Middle>>();
    middle_level();
  }

  static DEVICE void middle_level() {
    if constexpr (!Middle::IDLE) {
#pragma unroll(UNROLLED<Middle>)
      for (int i = 0; i < ITERATIONS<Middle>; i++) {
        if (u32 start = group_start<Middle>(i); is_needed<Middle>(start)) {
          typename Middle::Values v;
          take<Middle>(start, v);
          Middle::transform(v);
          put<Middle>(start, v);
        }
      }
      sync_levels<Middle, Last>();
    }
  }

  // Takes a group that is in the tile through the last level.
  DEVICE void finish_group(u32 group, Last::Values& v) const {
    auto flips = Last::template flips<Signs::After>(table, group);
    take<Last>(Last::start(group), v);
    Last::transform(v);
    Last::flip(v, flips);
  }

  // Calls `sink(start, values)` with the scaled results of each of this thread's groups.
  DEVICE void finish(float scale, auto sink) const {
#pragma unroll(UNROLLED<Last>)
    for (int i = 0; i < ITERATIONS<Last>; i++) {
      if (u32 start = group_start<Last>(i); is_needed<Last>(start)) {
        typename Last::Values v;
        finish_group(i * THREADS + thread(), v);
        UNROLL
        for (float& value : v) value = multiply(value, scale);
        sink(start, v);
      }
    }
  }
};
