// The sequences of a batch: which keys each query sees, and in which slots of the cache those lie.
//
// A cache without pages counts as one that has a single page for each sequence.
#pragma once
#include "common/memory.cuh"

struct KeyRange {
  int first, end;

  DEVICE int size() const { return larger(end - first, 0); }
  DEVICE bool has(int key) const { return key >= first && key < end; }
  DEVICE bool covers(KeyRange other) const { return first <= other.first && other.end <= end; }
  DEVICE KeyRange within(KeyRange other) const {
    return {larger(first, other.first), smaller(end, other.end)};
  }
};

struct Slot {
  u32 page, row;
};

// Divides numbers under 2^31 in half the instructions of a FastDivmod.
struct PageSize {
  u32 value;
  u32 multiplier, shift;  // ceil(2^(31 + shift) / value), and ceil(log2(value))

  DEVICE u32 page_of(u32 key) const { return u32(u64(2 * key) * multiplier >> 32) >> shift; }
};

template <class Config>
struct Sequences {
  static constexpr bool HAS_LENGTHS = USED<typename Config::Length>;
  static constexpr bool PAGED = USED<typename Config::Entry>;
  using Length = Either<HAS_LENGTHS, typename Config::Length, int>;
  using Entry = Either<PAGED, typename Config::Entry, int>;

  int count;
  int capacity;  // the most keys that a sequence can have
  int tokens;    // the newest ones of each sequence, whose queries attend
  int causal, window;
  PerBatch<Length> lengths;
  PerBatch<Entry> page_table;  // of which a sequence's entries are contiguous
  PageSize page_size;
  u32 pages;

  DEVICE int length(int sequence) const {
    return HAS_LENGTHS ? larger<Length>(smaller<Length>(lengths[sequence], capacity), 0) : capacity;
  }

  // For a whole warp. The shuffle tells the compiler that the lanes agree, and so saves registers. CUDA 13.0
  // miscompiles what follows the shuffle of a constant, which `capacity` is under XLA.
  DEVICE int warp_length(int sequence) const {
    return HAS_LENGTHS ? __shfl_sync(~0u, length(sequence), 0) : capacity;
  }

  // The keys that the queries of any of these tokens see, in a sequence of this length.
  DEVICE KeyRange seen_by(int length, int first_token, int last_token) const {
    auto end_of = [&](int token) { return larger(length - (tokens - 1 - token) * causal, 0); };
    return {larger(end_of(first_token) - window, 0), end_of(last_token)};
  }

  DEVICE KeyRange seen_by(int length, int token) const { return seen_by(length, token, token); }
  DEVICE KeyRange seen_by_all(int length, int first_token, int last_token) const {
    return seen_by(length, first_token).within(seen_by(length, last_token));
  }
  DEVICE KeyRange seen(int length) const { return seen_by(length, 0, tokens - 1); }

  // Finding a slot has two steps, so that other work can hide the wait for the page table.
  struct Lookup {
    Entry entry;
    u32 row;
  };

  DEVICE Lookup look_up(int sequence, int key) const {
    if constexpr (!PAGED) return {sequence, u32(key)};
    u32 index = page_size.page_of(key);
    return {entry(sequence, index), key - index * page_size.value};
  }

  // A page that does not exist becomes page 0. `poison` spoils what is made of it.
  DEVICE Slot slot_of(Lookup found) const {
    return {!PAGED || exists(found.entry) ? u32(found.entry) : 0, found.row};
  }

  // NaN if the page of any of these keys does not exist, and else 0. The whole CTA calls this, and
  // synchronizes.
  DEVICE float poison(int sequence, KeyRange keys) const {
    bool lacks_page = false;
    if (PAGED && keys.size()) {
      u32 first = page_size.page_of(keys.first), last = page_size.page_of(keys.end - 1);
      for (u32 index = first + threadIdx.x; index <= last; index += blockDim.x)
        lacks_page |= !exists(entry(sequence, index));
    }
    return any_in_cta(lacks_page) ? __uint_as_float(QUIET_NAN) : 0;
  }

  DEVICE Entry entry(int sequence, u32 index) const {
    return read<Entry>(bytes_on(page_table.data + sequence * page_table.stride, index, sizeof(Entry)));
  }

  DEVICE bool exists(Entry page) const { return Either<sizeof(Entry) == 8, u64, u32>(page) < pages; }
};
