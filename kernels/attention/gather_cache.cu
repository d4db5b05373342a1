// Copies the keys and values that a batch's queries see out of the caches, as the plain rows that
// hopper_attention.cu loads by TMA. A long prompt reads each key many times, so decoding it once costs
// little.
//
// Layout: the copies are (sequences x KV heads, rows, width). Row 0 is the first key that any query sees, and
// zeros follow the last, up to a whole tile. A CTA takes one tile of one head, and each warp 16 of its rows.
//
// Plain 16-bit rows keep their type. Other values become bfloat16. Other keys become float16, relative to a
// unit for each tile: where keys have a large channel, bfloat16's error in it would be a large error in the
// scores.
#include "attention/cache.cuh"
#include "attention/rotation.cuh"

template <class Config>
struct GatherCache {
  using K = Cache<typename Config::Keys>;
  using V = Cache<typename Config::Values>;
  static constexpr int TILE_KEYS = Config::THREADS / 32 * 16;
  static constexpr int CHUNK_COLS = 8;

  K keys;
  V values;
  Sequences<typename Config::Sequences> sequences;
  int first_sequence;
  FastDivmod kv_heads, tiles;
  float key_sign;  // that of the scores' scale, so that the largest dot product is the largest score
  Rotation<typename Config::KeyRotation> key_rotation;
  Rotation<typename Config::ValueRotation> value_rotation;
  K::Value* gathered_keys;
  Config::Value* gathered_values;
  float* key_units;  // (sequences x KV heads, tiles)
  float* poisons;    // for each sequence

  DEVICE void run() const {
    let_next_kernel_start();
    u32 index = blockIdx.x;
    int head = kv_heads.divmod(index), tile = tiles.divmod(index);
    int sequence = first_sequence + index;
    await_previous_kernel(/*let_next_start=*/false);
    KeyRange seen = sequences.seen(sequences.length(sequence));
    if (tile == 0 && head == 0) {
      float poison = sequences.poison(sequence, seen);
      if (threadIdx.x == 0) write(poisons + index, poison);
    }
    if (tile * TILE_KEYS >= seen.size()) return;

    int rows[2];  // in the tile
    typename K::Row k_rows[2];
    typename V::Row v_rows[2];
    UNROLL
    for (int half = 0; half < 2; half++) {
      rows[half] = threadIdx.x / 32 * 16 + threadIdx.x % 32 / ROW_LANES + 8 * half;
      int key = smaller(seen.first + tile * TILE_KEYS + rows[half], seen.end - 1);
      Slot slot = sequences.slot_of(sequences.look_up(sequence, key));
      keys.template load_row</*ONCE=*/true>(k_rows[half], keys.head(head), slot);
      values.template load_row</*ONCE=*/true>(v_rows[half], values.head(head), slot);
    }
    float plain_keys[2][K::LANE_COLS];
    UNROLL
    for (int half = 0; half < 2; half++) decode_row<K>(plain_keys[half], k_rows[half], key_rotation);
    Float16Unit unit = K::IS_VALUES ? Float16Unit{1} : unit_of_tile(plain_keys);
    i64 tile_index = i64(index * kv_heads.value + head) * tiles.value + tile;
    if (threadIdx.x == 0) write(key_units + tile_index, unit.scale);

    UNROLL
    for (int half = 0; half < 2; half++) {
      i64 offset = (tile_index * TILE_KEYS + rows[half]) * K::WIDTH;
      bool is_seen = tile * TILE_KEYS + rows[half] < seen.size();
      float plain_values[V::LANE_COLS];
      decode_row<V>(plain_values, v_rows[half], value_rotation);
      store_row<K>(gathered_keys + offset, plain_keys[half], key_sign * unit.inverse(), is_seen);
      store_row<V>(gathered_values + offset, plain_values, 1, is_seen);
    }
  }

  template <class Cache>
  static DEVICE void decode_row(float (&plain)[Cache::LANE_COLS], const Cache::Row& row,
                                const auto& rotation) {
    typename Cache::Decoded decoded(row);
    UNROLL
    for (int i = 0; i < Cache::LANE_COLS; i++) {
      Pack<typename Cache::Value, 2> pair = {{decoded.pair(i / 2)}};
      plain[Cache::in_pair(i / 2, i % 2)] = decode(pair, i % 2) * decoded.scale;
    }
    rotation.template undo<ROW_LANES, Cache::RUN>(plain);
  }

  // A key that is not finite must not spoil the others, for the queries that do not see it.
  static DEVICE Float16Unit unit_of_tile(const float (&keys)[2][K::LANE_COLS]) {
    u32 amax = 0;
    UNROLL
    for (int i = 0; i < 2 * K::LANE_COLS; i++) {
      u32 magnitude = __float_as_uint(keys[i % 2][i / 2]) & MAGNITUDE;
      if (magnitude < EXPONENT) amax = larger(amax, magnitude);
    }
    return Float16Unit::of(__uint_as_float(max_over_cta<Config::THREADS>(amax, shared_memory<u32>())));
  }

  template <class Cache, class T>
  static DEVICE void store_row(T* to, float (&plain)[Cache::LANE_COLS], float factor, bool is_seen) {
    UNROLL
    for (float& value : plain) value *= factor;
    UNROLL
    for (int i = 0; i < Cache::LANE_COLS; i += CHUNK_COLS) {
      Pack<T, CHUNK_COLS> chunk = is_seen ? encode<T, CHUNK_COLS>(plain + i) : Pack<T, CHUNK_COLS>{};
      store<Access::Aligned, 1>(Line<T>{to, 1, Cache::WIDTH}, Cache::column(threadIdx.x % ROW_LANES, i),
                                chunk);
    }
  }
};
