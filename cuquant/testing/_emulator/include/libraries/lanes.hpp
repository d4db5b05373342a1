// Some lanes of a warp that work as one group. Cooperative groups and CUB are built on this.
#pragma once

namespace emulator {

EMULATED unsigned rank_in_block() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
EMULATED unsigned threads_in_block() { return blockDim.x * blockDim.y * blockDim.z; }

// For a result that CUDA leaves undefined. A kernel whose results depend on it is at fault.
template <class T>
EMULATED T undefined() {
  T unset;
  return unset;
}

struct LaneGroup {
  unsigned mask;

  // The `width` consecutive lanes that this one is among. A block's last warp may have fewer.
  EMULATED static LaneGroup of_width(unsigned width) {
    unsigned first = lane() / width * width, in_warp = threads_in_block() - rank_in_block() / 32 * 32;
    return {((1ull << width) - 1 << first & (1ull << min(in_warp, 32u)) - 1)};
  }

  EMULATED unsigned size() const { return __popc(mask); }
  EMULATED unsigned rank() const { return __popc(mask & (1u << lane()) - 1); }

  EMULATED unsigned lane_of(unsigned rank) const {
    unsigned rest = mask;
    for (; rank; rank--) rest &= rest - 1;
    return __ffs(rest) - 1;
  }

  // From a bit for each lane, to a bit for each rank.
  EMULATED unsigned by_rank(unsigned lanes) const {
    unsigned ranks = 0;
    for (unsigned i = 0; i < size(); i++) ranks |= (lanes >> lane_of(i) & 1) << i;
    return ranks;
  }

  // The value of the member of that rank or, if there is none, its own. It may be of any size.
  template <class T>
  EMULATED T from(unsigned source_rank, T value) const {
    unsigned source = source_rank < size() ? lane_of(source_rank) : lane();
    for (Size start = 0; start < sizeof(T); start += sizeof(Word)) {
      char* part = reinterpret_cast<char*>(&value) + start;
      Size bytes = min(sizeof(T) - start, sizeof(Word));
      Word word = 0;
      memcpy(&word, part, bytes);
      word = shuffle(mask, word, source);
      memcpy(part, &word, bytes);
    }
    return value;
  }

  // In the order of the ranks, so `combine` need not commute. Only the first `count` members have values.
  template <class T>
  EMULATED T inclusive_scan(T value, auto combine, unsigned count = 32) const {
    for (unsigned own = rank(), step = 1; step < size(); step *= 2) {
      T before = from(own - step, value);
      if (own >= step && own < count) value = combine(before, value);
    }
    return value;
  }

  template <class T>
  EMULATED T reduce(T value, auto combine, unsigned count = 32) const {
    return from(min(count, size()) - 1, inclusive_scan(value, combine, count));
  }
};

}  // namespace emulator
