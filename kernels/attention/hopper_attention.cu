// Attention from many queries on Hopper, by TMA and wgmma, to the plain keys and values that gather_cache.cu
// left.
//
// Layout: TMA sees q as (sequences, tokens, heads x width). A job is 128 tokens of one head, and goes through
// the keys that they see in tiles of TILE_KEYS. Each row in shared memory is cut into panels of 64 columns.
//
// The warps are specialized, and joined by a pipeline each for queries, keys and values:
//   warps 0-7   two warpgroups of consumers, with 64 queries each
//   warp 8      loads by TMA. The other three warps of its warpgroup only give up their registers
//
// A softmax takes about half as long as the two products of its tile, and would leave the tensor cores idle.
// So a warpgroup starts the scores of one tile together with the weighted sum of the tile before, and weighs
// the first while the second runs. And the two warpgroups take turns at starting products, so that they stay
// out of step.
#include "attention/partial.cuh"
#include "attention/warpgroup_softmax.cuh"
#include "mma/panel.cuh"
#include "mma/pipeline.cuh"

template <class Config>
struct HopperAttention {
  using Query = Config::Query;
  using Key = Config::Key;
  using Value = Config::Value;
  using Scoring = ::Scoring<typename Config::Scoring>;
  using Out = Config::Out;

  static constexpr int WIDTH = Config::WIDTH, TILE_KEYS = Config::TILE_KEYS, JOB_TOKENS = 128,
                       UNIT_KEYS = 128;
  static constexpr int PANEL_COLS = STEP_BYTES / sizeof(Value),
                       PANELS = (WIDTH + PANEL_COLS - 1) / PANEL_COLS;
  static constexpr int MMA_DEPTH = 16, SUMS = PANELS * PANEL_COLS / 2;  // in each lane
  static constexpr int STAGES = 2;
  static constexpr int CONSUMER_WARPS = 8, WARPGROUP_WARPS = 4, WARPGROUP_TOKENS = 64;
  static constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
  using Softmax = WarpgroupSoftmax<Value, TILE_KEYS, Scoring>;

  template <int ROWS>
  struct Tile {
    Panel<ROWS> panels[PANELS];
  };

  struct Shared {
    Tile<JOB_TOKENS> queries[1];
    Tile<TILE_KEYS> keys[STAGES], values[STAGES];
    PipelineBarriers<1> query_barriers;
    PipelineBarriers<STAGES> key_barriers, value_barriers;
    Mbarrier turns[2];  // for each warpgroup
  };
  static_assert(sizeof(Shared) <= Config::SHARED_BYTES);

  struct Pipelines {
    Pipeline<Tile<JOB_TOKENS>, 1> queries;
    Pipeline<Tile<TILE_KEYS>, STAGES> keys, values;
  };

  struct Mapped {
    const u16* data;
    TensorMap map;
  };

  Mapped queries, keys, values;
  const float* key_units;  // for each UNIT_KEYS of the gathered rows
  const float* poisons;
  Sequences<typename Config::Sequences> sequences;
  int first_sequence;
  u32 jobs;
  FastDivmod heads, group, own_sequences;
  int kv_heads, head_units, last_token_tile;
  Scoring scoring;
  Sinks<typename Config::Sinks> sinks;
  Heads<Out, /*WRITTEN=*/true> out;

  struct Job {
    int own_sequence, head, first_token, last_token, length;
    int gathered_head;         // among those of all the launch's sequences
    int first_key;             // of row 0 of the gathered keys
    int first_tile, end_tile;  // of those rows
  };

  // The latest tokens see the most keys, so their jobs come first. The CTAs take jobs forwards and backwards
  // by turns, which gives them all about the same work.
  DEVICE void each_job(auto work) const {
    ROLLED
    for (u32 first_job = 0, turn = 0; first_job < jobs; first_job += gridDim.x, turn++) {
      u32 index = first_job + (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      if (index >= jobs) break;
      Job job;
      job.head = heads.divmod(index);
      job.own_sequence = own_sequences.divmod(index);
      u32 kv_head = job.head;
      group.divmod(kv_head);
      job.gathered_head = job.own_sequence * kv_heads + kv_head;
      job.first_token = (last_token_tile - index) * JOB_TOKENS;
      job.last_token = smaller(job.first_token + JOB_TOKENS, sequences.tokens) - 1;
      job.length = sequences.warp_length(first_sequence + job.own_sequence);
      job.first_key = sequences.seen(job.length).first;
      KeyRange seen = sequences.seen_by(job.length, job.first_token, job.last_token);
      job.first_tile = (seen.first - job.first_key) / TILE_KEYS;
      job.end_tile = (seen.end - job.first_key + TILE_KEYS - 1) / TILE_KEYS;
      work(job);
    }
  }

  DEVICE void run() const {
    Shared& shared = *shared_memory<Shared>();
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // the shuffle tells the compiler that the lanes agree
    set_up(shared, warp);
    Pipelines pipelines = {{shared.queries, shared.query_barriers},
                           {shared.keys, shared.key_barriers},
                           {shared.values, shared.value_barriers}};
    await_previous_kernel();
    if (warp >= CONSUMER_WARPS) {
      shrink_registers<PRODUCER_REGISTERS>();
      if (warp == CONSUMER_WARPS) run_tma_warp(pipelines);
    } else {
      grow_registers<CONSUMER_REGISTERS>();
      Turns turns = {shared.turns, warp / WARPGROUP_WARPS};
      each_job([&](const Job& job) { attend(job, pipelines, turns, warp); });
    }
  }

  DEVICE void set_up(Shared& shared, int warp) const {
    void* draft = reinterpret_cast<TensorDescriptor*>(&shared.queries) + warp;
    if (warp == 0) prepare_tensor_map(queries.map, queries.data, draft);
    if (warp == 1) prepare_tensor_map(keys.map, keys.data, draft);
    if (warp == 2) prepare_tensor_map(values.map, values.data, draft);
    if (threadIdx.x == 32 * CONSUMER_WARPS) {
      shared.query_barriers.init(1, CONSUMER_WARPS);
      shared.key_barriers.init(1, CONSUMER_WARPS);
      shared.value_barriers.init(1, CONSUMER_WARPS);
      for (Mbarrier& turn : shared.turns) turn.init(WARPGROUP_WARPS);
      fence_barrier_init();
    }
    __syncthreads();
  }

  DEVICE void run_tma_warp(Pipelines& pipelines) const {
    Tma query_tma(queries.map), key_tma(keys.map), value_tma(values.map);
    auto load = [](auto& pipeline, const Tma& tma, Tma::Corner corner) {
      auto& tile = pipeline.await_empty();
      if (is_elected()) {
        pipeline.full_barrier().arrive_expecting(sizeof(tile));
        UNROLL
        for (int i = 0; i < PANELS; i++)
          tma.load(&tile.panels[i], {corner.batch, corner.row, corner.byte + i * STEP_BYTES},
                   pipeline.full_barrier());
      }
      __syncwarp();
      pipeline.advance();
    };
    each_job([&](const Job& job) {
      if (job.first_tile == job.end_tile) return;
      auto corner_of = [&](int tile) { return Tma::Corner{job.gathered_head, tile * TILE_KEYS, 0}; };
      // In the order in which the consumers free the stages.
      load(pipelines.keys, key_tma, corner_of(job.first_tile));
      load(pipelines.queries, query_tma,
           {first_sequence + job.own_sequence, job.first_token, job.head * WIDTH * int(sizeof(Value))});
      ROLLED
      for (int tile = job.first_tile; tile < job.end_tile; tile++) {
        if (tile + 1 < job.end_tile) load(pipelines.keys, key_tma, corner_of(tile + 1));
        load(pipelines.values, value_tma, corner_of(tile));
      }
    });
  }

  // The right to start products, which the two warpgroups pass back and forth. Warpgroup 0 has it first.
  struct Turns {
    Mbarrier* barriers;
    int warpgroup;
    u32 phase = warpgroup == 0;

    DEVICE void await() {
      barriers[warpgroup].await(phase);
      phase ^= 1;
    }

    DEVICE void pass() {
      __syncwarp();
      if (threadIdx.x % 32 == 0) barriers[1 - warpgroup].arrive();
    }
  };

  DEVICE void attend(const Job& job, Pipelines& pipelines, Turns& turns, int warp) const {
    int tokens[2];
    Softmax softmax = {.scales = {scoring.scale, scoring.scale}};
    UNROLL
    for (int query = 0; query < 2; query++) {
      tokens[query] = job.first_token + warp * FRAGMENT_ROWS + threadIdx.x % 32 / 4 + 8 * query;
      softmax.seen[query] = sequences.seen_by(job.length, smaller(tokens[query], job.last_token));
    }
    float sums[SUMS] = {};
    if (job.first_tile < job.end_tile) sum_values(sums, softmax, job, pipelines, turns);
    store(sums, softmax, job, tokens);
  }

  DEVICE void sum_values(float (&sums)[SUMS], Softmax& softmax, const Job& job, Pipelines& pipelines,
                         Turns& turns) const {
    KeyRange unmasked = sequences.seen_by_all(job.length, job.first_token, job.last_token);
    float scores[Softmax::SCORES], key_unit;
    u32 weights[Softmax::WEIGHT_MMAS][4];
    auto weigh = [&](int tile) {
      fence_accumulators(scores);
      pipelines.keys.release_as_warp();
      if (tile + 1 == job.end_tile) pipelines.queries.release_as_warp();
      int first_key = job.first_key + tile * TILE_KEYS;
      softmax.weigh(scores, key_unit, first_key,
                    /*needs_mask=*/!unmasked.covers({first_key, first_key + TILE_KEYS}), scoring);
    };

    Tile<JOB_TOKENS>& query_tile = pipelines.queries.await_full();
    if constexpr (!SAME<Query, Key>) convert_queries(query_tile, softmax.scales, turns.warpgroup);
    auto start_next_scores = [&](int tile) {
      key_unit = read<float>(key_units + job.gathered_head * head_units + tile / (UNIT_KEYS / TILE_KEYS));
      Tile<TILE_KEYS>& key_tile = pipelines.keys.await_full();
      turns.await();
      start_scores(scores, query_tile, turns.warpgroup * WARPGROUP_TOKENS, key_tile);
    };
    auto finish_sums = [&] {
      await_wgmmas<0>();
      fence_accumulators(sums);
      pipelines.values.release_as_warp();
    };

    start_next_scores(job.first_tile);
    turns.pass();
    await_wgmmas<0>();
    weigh(job.first_tile);
    softmax.round_weights(weights, scores);
    ROLLED
    for (int tile = job.first_tile + 1; tile < job.end_tile; tile++) {
      start_next_scores(tile);
      start_sums(sums, weights, pipelines.values.await_full());
      turns.pass();
      await_wgmmas<1>();
      weigh(tile);
      // This wait ends a basic block. Without that, the compiler would wait for the sums before it weighs.
      if (tile + 1 < job.end_tile) pipelines.keys.await_full();
      finish_sums();
      softmax.shrink(sums);
      softmax.round_weights(weights, scores);
    }
    start_sums(sums, weights, pipelines.values.await_full());
    finish_sums();
  }

  // Gives the queries the keys' type, in place. In float16, each is relative to a unit that joins its
  // `scales`.
  static DEVICE void convert_queries(Tile<JOB_TOKENS>& tile, float (&scales)[2], int warpgroup) {
    constexpr int CHUNK_COLS = CHUNK_BYTES / sizeof(Query), ROW_CHUNKS = WIDTH / CHUNK_COLS;
    constexpr int LANE_CHUNKS = (ROW_CHUNKS + ROW_LANES - 1) / ROW_LANES;
    UNROLL
    for (int query = 0; query < 2; query++) {
      int row = threadIdx.x / 32 * FRAGMENT_ROWS + lane_here() / ROW_LANES + 8 * query;
      auto own_chunk = [&](int i) {
        int chunk = i * ROW_LANES + lane_here() % ROW_LANES;
        return chunk < ROW_CHUNKS ? tile.panels[chunk / STEP_CHUNKS].chunk(row, chunk % STEP_CHUNKS)
                                  : nullptr;
      };
      float values[LANE_CHUNKS * CHUNK_COLS];
      UNROLL
      for (int i = 0; i < LANE_CHUNKS; i++) {
        auto pack = relabel<Query, CHUNK_COLS>(own_chunk(i) ? read_shared(own_chunk(i)) : Chunk{});
        UNROLL
        for (int j = 0; j < CHUNK_COLS; j++) values[i * CHUNK_COLS + j] = decode(pack, j);
      }
      scales[query] *= make_relative<Key>(values);
      UNROLL
      for (int i = 0; i < LANE_CHUNKS; i++) {
        auto [w0, w1, w2, w3] = encode<Key, CHUNK_COLS>(values + i * CHUNK_COLS).words;
        if (own_chunk(i)) write_shared(own_chunk(i), {w0, w1, w2, w3});
      }
    }
    fence_for_tma();  // which wgmma needs too
    sync_threads<32 * WARPGROUP_WARPS>(/*barrier=*/1 + warpgroup);
  }

  static DEVICE void start_scores(float (&scores)[Softmax::SCORES], Tile<JOB_TOKENS>& queries, int first_row,
                                  Tile<TILE_KEYS>& keys) {
    MatrixDescriptor lhs(queries.panels[0].from_row(first_row)), rhs(keys.panels);
    begin_wgmmas();
    UNROLL
    for (int mma = 0; mma < WIDTH / MMA_DEPTH; mma++) {
      int panel = mma / PANEL_MMAS, chunk = mma % PANEL_MMAS * FRAGMENT_CHUNKS;
      auto chunks_on = [&](int rows) { return panel * rows * STEP_CHUNKS + chunk; };
      wgmma<Key, Key>(scores, lhs + chunks_on(JOB_TOKENS), rhs + chunks_on(TILE_KEYS),
                      /*adding=*/mma > 0);
    }
    commit_wgmmas();
  }

  static DEVICE void start_sums(float (&sums)[SUMS], const u32 (&weights)[Softmax::WEIGHT_MMAS][4],
                                Tile<TILE_KEYS>& values) {
    MatrixDescriptor rhs(values.panels);
    fence_accumulators(sums);
    begin_wgmmas();
    UNROLL
    for (int mma = 0; mma < Softmax::WEIGHT_MMAS; mma++)
      wgmma_down_columns<Value, sizeof(values.panels[0])>(sums, weights[mma],
                                                          rhs + mma * MMA_DEPTH * STEP_CHUNKS);
    commit_wgmmas();
  }

  DEVICE void store(const float (&sums)[SUMS], const Softmax& softmax, const Job& job,
                    const int (&tokens)[2]) const {
    float poison = read<float>(poisons + job.own_sequence), sink = sinks.score(job.head);
    UNROLL
    for (int query = 0; query < 2; query++) {
      float factor = normalizer(softmax.bases[query], softmax.total(query) + poison, sink);
      if (tokens[query] > job.last_token) continue;
      auto line = out.line(first_sequence + job.own_sequence, tokens[query], job.head);
      UNROLL
      for (int i = 2 * query; i < WIDTH / 2; i += 4) {
        float pair[] = {normalized(sums[i], factor), normalized(sums[i + 1], factor)};
        ::store<Out::ACCESS, 1>(line, i / 4 * 8 + threadIdx.x % 4 * 2,
                                encode<typename Out::Element, 2>(pair));
      }
    }
  }
};
