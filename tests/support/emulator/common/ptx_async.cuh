// kernels/common/ptx_async.cuh for the CPU, on twin.cpp.
#pragma once
#include "common/entry.cuh"
#include "common/ptx.cuh"

template <bool THROUGH_L1>
void copy_async(void* to, const void* from, int bytes) {
  copy_later(to, from, 16, bytes);
}
inline void copy_word_async(void* to, const void* from) { copy_later(to, from, 4, 4); }
inline void commit_copies() { commit(Queue::Copies); }

template <int PENDING>
void await_copies() {
  finish(Queue::Copies, PENDING);
}

inline bool is_elected() { return threadIdx.x % 32 == 0; }
inline void cluster_sync() { cluster_barrier(); }
inline void fence_barrier_init() {}

struct Mbarrier {
  u64 state;

  void init(u32 arrivals) { init_barrier(this, arrivals); }
  void arrive() { arrive_at_barrier(this, 0); }
  void arrive_in_cta(u32 rank) { arrive_at_barrier(in_cta(this, rank), 0); }
  void arrive_expecting(u32 bytes) { arrive_at_barrier(this, bytes); }
  void arrive_after_copies() { land_copies_at(this); }
  bool has_completed(u32 parity) { return test_barrier(this, parity); }
  void await(u32 parity) { await_barrier(this, parity); }
};

inline void store_to_cta(Vector<4>* to, Vector<4> value, Mbarrier& landed, u32 rank) {
  send_later(in_cta(to, rank), value.words, 16, in_cta(&landed, rank));
}

inline void fence_for_tma() {}
inline void prepare_tensor_map(TensorMap, const void*, void*) {}

struct Tma {
  struct Corner {
    int batch, row, byte;
  };

  TensorMap map;

  explicit Tma(TensorMap map, bool = false) : map(map) {}

  void prefetch(Corner) const {}

  void load(void* to, Corner at, Mbarrier& landed, u16 multicast_mask = 0) const {
    u32 ranks = multicast_mask ? multicast_mask : 1 << rank_in_cluster();
    load_box(map.descriptor, to, at.batch, at.row, at.byte, &landed, ranks);
  }

  void store(const void* from, Corner at) const {
    store_box(map.descriptor, from, at.batch, at.row, at.byte);
    commit(Queue::Stores);
  }
};

template <int PENDING>
void await_tma_stores() {
  finish(Queue::Stores, PENDING);
}
