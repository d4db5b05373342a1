// Gives a sequence's queries to the warps of warp_attention.cu.
//
// The queries that read one KV head are numbered token by token, and a bundle is up to QUERIES of them. A
// CTA's warps form a grid of `bundle_warps` x `key_warps`: the key warps of a bundle take turns with its
// keys.
#pragma once
#include "common/types.cuh"

struct Bundle {
  int kv_head, first_query, queries;
};

struct Query {
  int token, head;
};

template <int WARPS, int QUERIES>
struct Bundles {
  int kv_heads, head_queries;
  FastDivmod group;         // the heads that read one KV head
  FastDivmod head_bundles;  // of one KV head
  int log2_bundle_warps;

  DEVICE int heads() const { return kv_heads * group.value; }
  DEVICE int bundle_warps() const { return 1 << log2_bundle_warps; }
  DEVICE int key_warps() const { return WARPS >> log2_bundle_warps; }
  DEVICE int key_warp(int warp) const { return warp >> log2_bundle_warps; }
  DEVICE int bundle_warp(int warp) const { return warp & (bundle_warps() - 1); }

  // The bundles of the latest tokens see the most keys, so they come first. One beyond the last has no
  // queries.
  DEVICE Bundle of(u32 cta, int warp) const {
    u32 index = cta * bundle_warps() + bundle_warp(warp);
    u32 from_last = head_bundles.divmod(index);
    int kv_head = index, first_query = (head_bundles.value - 1 - from_last) * QUERIES;
    return {kv_head, first_query, kv_head < kv_heads ? smaller(head_queries - first_query, QUERIES) : 0};
  }

  // An index beyond the bundle's last query stands for the last. Its results are never stored.
  DEVICE Query query(Bundle bundle, int index) const {
    u32 number = bundle.first_query + larger(smaller(index, bundle.queries - 1), 0);
    int head = bundle.kv_head * group.value + group.divmod(number);
    return {.token = int(number), .head = head};
  }
};
