// Moves packs between registers and one line of an array, whatever its alignment, step and length.
#pragma once
#include "common/ptx.cuh"

enum class Access {
  Aligned,  // every pack is aligned, and lies wholly inside the line or wholly outside
  Shifted,  // contiguous only: aligned vectors move, and are shifted in registers
  Singly,   // contiguous, one element at a time
  Strided,  // any step, one element at a time
};

constexpr i64 WHOLE = 1ll << 62;  // as a length, it reaches the end of any axis

// Whether a CTA that moves so many bytes should prefetch while the previous kernel ends. More than a few
// megabytes in all would slow that one down.
DEVICE bool prefetches_early(u32 bytes) { return blockIdx.x < (6 << 20) / bytes; }

struct Shape {
  i64 batches, rows, cols;
};

// The coordinates of an element, a tile or a scale.
struct Coord {
  i64 batch, row, col;
};

// In elements.
struct Strides {
  i64 batch, row, col;

  DEVICE i64 offset(i64 b, i64 r, i64 c = 0) const { return b * batch + r * row + c * col; }
  DEVICE i64 offset(Coord at) const { return offset(at.batch, at.row, at.col); }
};

// One value for each batch. A stride of 0 gives them all the same.
template <class T>
struct PerBatch {
  const T* data;
  i64 stride;

  DEVICE T operator[](i64 batch) const { return read<T>(data + batch * stride); }
};

// A line beyond the array has length 0. Past its length it reads as zeros and ignores writes.
template <class T>
struct Line {
  T* start;
  i64 step, length;
};

// The type in which an element is held: float64 narrows as it is loaded.
template <class T>
struct Holding {
  using Type = T;
};
template <>
struct Holding<float64> {
  using Type = float32;
};
template <class T>
using Held = typename Holding<T>::Type;

template <class T>
DEVICE u32 read_element(const T* address) {
  if constexpr (sizeof(T) == 8) return __float_as_uint(f64_to_f32(read<double>(address)));
  if constexpr (sizeof(T) == 4) return read<u32>(address);
  if constexpr (sizeof(T) == 2) return read<u16>(address);
  if constexpr (sizeof(T) == 1) return read<u8>(address);
}

template <class T>
DEVICE void write_element(T* address, u32 bits) {
  if constexpr (sizeof(T) == 4) write<u32>(address, bits);
  if constexpr (sizeof(T) == 2) write<u16>(address, bits);
  if constexpr (sizeof(T) == 1) write<u8>(address, bits);
}

template <int VECTOR, int WORDS>
DEVICE void read_vectors(const void* address, u32 (&words)[WORDS]) {
  UNROLL
  for (int i = 0; i < WORDS; i += VECTOR) {
    auto vector = read<Vector<VECTOR>>(static_cast<const u32*>(address) + i);
    UNROLL
    for (int j = 0; j < VECTOR; j++) words[i + j] = vector.words[j];
  }
}

template <int VECTOR>
DEVICE void write_vector(void* address, const u32* words) {
  Vector<VECTOR> vector;
  UNROLL
  for (int j = 0; j < VECTOR; j++) vector.words[j] = words[j];
  write(address, vector);
}

// Drops the first `bytes` (less than a vector) by selects: a run-time index would spill the registers.
template <int VECTOR, int WORDS>
DEVICE void shift_down(u32 (&words)[WORDS], int bytes) {
  UNROLL
  for (int i = 0; i + larger(VECTOR / 2, 1) < WORDS; i++) {
    u32 stay = words[i], move = words[i + larger(VECTOR / 2, 1)];
    words[i] = VECTOR == 1 ? __funnelshift_r(stay, move, 8 * bytes) : bytes & 2 * VECTOR ? move : stay;
  }
  if constexpr (VECTOR > 1) shift_down<VECTOR / 2>(words, bytes);
}

template <Access ACCESS, int N, class T>
DEVICE Pack<Held<T>, N> load(Line<const T> line, i64 at) {
  Pack<Held<T>, N> pack = {};
  constexpr int WORDS = pack.WORDS, VECTOR = smaller(WORDS, 4), SPAN = 4 * VECTOR / sizeof(T);
  if constexpr (ACCESS == Access::Aligned) {
    if (at < line.length) read_vectors<VECTOR>(line.start + at, pack.words);
    return pack;
  }
  if constexpr (ACCESS == Access::Shifted) {
    // The vectors overhang the pack, so the two ends of a line go element by element.
    int lead = reinterpret_cast<u64>(line.start + at) / sizeof(T) % SPAN;
    if (at >= lead && at - lead + N + SPAN <= line.length) {
      u32 window[WORDS + VECTOR];
      read_vectors<VECTOR>(line.start + at - lead, window);
      shift_down<VECTOR>(window, lead * sizeof(T));
      UNROLL
      for (int i = 0; i < WORDS; i++) pack.words[i] = window[i];
      return pack;
    }
  }
  const T* first = line.start + at * line.step;
  UNROLL
  for (int i = 0; i < N; i++) pack.put(i, at + i < line.length ? read_element(first + i * line.step) : 0);
  return pack;
}

// 4-bit codes move as bytes.
template <Access ACCESS, int N, class T>
  requires(BITS_OF<T> == 4)
DEVICE Pack<Held<T>, N> load(Line<const T> line, i64 at) {
  Line<const u8> bytes = {reinterpret_cast<const u8*>(line.start), line.step, (line.length + 1) >> 1};
  auto pack = relabel<T, N>(load<ACCESS, (N + 1) / 2>(bytes, at >> 1));
  if constexpr (N == 1) pack.words[0] >>= 4 * (at & 1);
  return pack;
}

// In aligned runs of up to RUN elements, each wholly inside the line or outside; 0 if they lie apart. That
// takes more instructions than a Shifted load but no branch, so several packs' loads are in flight at once.
template <int RUN, int N, class T>
DEVICE Pack<T, N> load_runs(Line<const T> line, int at) {
  constexpr int COUNT = larger(smaller(RUN, N), 1), BYTES = COUNT * sizeof(T);
  Pack<T, N> pack = {};
  UNROLL
  for (int i = 0; i < N; i += COUNT) {
    const T* from = RUN ? line.start + at + i : line.start + (at + i) * line.step;
    bool inside = at + i < int(line.length);
    if constexpr (BYTES < 4) {
      using Run = Either<BYTES == 1, u8, u16>;
      pack.words[i / pack.PER_WORD] |= (inside ? u32(read<Run>(from)) : 0) << i % pack.PER_WORD * pack.BITS;
    } else {
      auto run = inside ? read<Vector<BYTES / 4>>(from) : Vector<BYTES / 4>{};
      UNROLL
      for (int w = 0; w < BYTES / 4; w++) pack.words[i / pack.PER_WORD + w] = run.words[w];
    }
  }
  return pack;
}

// A run of lanes that starts off a vector's boundary has one vector's worth of elements left over: the
// first `head` of its first pack, and the end of its last. Its lanes share them out.
template <int RUN, class T, int N>
DEVICE void store_ends(Line<T> line, i64 at, const Pack<T, N>& pack, int head) {
  constexpr int WORDS = Pack<T, N>::WORDS, VECTOR = smaller(WORDS, 4), PER_WORD = 4 / sizeof(T);
  constexpr int SPAN = VECTOR * PER_WORD;
  int lane = threadIdx.x % RUN;
  UNROLL
  for (int base = 0; base < SPAN; base += RUN) {
    int i = base + lane, owner = threadIdx.x - lane + (i < head ? 0 : RUN - 1);
    u32 word = 0;
    UNROLL
    for (int w = base / PER_WORD; w < VECTOR && w * PER_WORD < base + RUN; w++) {
      u32 front = pack.words[w], back = pack.words[WORDS - VECTOR + w];
      u32 offered = __shfl_sync(~0u, lane == 0 ? front : back, owner);
      if (i / PER_WORD == w) word = offered;
    }
    i64 place = at + (i - lane * N + (i < head ? 0 : RUN * N - SPAN));
    if (i < SPAN && place < line.length) write_element(line.start + place, word >> i % PER_WORD * pack.BITS);
  }
}

// Each lane leaves its unaligned head to the lane before it, and takes the head of the next.
template <int RUN, class T, int N>
DEVICE void store_shifted(Line<T> line, i64 at, const Pack<T, N>& pack) {
  constexpr int WORDS = Pack<T, N>::WORDS, VECTOR = smaller(WORDS, 4), SPAN = 4 * VECTOR / sizeof(T);
  int head = -(reinterpret_cast<u64>(line.start + at) / sizeof(T)) % SPAN;
  store_ends<RUN>(line, at, pack, head);

  Pack<T, N + SPAN> window;
  UNROLL
  for (int i = 0; i < WORDS + VECTOR; i++) {
    window.words[i] = i < WORDS ? pack.words[i % WORDS] : __shfl_down_sync(~0u, pack.words[i % WORDS], 1);
  }
  shift_down<VECTOR>(window.words, head * sizeof(T));
  T* address = line.start + at + head;
  int count = larger(smaller<i64>(line.length - at - head, threadIdx.x % RUN == RUN - 1 ? N - SPAN : N), 0ll);
  UNROLL
  for (int first = 0; first < N; first += SPAN) {
    if (first + SPAN <= count) {
      write_vector<VECTOR>(address + first, window.words + first / window.PER_WORD);
    } else if (first < count) {
      UNROLL
      for (int i = first; i < first + SPAN - 1; i++) {
        if (i < count) write_element(address + i, window.get(i));
      }
    }
  }
}

// Groups of RUN lanes hold consecutive packs of one line. The whole warp must call this.
template <Access ACCESS, int RUN, class T, int N>
DEVICE void store(Line<T> line, i64 at, const Pack<T, N>& pack) {
  if constexpr (ACCESS == Access::Aligned) {
    constexpr int WORDS = Pack<T, N>::WORDS, VECTOR = smaller(WORDS, 4);
    UNROLL
    for (int i = 0; i < WORDS; i += VECTOR) {
      if (at < line.length) write_vector<VECTOR>(line.start + at + i * pack.PER_WORD, pack.words + i);
    }
  } else if constexpr (ACCESS == Access::Shifted && RUN > 1) {
    store_shifted<RUN>(line, at, pack);
  } else {
    UNROLL
    for (int i = 0; i < N; i++) {
      if (at + i < line.length) write_element(line.start + (at + i) * line.step, pack.get(i));
    }
  }
}

template <Access ACCESS, int RUN, class T, int N>
  requires(BITS_OF<T> == 4)
DEVICE void store(Line<T> line, i64 at, const Pack<T, N>& pack) {
  auto bytes = relabel<u8, N / 2>(pack);
  if constexpr (ACCESS != Access::Aligned) {
    // The half after an odd width is zero, even in a NaN block.
    UNROLL
    for (int w = 0; w < bytes.WORDS; w++) {
      if ((line.length - at) >> 3 == w) bytes.words[w] &= ~(0xfu << 4 * (line.length & 7));
    }
  }
  store<ACCESS, RUN>(Line<u8>{reinterpret_cast<u8*>(line.start), line.step, (line.length + 1) >> 1}, at >> 1,
                     bytes);
}
