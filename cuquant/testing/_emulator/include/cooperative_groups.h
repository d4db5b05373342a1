// Cooperative groups: blocks, tiles of up to a warp, coalesced groups, and their reductions and scans.
#pragma once
#include "libraries/lanes.hpp"
#include "standard/functional.hpp"

namespace cooperative_groups {

// A whole block, or some lanes of a warp.
struct thread_group {
  emulator::LaneGroup __lanes;  // none, for a block

  EMULATED void sync() const { __lanes.mask ? __syncwarp(__lanes.mask) : __syncthreads(); }
  EMULATED unsigned thread_rank() const { return __lanes.mask ? __lanes.rank() : emulator::rank_in_block(); }
  EMULATED unsigned num_threads() const {
    return __lanes.mask ? __lanes.size() : emulator::threads_in_block();
  }
  EMULATED unsigned size() const { return num_threads(); }
};

struct thread_block : thread_group {
  EMULATED static void sync() { __syncthreads(); }
  EMULATED static dim3 group_index() { return blockIdx; }
  EMULATED static dim3 thread_index() { return threadIdx; }
  EMULATED static dim3 dim_threads() { return blockDim; }
  EMULATED static dim3 group_dim() { return blockDim; }
};

struct grid_group {
  using Count = unsigned long long;

  __attribute__((__error__("the emulator lacks a barrier across a grid"))) static void sync();
  EMULATED static Count block_rank() {
    return blockIdx.x + gridDim.x * (blockIdx.y + Count(gridDim.y) * blockIdx.z);
  }
  EMULATED static Count num_blocks() { return Count(gridDim.x) * gridDim.y * gridDim.z; }
  EMULATED static Count thread_rank() {
    return block_rank() * emulator::threads_in_block() + emulator::rank_in_block();
  }
  EMULATED static Count num_threads() { return num_blocks() * emulator::threads_in_block(); }
  EMULATED static Count size() { return num_threads(); }
  EMULATED static dim3 block_index() { return blockIdx; }
  EMULATED static dim3 dim_blocks() { return gridDim; }
};

struct coalesced_group : thread_group {
  unsigned __meta_rank, __meta_size;

  EMULATED unsigned meta_group_rank() const { return __meta_rank; }
  EMULATED unsigned meta_group_size() const { return __meta_size; }

  EMULATED auto shfl(auto value, unsigned source) const { return __lanes.from(source % size(), value); }
  EMULATED auto shfl_up(auto value, unsigned delta) const {
    return __lanes.from(thread_rank() - delta, value);
  }
  EMULATED auto shfl_down(auto value, unsigned delta) const {
    return __lanes.from(thread_rank() + delta, value);
  }

  EMULATED int any(int vote) const { return __any_sync(__lanes.mask, vote); }
  EMULATED int all(int vote) const { return __all_sync(__lanes.mask, vote); }
  EMULATED unsigned ballot(int vote) const { return __lanes.by_rank(__ballot_sync(__lanes.mask, vote)); }
  EMULATED unsigned match_any(auto value) const {
    return __lanes.by_rank(__match_any_sync(__lanes.mask, value));
  }
  EMULATED unsigned match_all(auto value, int& alike) const {
    return __lanes.by_rank(__match_all_sync(__lanes.mask, value, &alike));
  }
};

template <unsigned SIZE, class Parent = void>
struct thread_block_tile : coalesced_group {
  static_assert(SIZE <= 32, "the emulator lacks tiles of more than 32 threads");
  static_assert(SIZE && !(SIZE & (SIZE - 1)), "a tile's size must be a power of two");

  EMULATED explicit thread_block_tile(const coalesced_group& members) : coalesced_group(members) {}
  template <class Other>
  EMULATED thread_block_tile(const thread_block_tile<SIZE, Other>& other) : coalesced_group(other) {}

  static constexpr unsigned num_threads() { return SIZE; }
  static constexpr unsigned size() { return SIZE; }
  EMULATED auto shfl_xor(auto value, unsigned bits) const {
    return __lanes.from(thread_rank() ^ bits, value);
  }
};

EMULATED thread_block this_thread_block() { return {}; }
EMULATED grid_group this_grid() { return {}; }
EMULATED coalesced_group coalesced_threads() { return {{{__activemask()}}, 0, 1}; }
EMULATED void sync(const auto& group) { group.sync(); }
EMULATED void synchronize(const auto& group) { group.sync(); }

EMULATED coalesced_group tiled_partition(const thread_group& parent, unsigned size) {
  if (size > 32 || __popc(size) != 1) emulator::fail("a tile whose size is no power of two up to 32");
  if (parent.size() % size) emulator::fail("a tile whose size does not divide its group's");
  unsigned tile = parent.thread_rank() / size, mask = 0;
  for (unsigned rank = tile * size; rank < (tile + 1) * size; rank++)
    mask |= 1u << (parent.__lanes.mask ? parent.__lanes.lane_of(rank) : rank % 32);
  return {{{mask}}, tile, parent.size() / size};
}

template <unsigned SIZE, class Parent>
EMULATED thread_block_tile<SIZE, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<SIZE, Parent>(tiled_partition(parent, SIZE));
}

EMULATED coalesced_group labeled_partition(const coalesced_group& parent, auto label) {
  return {{{__match_any_sync(parent.__lanes.mask, label)}}, 0, 1};
}

EMULATED coalesced_group binary_partition(const coalesced_group& parent, bool side) {
  return labeled_partition(parent, int(side));
}

using std::plus, std::bit_and, std::bit_or, std::bit_xor;

// These two give one of their operands, and not a comparison.
template <class T>
using less = cuda::minimum<T>;
template <class T>
using greater = cuda::maximum<T>;

template <class T>
EMULATED T reduce(const coalesced_group& group, T value, auto combine) {
  return group.__lanes.reduce(value, combine);
}

template <class T, class Combine = plus<T>>
EMULATED T inclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  return group.__lanes.inclusive_scan(value, combine);
}

template <class T, class Combine = plus<T>>
EMULATED T exclusive_scan(const coalesced_group& group, T value, Combine combine = {}) {
  T before = group.shfl_up(inclusive_scan(group, value, combine), 1);
  return group.thread_rank() ? before : T{};
}

}  // namespace cooperative_groups
