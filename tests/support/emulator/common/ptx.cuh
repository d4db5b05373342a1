// kernels/common/ptx.cuh for the CPU.
#pragma once
#include "common/ptx_math.cuh"

inline void let_next_kernel_start() {}
inline void await_previous_kernel(bool = true) { note_wait(); }

template <int THREADS>
void sync_threads(u32 barrier) {
  meet_at_numbered_barrier(barrier, THREADS);
}

inline bool any_in_cta(bool vote) { return emulator::block_barrier(vote) > 0; }

template <class V>
V read(const void* address) {
  check_access(address, sizeof(V), false);
  return *static_cast<const V*>(address);
}

template <class V>
void write(void* address, V value) {
  check_access(address, sizeof(V), true);
  *static_cast<V*>(address) = value;
}

inline Vector<4> read_once(const void* address) { return read<Vector<4>>(address); }
inline Vector<4> read_widely(const void* address) { return read<Vector<4>>(address); }

inline void prefetch(const void* address) { check_address(address, 1, false); }

inline void prefetch_range(const void* address, u32 bytes) {
  check_access(address, 16, false);
  check_access(static_cast<const u8*>(address) + bytes - 16, 16, false);
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(dynamic_shared());
}

inline u32 rank_in_cluster() { return cluster_rank(); }
inline void sync_cluster() { cluster_barrier(); }

template <class T>
T* in_cta(T* address, u32 rank) {
  return static_cast<T*>(shared_of(address, rank));
}

template <class V>
V read_shared(const V* address) {
  check_shared(address, sizeof(V), false);
  return *address;
}

inline void load_columns(u32 (&words)[4], const void* row) {
  const Offer* lanes = swap_words(read_shared(static_cast<const Vector<4>*>(row)).words, 4);
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) {
    words[i] =
        __byte_perm(lanes[8 * i + 2 * t][g / 2], lanes[8 * i + 2 * t + 1][g / 2], g % 2 ? 0x7632 : 0x5410);
  }
}

template <class V>
void write_shared(V* address, V value) {
  check_shared(address, sizeof(V), true);
  *address = value;
}

// It counts as a read, which races with any plain write but not with another addition.
inline void add_to_shared(u32* address, u32 value) {
  check_shared(address, sizeof(u32), false);
  *address += value;
}
