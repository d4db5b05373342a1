// Copies the keys and values that a batch's queries see out of the caches, as the plain rows that
// hopper_attention.cu loads by TMA. A long prompt reads each key many times, so decoding it once costs
// little.
//
// Layout: the copies are (sequences x KV heads, rows, width). Row 0 is the first key that any query sees, and
// zeros follow the last, up to a whole tile. A CTA takes one tile of one head, and each warp 16 of its rows.
#include "attention/cache.cuh"
#include "attention/rotation.cuh"

template <class Config>
struct GatherCache {
  using K = Cache<typename Config::Keys>;
  using V = Cache<typename Config::Values>;
  using Value = Config::Value;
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
  Value* gathered_keys;
  Value* gathered_values;
  float* poisons;  // for each sequence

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

    int rows[2];
    typename K::Row k_rows[2];
    typename V::Row v_rows[2];
    UNROLL
    for (int half = 0; half < 2; half++) {
      rows[half] = tile * TILE_KEYS + threadIdx.x / 32 * 16 + threadIdx.x % 32 / ROW_LANES + 8 * half;
      Slot slot =
          sequences.slot_of(sequences.look_up(sequence, smaller(seen.first + rows[half], seen.end - 1)));
      keys.template load_row</*ONCE=*/true>(k_rows[half], keys.head(head), slot);
      values.template load_row</*ONCE=*/true>(v_rows[half], values.head(head), slot);
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
      i64 offset = (i64(index * kv_heads.value + head) * tiles.value * TILE_KEYS + rows[half]) * K::WIDTH;
      bool is_seen = rows[half] < seen.size();
      store_row<K>(gathered_keys + offset, k_rows[half], key_rotation, key_sign, is_seen);
      store_row<V>(gathered_values + offset, v_rows[half], value_rotation, 1, is_seen);
    }
  }

  template <class Cache>
  static DEVICE void store_row(Value* to, const Cache::Row& row, const auto& rotation, float sign,
                               bool is_seen) {
    typename Cache::Decoded decoded(row);
    float scale = decoded.scale * sign, plain[Cache::LANE_COLS];
    UNROLL
    for (int i = 0; i < Cache::LANE_COLS; i++) {
      Pack<typename Cache::Value, 2> pair = {{decoded.pair(i / 2)}};
      plain[Cache::in_pair(i / 2, i % 2)] = decode(pair, i % 2) * scale;
    }
    rotation.template undo<ROW_LANES, Cache::RUN>(plain);
    UNROLL
    for (int i = 0; i < Cache::LANE_COLS; i += CHUNK_COLS) {
      Pack<Value, CHUNK_COLS> chunk = encode<Value, CHUNK_COLS>(plain + i);
      Line<Value> line = {to, 1, Cache::WIDTH};
      store<Access::Aligned, 1>(line, Cache::column(threadIdx.x % ROW_LANES, i),
                                is_seen ? chunk : decltype(chunk){});
    }
  }
};
