// Lets the CTAs of a cluster divide one sequence's keys, and add up their Partials with no second kernel.
//
// The CTAs take turns at owning the queries. Each sends its Partial of a query to an inbox in the shared
// memory of that query's owner.
#pragma once
#include "attention/partial.cuh"
#include "attention/sequences.cuh"
#include "common/ptx_async.cuh"

template <class Config>
struct Cluster;

#if __CUDA_ARCH__ >= 900
template <class Config>
struct Cluster {
  using Partial = ::Partial<Config::WIDTH>;
  static constexpr int MOST_INBOXES = 16;

  // A Partial as it travels: each lane's floats, in whole vectors.
  static constexpr int VECTORS = (sizeof(Partial) + 15) / 16;
  using Letter = Vector<4>[VECTORS][32];
  union Packed {
    Partial partial;
    Vector<4> vectors[VECTORS];
  };

  // A launch has room only for the letters that it sends: one from each CTA in each inbox.
  struct Shared {
    Mbarrier landed[MOST_INBOXES];
    Letter letters[1];
  };

  static_assert(sizeof(Letter) == Config::LETTER_BYTES && sizeof(Shared) - sizeof(Letter) == 128);

  int log2_ctas;
  u32 first_float;  // of its shared memory

  DEVICE Shared& shared() const { return *reinterpret_cast<Shared*>(shared_memory<float>() + first_float); }
  DEVICE int ctas() const { return 1 << log2_ctas; }
  DEVICE int rank() const { return blockIdx.x & (ctas() - 1); }
  DEVICE u32 index() const { return blockIdx.x >> log2_ctas; }

  DEVICE void set_up() const {
    if (threadIdx.x == 0) {
      // compute-sanitizer expects as many barriers as there are instructions that initialize one.
      UNROLL
      for (int inbox = 0; inbox < MOST_INBOXES; inbox++) shared().landed[inbox].init(1);
      fence_barrier_init();
    }
    cluster_sync();
  }

  // This CTA's share of some keys, in whole tiles.
  DEVICE KeyRange share_of(KeyRange keys, int tile_keys) const {
    int share = ((keys.size() + tile_keys * ctas() - 1) >> log2_ctas) / tile_keys * tile_keys;
    return keys.within({keys.first + rank() * share, keys.first + (rank() + 1) * share});
  }

  DEVICE void send(const Partial& partial, int query) const {
    int inbox = query >> log2_ctas, owner = query & (ctas() - 1);
    Letter* letter = shared().letters + inbox * ctas() + rank();
    Packed packed = {.vectors = {}};
    packed.partial = partial;
    UNROLL
    for (int i = 0; i < VECTORS; i++)
      store_to_cta(&(*letter)[i][threadIdx.x % 32], packed.vectors[i], shared().landed[inbox], owner);
  }

  DEVICE int query_in(int inbox) const { return inbox * ctas() + rank(); }

  // Adds an inbox's Partials in a fixed order, so that results can be reproduced.
  DEVICE Partial receive(int inbox) const {
    Mbarrier& landed = shared().landed[inbox];
    if (threadIdx.x % 32 == 0) landed.arrive_expecting(ctas() * sizeof(Letter));
    landed.await(0);
    return Partial::template sum_of<4>(ctas(), [&](int sender) {
      const Letter* letter = shared().letters + inbox * ctas() + sender;
      Packed packed = {.vectors = {}};
      UNROLL
      for (int i = 0; i < VECTORS; i++) packed.vectors[i] = read_shared(&(*letter)[i][threadIdx.x % 32]);
      return packed.partial;
    });
  }
};
#endif

template <>
struct Cluster<void> {
  DEVICE u32 index() const { return blockIdx.x; }
  DEVICE void set_up() const {}
  DEVICE KeyRange share_of(KeyRange keys, int) const { return keys; }
};
