// The transform of a block that is too large for one CTA's shared memory, by a cluster of CTAs.
//
// Layout: each CTA's tile is a consecutive part of the block. The first level's runs span all the tiles. Each
// CTA takes its share of those groups, and sends every result to the shared memory of the tile that it falls
// in. The later levels stay within a tile.
#pragma once
#include "common/ptx_async.cuh"
#include "hadamard/transform.cuh"

template <class Config>
struct ClusterTransform : Transform<Config> {
  using Base = Transform<Config>;
  using First = Base::First;
  using Local = Group<First::RUN, First::RADIX / Config::CLUSTER, First::STRIDE>;  // what one tile gets
  static constexpr int TILE = Base::TILE;
  static_assert(First::SPAN == Config::CLUSTER * TILE && Local::SPAN == TILE && First::RUN % 4 == 0);

  // As Transform's, but `source` counts from the block's start. All the block has been read when this
  // returns, so the results may take its place.
  DEVICE void begin(auto source, auto fetch_ahead) const {
#if __CUDA_ARCH__ >= 900
    auto& landed = *reinterpret_cast<Mbarrier*>(shared_memory<float>() + TILE);
    if (threadIdx.x == 0) {
      landed.init(1);
      landed.arrive_expecting(4 * TILE);
      fence_barrier_init();
    }
    cluster_sync();
    u32 rank = blockIdx.x % Config::CLUSTER;
    u32 first = rank * (TILE / First::RADIX);  // the position at which this CTA's groups begin
    auto own_source = [&](u32 start, bool inside) { return source(first + start, inside); };
    auto send_group = [&](u32 start, const float* v) {
      UNROLL
      for (int i = 0; i < First::VALUES; i += 4) {
        Vector<4> four;
        UNROLL
        for (int j = 0; j < 4; j++) four.words[j] = __float_as_uint(v[i + j]);
        auto* place = Base::template piece<Local>(first + start, i % Local::VALUES);
        int receiver = i / Local::VALUES;
        store_to_cta(place, four, landed, receiver);
      }
    };
    this->in_registers(own_source, send_group);
    fetch_ahead();
    landed.await(0);
    Base::middle_level();
#endif
  }
};

template <class Config>
using AnyTransform = Either<Config::CLUSTER == 1, Transform<Config>, ClusterTransform<Config>>;
