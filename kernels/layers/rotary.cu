// Splits the rows of qkv into heads, normalizes and turns those of q and k, and stores k and v in their
// caches.
//
// Layout: qkv is (batch, tokens, all_heads * WIDTH), with the heads of q, then of k, then of v. LANES threads
// take a head. Each has one pack of its low half and the same pack of its high half, since those turn
// together.
//
// The frequencies and the norms' weights are constant, so they load while the previous kernel ends.
#include "common/fold.cuh"
#include "common/ptx_math.cuh"
#include "formats/scale_rules.cuh"
#include "layers/matrix.cuh"

// A thread's share of a head of WIDTH values. A spare lane holds zeros.
template <class T, int WIDTH_, int LANES_, int PACK_>
struct Head {
  static constexpr int WIDTH = WIDTH_, LANES = LANES_, PACK = PACK_;

  Pack<T, PACK> halves[2];

  // Where the thread's pack of a half begins, and where that half ends.
  static DEVICE int col(int half) { return half * WIDTH / 2 + threadIdx.x % LANES * PACK; }
  static DEVICE int end(int half) { return (half + 1) * WIDTH / 2; }

  // From the start of a matrix, in that one's type.
  template <class Config>
  static DEVICE Head<Held<typename Config::Element>, WIDTH, LANES, PACK> load(const Reader<Config>& from) {
    return {from.template load<PACK>(0, col(0), end(0)), from.template load<PACK>(0, col(1), end(1))};
  }

  DEVICE float operator[](int i) const { return decode(halves[i / PACK], i % PACK); }
};

// RMSNorm over a head.
template <class Config>
struct HeadNorm {
  Reader<typename Config::Weight> weight;
  float eps;

  template <class Head>
  DEVICE auto load() const {
    return Head::load(weight);
  }

  // The whole warp must call this.
  template <class Head>
  DEVICE Head applied(Head head, const auto& weights) const {
    float squares = 0;
    UNROLL
    for (int i = 0; i < 2 * Head::PACK; i++) accumulate(squares, head[i], head[i]);
    float gain = rough_rsqrt(multiply_add(sum_over_lanes<Head::LANES>(squares), 1.f / Head::WIDTH, eps));
    UNROLL
    for (int half = 0; half < 2; half++) {
      head.halves[half] = mapped(head.halves[half], [&](float value, int i) {
        return multiply(multiply(value, gain), weights[half * Head::PACK + i]);
      });
    }
    return head;
  }
};

template <>
struct HeadNorm<void> {
  struct Nothing {};

  template <class Head>
  DEVICE Nothing load() const {
    return {};
  }
  DEVICE auto applied(auto head, Nothing) const { return head; }
};

// An array of (batch, tokens, heads, cols).
template <class Config>
struct Heads : Writer<Config> {
  i64 sequence_stride;

  DEVICE Writer<Config> of_token(i64 sequence, i64 token) const {
    Writer<Config> heads = *this;
    heads.data += sequence * sequence_stride + token * heads.strides.batch;
    return heads;
  }
};

template <>
struct Heads<void> {};

// A token of the call.
struct Token {
  i64 sequence, index;
  int position;
  bool has_slot;  // in a cache
};

// Where heads go: to their token's position in a cache, or else to its index in a new array. With a Rule they
// are quantized, and each has one scale.
template <class Config>
struct Destination {
  using Element = Config::Array::Element;

  Heads<typename Config::Array> array;
  Heads<typename Config::Scales> scales;

  // `amax` is the head's, as float32 bits.
  template <class Head>
  DEVICE void store(Token token, int number, const Head& head, u32 amax) const {
    if (Config::IS_CACHE && !token.has_slot) return;
    i64 place = Config::IS_CACHE ? token.position : token.index;
    float numbers[2 * Head::PACK];
    UNROLL
    for (int i = 0; i < 2 * Head::PACK; i++) numbers[i] = head[i];
    if constexpr (USED<typename Config::Rule>) {
      Scale scale = scale_for<typename Config::Rule, Element>({amax}, /*floor=*/0, /*tensor=*/{});
      UNROLL
      for (float& value : numbers) value = multiply(value, scale.inverse);
      auto stored = encode<typename Config::Scales::Element, 1>(&scale.value);
      scales.of_token(token.sequence, place).store(number, Head::col(0), 1, stored);  // by the first lane
    }
    UNROLL
    for (int half = 0; half < 2; half++) {
      auto pack = encode<Element, Head::PACK>(numbers + half * Head::PACK);
      array.of_token(token.sequence, place).store(number, Head::col(half), Head::end(half), pack);
    }
  }
};

template <class Config>
struct Rotary {
  static constexpr int WIDTH = Config::WIDTH, LANES = Config::LANES, PACK = Config::PACK;
  static constexpr bool QUANTIZES = USED<typename Config::Keys::Rule> || USED<typename Config::Values::Rule>;
  using Value = Held<typename Config::Qkv::Element>;
  using Head = ::Head<Value, WIDTH, LANES, PACK>;

  Reader<typename Config::Qkv> qkv;
  Reader<typename Config::Lengths> lengths;
  Reader<typename Config::Frequencies> frequencies;
  HeadNorm<typename Config::QNorm> q_norm;
  HeadNorm<typename Config::KNorm> k_norm;
  Destination<typename Config::Queries> queries;
  Destination<typename Config::Keys> keys;
  Destination<typename Config::Values> values;
  Writer<typename Config::Rows> rows;  // each token's slot among those of all sequences, or -1
  FastDivmod all_heads, tokens;
  i64 batch;
  int q_heads, kv_heads;
  u32 slots;
  float factor;

  DEVICE void run() const {
    let_next_kernel_start();
    // The threads beyond the last head repeat the last sequence's work, since all lanes take part in
    // shuffles.
    i64 sequence = (i64(blockIdx.x) * Config::THREADS + threadIdx.x) / LANES;
    int number = all_heads.divmod(sequence);
    i64 index = tokens.divmod(sequence);
    bool is_spare = sequence >= batch;
    if (is_spare) sequence = batch - 1;
    auto rates = frequencies.template load<PACK>(0, Head::col(0), Head::end(0));
    auto q_weights = q_norm.template load<Head>();
    auto k_weights = k_norm.template load<Head>();
    auto source = qkv;
    source.data = pinned(qkv.data + qkv.strides.offset(sequence, index, i64(number) * WIDTH));
    await_previous_kernel(/*let_next_start=*/false);

    int position = lengths.at(0, sequence) - int(tokens.value - index);
    Head head = Head::load(source);
    Head of_q = q_norm.applied(head, q_weights), of_k = k_norm.applied(head, k_weights);
    int k_number = number - q_heads, v_number = k_number - kv_heads;
    if (v_number < 0) head = turned(k_number < 0 ? of_q : of_k, position, rates);
    u32 amax = QUANTIZES ? amax_of(head) : 0;
    if (is_spare) return;

    Token token = {sequence, index, position, u32(position) < slots};
    if (k_number < 0) {
      queries.store(token, number, head, amax);
    } else if (v_number < 0) {
      keys.store(token, k_number, head, amax);
    } else {
      values.store(token, v_number, head, amax);
    }
    if constexpr (USED<typename Config::Rows>) {
      if (number == 0 && Head::col(0) == 0)
        rows.set(0, sequence * tokens.value + index, token.has_slot ? sequence * slots + position : -1);
    }
  }

  DEVICE Head turned(const Head& head, int position, const Pack<float, PACK>& rates) const {
    float low[PACK], high[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++) {
      float angle = within_half_a_turn(multiply(position, decode(rates, i)));
      float cos = multiply(rough_cos(angle), factor), sin = multiply(rough_sin(angle), factor);
      low[i] = multiply_add(head[i], cos, -multiply(head[PACK + i], sin));
      high[i] = multiply_add(head[PACK + i], cos, multiply(head[i], sin));
    }
    return {encode<Value, PACK>(low), encode<Value, PACK>(high)};
  }

  // A turn is the sum of two floats, so that taking away a million of them leaves an accurate angle.
  static DEVICE float within_half_a_turn(float angle) {
    constexpr float TURN = 6.28318548f, REST_OF_TURN = -1.74845553e-7f;
    float turns = subtract(multiply_add(angle, 1 / TURN, ROUNDER), ROUNDER);
    return multiply_add(-turns, REST_OF_TURN, multiply_add(-turns, TURN, angle));
  }

  static DEVICE u32 amax_of(const Head& head) {
    u32 amax = 0;
    UNROLL
    for (int i = 0; i < 2 * PACK; i++) amax = larger(amax, __float_as_uint(head[i]) & MAGNITUDE);
    bool holds_values = Head::col(0) < Head::end(0);  // a norm can turn a spare lane's zeros into NaN
    return max_over_lanes<LANES>(holds_values ? amax : 0);
  }
};
