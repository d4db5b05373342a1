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

  static constexpr int OCTETS = Config::OCTETS;
  static constexpr bool SPLITS = USED<typename Config::Splits>;

  Heads<Queries, /*WRITTEN=*/false> queries;
  Rotation<typename Config::Rotation> rotation;  // that of the keys
  K keys;
  V values;
  Sequences sequences;
  Scoring scoring;
  Bundles<Config::THREADS / 32, OCTET * OCTETS> bundles;
  Splits<typename Config::Splits> splits;
  Result<typename Config::Result> result;
  FastDivmod sequence_ctas;
  u32 warp_floats;  // of shared memory, where a warp keeps its queries, and at last leaves its Partials
  int ahead, early;

  // What a warp does for one split.
  struct Walk {
    Split split;
    Bundle bundle;
    KeyRange keys;      // those that any of the bundle's queries sees
    KeyRange unmasked;  // and those that all of them see
    int first_tile;     // as its first key
  };

  DEVICE float* shared_of(int warp) const { return shared_memory<float>() + warp * warp_floats; }

  DEVICE void run() const {
    let_next_kernel_start();
    u32 part = blockIdx.x;
    u32 cta = sequence_ctas.divmod(part);
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler that the lanes agree
    if constexpr (KERNELS_OVERLAP && Config::READS_ONCE) {
      if (early) prefetch_first_tiles(part, cta, warp);
    }
    await_previous_kernel(/*let_next_start=*/false);
    each_split(sequences, part, [&](Split split) {
      attend(split, part, cta, warp);
      return true;
    });
  }

  // Calls `work` for each of the CTA's splits, while that returns true.
  DEVICE void each_split(const auto& sequences, int part, auto work) const {
    if constexpr (SPLITS) {
      splits.each_split(sequences, part, work);
    } else {
      int length = sequences.warp_length(part);
      work(Split{part, length, sequences.seen(length)});
    }
  }

  DEVICE Walk walk_of(Split split, u32 cta, int warp) const {
    Bundle bundle = bundles.of(cta, warp);
    int first_token = bundles.query(bundle, 0).token;
    int last_token = bundles.query(bundle, bundle.queries - 1).token;
    KeyRange seen = split.keys.within(sequences.seen_by(split.length, first_token, last_token));
    KeyRange unmasked = seen.within(sequences.seen_by_all(split.length, first_token, last_token));
    return {split, bundle, seen, unmasked, seen.first + bundles.key_warp(warp) * TILE_KEYS};
  }

  DEVICE int round_keys() const { return bundles.key_warps() * TILE_KEYS; }

  // A row beyond the walk's keys repeats the last, and gets no weight. So no unused slot is ever read.
  static DEVICE auto look_up(const auto& sequences, const Walk& walk, int key) {
    return sequences.look_up(walk.split.sequence, smaller(key, walk.keys.end - 1));
  }

  // While the previous kernel ends, the lengths and the page table are likely to be final already. They are
  // good enough to tell the L2 cache what is coming, which hides three trips to memory.
  DEVICE void prefetch_first_tiles(int part, u32 cta, int warp) const {
    auto guesses = sequences.guesses();
    each_split(guesses, part, [&](Split split) {
      Walk walk = walk_of(split, cta, warp);
      if (!walk.bundle.queries) return false;
      u32 head = walk.bundle.kv_head;
      ROLLED
      for (int round = 0, tile = walk.first_tile; round < early && tile < walk.keys.end;
           round += 2, tile += 2 * round_keys()) {
        int lane = lane_here();
        int key = tile + lane / TILE_KEYS * round_keys() + lane % TILE_KEYS;
        Slot slot = guesses.slot_of(look_up(guesses, walk, key));
        keys.template prefetch_row<Config::PB>(keys.head(head), slot);
        values.template prefetch_row<Config::PB>(values.head(head), slot);
      }
      return false;
    });
  }

  DEVICE void attend(Split split, int part, u32 cta, int warp) const {
    Walk walk = walk_of(split, cta, warp);
    if (walk.bundle.queries) attend_in_warp(walk, shared_of(warp));
    float poison = sequences.poison(split.sequence, split.keys);

    // The key warps take turns with their bundle's queries.
    ROLLED
    for (int index = bundles.key_warp(warp); index < walk.bundle.queries; index += bundles.key_warps()) {
      auto [token, head] = bundles.query(walk.bundle, index);
      const float* first_row = shared_of(bundles.bundle_warp(warp)) + index * Partial::SHARED_FLOATS;
      Partial sum = Partial::template sum_of<true>(first_row, bundles.bundle_warps() * warp_floats,
                                                   bundles.key_warps());
      sum.total += poison;
      if constexpr (SPLITS) {
        splits.leave(sum, part, split, token * bundles.heads() + head);
      } else {
        result.finish(sum, split.sequence, token, head, result.sinks.score(head));
      }
    }
    if constexpr (SPLITS) __syncthreads();  // before the next split overwrites these Partials
  }

  DEVICE void attend_in_warp(const Walk& walk, float* shared) const {
    Softmax softmaxes[OCTETS];
    if (walk.first_tile < walk.keys.end)
      walk_tiles(softmaxes, walk, reinterpret_cast<Softmax::SharedQuery*>(shared));
    __syncwarp();  // the Partials take the place of the queries
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++)
      softmaxes[octet].store(shared + OCTET * octet * Partial::SHARED_FLOATS,
                             walk.bundle.queries - OCTET * octet);
  }

  // The next tile's keys are loaded as soon as this one's are used up, and so are its values. The page table
  // is read a further tile ahead.
  DEVICE void walk_tiles(Softmax (&softmaxes)[OCTETS], const Walk& walk,
                         Softmax::SharedQuery* shared_queries) const {
    int g = lane_here() / ROW_LANES;
    typename K::Head k_head = keys.head(walk.bundle.kv_head);
    typename V::Head v_head = values.head(walk.bundle.kv_head);
    typename K::Row k_rows[2];
    typename V::Row v_rows[2];
    typename Sequences::Lookup found[2];
    auto look_up_tile = [&](int tile) {
      UNROLL
      for (int half = 0; half < 2; half++) found[half] = look_up(sequences, walk, tile + g + 8 * half);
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
    for (int octet = 0; octet < OCTETS; octet++) loaded[octet] = load_query(walk, OCTET * octet + g);
    load_tile(keys, k_rows, k_head);
    load_tile(values, v_rows, v_head);
    look_up_tile(walk.first_tile + round_keys());
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++) {
      int index = OCTET * octet + g;
      own_queries[octet] = shared_queries + smaller(index, walk.bundle.queries - 1);
      begin(softmaxes[octet], loaded[octet], index < walk.bundle.queries ? shared_queries + index : nullptr);
    }
    __syncwarp();

    typename Sequences::Lookup far;
    int own_row = lane_here() % 16;
    if constexpr (Config::AHEAD)
      far = look_up(sequences, walk, walk.first_tile + ahead * round_keys() + own_row);

    ROLLED
    for (int tile = walk.first_tile; tile < walk.keys.end; tile += round_keys()) {
      bool has_next = tile + round_keys() < walk.keys.end;
      float scores[OCTETS][4];
      typename K::Decoded k_tile[2] = {typename K::Decoded(k_rows[0]), typename K::Decoded(k_rows[1])};
      UNROLL
      for (int octet = 0; octet < OCTETS; octet++)
        softmaxes[octet].score(scores[octet], k_tile, *own_queries[octet], scoring);
      if (!walk.unmasked.covers({tile, tile + TILE_KEYS})) mask(scores, walk, tile);
      typename V::Decoded v_tile[2] = {typename V::Decoded(v_rows[0]), typename V::Decoded(v_rows[1])};
      u32 weights[OCTETS][2];
      UNROLL
      for (int octet = 0; octet < OCTETS; octet++)
        softmaxes[octet].weigh(weights[octet], scores[octet], v_tile);

      // With this branch between them, the compiler does not decode all the values while it waits for the
      // weights.
      if (has_next) load_tile(keys, k_rows, k_head);
      if constexpr (Config::AHEAD) {
        if (tile + ahead * round_keys() < walk.keys.end) {
          keys.template prefetch_row<Config::PB>(k_head, sequences.slot_of(far));
          values.template prefetch_row<Config::PB>(v_head, sequences.slot_of(far));
          far = look_up(sequences, walk, tile + (ahead + 1) * round_keys() + own_row);
        }
      }

      add_values(softmaxes, weights, v_tile);
      if (has_next) {
        load_tile(values, v_rows, v_head);
        look_up_tile(tile + 2 * round_keys());
      }
    }
  }

  // A lane's part of one query, as it lies in memory.
  struct QueryRuns {
    Pack<Held<typename Queries::Element>, K::RUN> runs[K::RUNS];
  };

  DEVICE QueryRuns load_query(const Walk& walk, int index) const {
    auto [token, head] = bundles.query(walk.bundle, index);
    QueryRuns loaded;
    UNROLL
    for (int run = 0; run < K::RUNS; run++) {
      int col = K::column(lane_here() % ROW_LANES, run * K::RUN);
      loaded.runs[run] = load<Queries::ACCESS, K::RUN>(queries.line(walk.split.sequence, token, head), col);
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

  DEVICE void mask(float (&scores)[OCTETS][4], const Walk& walk, int tile) const {
    UNROLL
    for (int octet = 0; octet < OCTETS; octet++) {
      Softmax::mask(scores[octet], tile, [&](int index) {
        int token = bundles.query(walk.bundle, OCTET * octet + index).token;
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
