// Attention straight from a cache of any scheme, on any GPU. It needs only mma.sync.
//
// Layout: q and the result are (sequences, tokens, heads, width), and the caches are (pages, page size, KV
// heads, width).
//
// A warp takes one bundle of queries (bundles.cuh) through tiles of 16 keys, which it loads straight into
// registers (cache.cuh) and multiplies there (warp_softmax.cuh). The warps that share a bundle meet only at
// the end, to add up their Partials in shared memory.
//
// Without Splits, a CTA has all the keys of one sequence, and stores the result. That serves prompts, whose
// bundles fill the GPU, and short caches. With Splits, it has a share of the keys of the whole batch.
#include "attention/bundles.cuh"
#include "attention/cluster.cuh"
#include "attention/splits.cuh"
#include "attention/warp_softmax.cuh"

template <class Config>
struct WarpAttention {
  using K = Cache<typename Config::Keys>;
  using V = Cache<typename Config::Values>;
  using Sequences = ::Sequences<typename Config::Sequences>;
  using Scoring = ::Scoring<typename Config::Scoring>;
  using Softmax = WarpSoftmax<K, V, Scoring>;
  using Partial = Softmax::Partial;
  using Queries = Config::Queries;

  static constexpr int WARPS = Config::THREADS / 32, OCTETS = Config::OCTETS;
  static constexpr bool SPLITS = USED<typename Config::Splits>;

  static_assert(Partial::SHARED_FLOATS * sizeof(float) == Config::PARTIAL_BYTES);

  Heads<Queries, /*WRITTEN=*/false> queries;
  Rotation<typename Config::Rotation> rotation;  // that of the keys
  K keys;
  V values;
  Sequences sequences;
  Scoring scoring;
  Bundles<WARPS, OCTET * OCTETS> bundles;
  Splits<typename Config::Splits> splits;
  Cluster<typename Config::Cluster> cluster;
  Result<typename Config::Result> result;
  FastDivmod sequence_ctas;
  u32 warp_floats;  // of shared memory, where a warp keeps its queries, and at last leaves its Partials

  // What a warp knows before the previous kernel has ended.
  struct Warp {
    int index;
    Bundle bundle;
    int first_token, last_token;
    K::Head k_head;
    V::Head v_head;
  };

  // What a warp does for one split.
  struct Walk {
    Split split;
    KeyRange keys;      // those that any of the bundle's queries sees
    KeyRange unmasked;  // and those that all of them see
    int first_tile;     // as its first key
  };

  DEVICE float* shared_of(int warp) const { return shared_memory<float>() + warp * warp_floats; }

  DEVICE void run() const {
    let_next_kernel_start();
    u32 part = cluster.index();
    u32 cta = sequence_ctas.divmod(part);
    Warp warp = this_warp(cta);
    cluster.set_up();
    await_previous_kernel(/*let_next_start=*/false);
    if constexpr (SPLITS) {
      splits.each_split(sequences, part, [&](Split split) {
        attend(split, warp, [&](const Partial& sum, int /*index*/, Query query) {
          splits.leave(sum, part, split, query.token * bundles.heads() + query.head);
        });
        __syncthreads();  // before the next split overwrites these Partials
      });
    } else {
      attend_to_sequence(part, warp);
    }
  }

  DEVICE void attend_to_sequence(int sequence, const Warp& warp) const {
    int length = sequences.warp_length(sequence);
    Split split = {sequence, length, cluster.share_of(sequences.seen(length), TILE_KEYS)};
    auto finish = [&](const Partial& sum, int /*index*/, Query query) {
      result.finish(sum, sequence, query.token, query.head, result.sinks.score(query.head));
    };
    if constexpr (!USED<typename Config::Cluster>) {
      attend(split, warp, finish);
    } else {  // whose CTAs have one bundle
      attend(split, warp, [&](const Partial& sum, int index, Query) { cluster.send(sum, index); });
      ROLLED
      for (int inbox = warp.index; cluster.query_in(inbox) < warp.bundle.queries; inbox += WARPS)
        finish(cluster.receive(inbox), 0, bundles.query(warp.bundle, cluster.query_in(inbox)));
    }
  }

  DEVICE Warp this_warp(u32 cta) const {
    int index = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler that the lanes agree
    Bundle bundle = bundles.of(cta, index);
    int first_token = bundles.query(bundle, 0).token,
        last_token = bundles.query(bundle, bundle.queries - 1).token;
    return {index, bundle, first_token, last_token, keys.head(bundle.kv_head), values.head(bundle.kv_head)};
  }

  DEVICE Walk walk_of(Split split, const Warp& warp) const {
    KeyRange seen = split.keys.within(sequences.seen_by(split.length, warp.first_token, warp.last_token));
    KeyRange unmasked = seen.within(sequences.seen_by_all(split.length, warp.first_token, warp.last_token));
    return {split, seen, unmasked, seen.first + bundles.key_warp(warp.index) * TILE_KEYS};
  }

  DEVICE int round_keys() const { return bundles.key_warps() * TILE_KEYS; }

  // A row beyond the walk's keys repeats the last, and gets no weight. So no unused slot is ever read.
  DEVICE auto look_up(const Walk& walk, int key) const {
    return sequences.look_up(walk.split.sequence, smaller(key, walk.keys.end - 1));
  }

  // Calls `take(partial, index, query)` in one warp for each of the CTA's queries. The index is that in its
  // bundle.
  DEVICE void attend(Split split, const Warp& warp, auto take) const {
    Walk walk = walk_of(split, warp);
    if (warp.bundle.queries) attend_in_warp(warp, walk);
    float poison = sequences.poison(split.sequence, split.keys);

    // The key warps take turns with their bundle's queries.
    ROLLED
    for (int index = bundles.key_warp(warp.index); index < warp.bundle.queries;
         index += bundles.key_warps()) {
      Partial sum = Partial::template sum_of<4>(bundles.key_warps(), [&](int key_warp) {
        const float* rows = shared_of(key_warp * bundles.bundle_warps() + bundles.bundle_warp(warp.index));
        return Partial::from_shared(rows + index * Partial::SHARED_FLOATS);
      });
      sum.total += poison;
      take(sum, index, bundles.query(warp.bundle, index));
    }
  }

  DEVICE void attend_in_warp(const Warp& warp, const Walk& walk) const {
    float* shared = shared_of(warp.index);
    Softmax softmaxes[OCTETS];
    if (walk.first_tile < walk.keys.end)
      walk_tiles(softmaxes, warp, walk, reinterpret_cast<Softmax::SharedQuery*>(shared));
    __syncwarp();  // the Partials take the place of the queries
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++)
      softmaxes[octet].store(shared + OCTET * octet * Partial::SHARED_FLOATS,
                             warp.bundle.queries - OCTET * octet);
  }

  // The next tile's keys are loaded as soon as this one's are used up, and so are its values. The page table
  // is read a further tile ahead.
  DEVICE void walk_tiles(Softmax (&softmaxes)[OCTETS], const Warp& warp, const Walk& walk,
                         Softmax::SharedQuery* shared_queries) const {
    int g = lane_here() / ROW_LANES;
    typename K::Row k_rows[2];
    typename V::Row v_rows[2];
    typename Sequences::Lookup found[2];
    auto look_up_tile = [&](int tile) {
      UNROLL
      for (int half = 0; half < 2; half++) found[half] = look_up(walk, tile + g + 8 * half);
    };
    auto load_tile = [&](const auto& cache, auto& rows, const auto& head) {
      UNROLL
      for (int half = 0; half < 2; half++)
        cache.template load_row<Config::READS_ONCE>(rows[half], head, sequences.slot_of(found[half]));
    };

    // The queries are prepared while the first tile comes.
    look_up_tile(walk.first_tile);
    QueryRuns loaded[OCTETS];
    const typename Softmax::SharedQuery* own_queries[OCTETS];
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++)
      loaded[octet] = load_query(walk.split.sequence, bundles.query(warp.bundle, OCTET * octet + g));
    load_tile(keys, k_rows, warp.k_head);
    load_tile(values, v_rows, warp.v_head);
    look_up_tile(walk.first_tile + round_keys());
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++) {
      int index = OCTET * octet + g;
      own_queries[octet] = shared_queries + smaller(index, warp.bundle.queries - 1);
      begin(softmaxes[octet], loaded[octet], index < warp.bundle.queries ? shared_queries + index : nullptr);
    }
    __syncwarp();

    ROLLED
    for (int tile = walk.first_tile; tile < walk.keys.end; tile += round_keys()) {
      bool has_next = tile + round_keys() < walk.keys.end;
      float scores[OCTETS][4];
      typename K::Decoded k_tile[2] = {typename K::Decoded(k_rows[0]), typename K::Decoded(k_rows[1])};
      UNROLL
      for (int octet = 0; octet < OCTETS; octet++)
        softmaxes[octet].score(scores[octet], k_tile, *own_queries[octet], scoring);
      if (!walk.unmasked.covers({tile, tile + TILE_KEYS})) mask(scores, warp.bundle, walk, tile);
      typename V::Decoded v_tile[2] = {typename V::Decoded(v_rows[0]), typename V::Decoded(v_rows[1])};
      u32 weights[OCTETS][2];
      UNROLL
      for (int octet = 0; octet < OCTETS; octet++)
        softmaxes[octet].weigh(weights[octet], scores[octet], v_tile);

      // With this branch between them, the compiler does not decode all the values while it waits for the
      // weights.
      if (has_next) load_tile(keys, k_rows, warp.k_head);
      add_values(softmaxes, weights, v_tile);
      if (has_next) {
        load_tile(values, v_rows, warp.v_head);
        look_up_tile(tile + 2 * round_keys());
      }
    }
  }

  // A lane's part of one query, as it lies in memory.
  struct QueryRuns {
    Pack<Held<typename Queries::Element>, K::RUN> runs[K::RUNS];
  };

  DEVICE QueryRuns load_query(int sequence, Query query) const {
    QueryRuns loaded;
    UNROLL
    for (int run = 0; run < K::RUNS; run++) {
      int col = K::column(lane_here() % ROW_LANES, run * K::RUN);
      loaded.runs[run] = load<Queries::ACCESS, K::RUN>(queries.line(sequence, query.token, query.head), col);
    }
    return loaded;
  }

  DEVICE void begin(Softmax& softmax, const QueryRuns& loaded, Softmax::SharedQuery* to) const {
    float query[K::LANE_COLS];
    UNROLL
    for (int i = 0; i < K::LANE_COLS; i++) query[i] = decode(loaded.runs[i / K::RUN], i % K::RUN);
    rotation.template apply<ROW_LANES, K::RUN>(query);
    softmax.begin(query, to, scoring);
  }

  DEVICE void mask(float (&scores)[OCTETS][4], Bundle bundle, const Walk& walk, int tile) const {
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++) {
      Softmax::mask(scores[octet], tile, [&](int index) {
        int token = bundles.query(bundle, OCTET * octet + index).token;
        return walk.keys.within(sequences.seen_by(walk.split.length, token));
      });
    }
  }

  static DEVICE void add_values(Softmax (&softmaxes)[OCTETS], const u32 (&weights)[OCTETS][2],
                                const V::Decoded (&tile)[2]) {
    UNROLL
    for (int mma = 0; mma < V::PAIRS / 2; mma++) {
      u32 fragment[4];
      Softmax::values_fragment(fragment, tile, mma);
      UNROLL
      for (int octet = 0; octet < OCTETS; octet++) softmaxes[octet].accumulate(mma, fragment, weights[octet]);
    }
  }
};
