// Gated activations, f(gate) * up, rounded after each step as separate operations would round them.
//
// Layout: a row is twice as long as its result. The gate is its first half or, INTERLEAVED, its even columns.
#pragma once
#include "common/tile.cuh"

// Named as in Python.
namespace gates {

constexpr float LOG2_E = 1.44269504f;

// value * sigmoid(value * slope), given -slope * LOG2_E.
DEVICE float times_sigmoid(float value, float rate) {
  return multiply(value, rough_reciprocal(add(1.f, rough_exp2(multiply(value, rate)))));
}

struct silu {
  static DEVICE float of(float value, float alpha) { return times_sigmoid(value, -alpha * LOG2_E); }
};

// (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel below zero.
struct gelu_tanh {
  static DEVICE float of(float value, float) {
    constexpr float RATE = -1.59576912f * LOG2_E;
    return times_sigmoid(value, multiply_add(multiply(value, value), RATE * 0.044715f, RATE));
  }
};

// The normal distribution's tail beyond a is exp(-a^2 / 2) times a polynomial in 1 / (1 + 0.3015625 a). This
// one is a minimax fit, within 1.3e-7 of it up to where float32 ends.
struct gelu {
  static DEVICE float of(float value, float) {
    constexpr float FIT[] = {0.0360626881f, -0.156146545f, 0.200179235f, -0.0488954311f,
                             0.126247027f,  0.101005596f,  0.121289843f, 0.120257524f};
    float t = rough_reciprocal(multiply_add(magnitude_of(value), 0.3015625f, 1)), sum = FIT[0];
    UNROLL
    for (int i = 1; i < 8; i++) sum = multiply_add(sum, t, FIT[i]);
    float tail = multiply(multiply(sum, t), rough_exp2(multiply(multiply(value, value), -LOG2_E / 2)));
    return multiply(value, value < 0 ? tail : subtract(1, tail));
  }
};

}  // namespace gates

// The comparisons keep NaN, which fminf would drop.
template <class Gate, class T, int N>
DEVICE Pack<T, N> gated(const Pack<T, N>& gate, Pack<T, N> up) {
  constexpr float LIMIT = Gate::LIMIT;
  auto activated = mapped(gate, [](float g, int) {
    return Gate::Function::of(Gate::LIMITED && g > LIMIT ? LIMIT : g, Gate::ALPHA);
  });
  if constexpr (Gate::LIMITED || Gate::BETA != 0) {
    up = mapped(up, [](float u, int) {
      if (Gate::LIMITED && fabsf(u) > LIMIT) u = copysignf(LIMIT, u);
      return Gate::BETA != 0 ? add(u, Gate::BETA) : u;
    });
  }
  return mapped(activated, [&](float value, int i) { return multiply(value, decode(up, i)); });
}

template <class Gate, class T, int N>
DEVICE Pack<T, N / 2> gated(const Pack<T, N>& interleaved) {
  Pack<T, N / 2> halves[2] = {};
  UNROLL
  for (int i = 0; i < N; i++) halves[i % 2].put(i / 2, interleaved.get(i));
  return gated<Gate>(halves[0], halves[1]);
}

// A tile of the result. `shape` and `at` are the result's too.
template <class Gate, class Tile, class Config>
DEVICE auto load_gated(TileReader<Tile, Config> x, Shape shape, Coord at) {
  Fragment<Tile, Held<typename Config::Element>> result;
  if constexpr (Gate::INTERLEAVED) {
    shape.cols *= 2, at.col *= 2;
    auto both = TileReader<Doubled<Tile>, Config>{x}.load(shape, at);
    each_pack<Tile>([&](int r, int p) { result.packs[r][p] = gated<Gate>(both.packs[r][p]); });
  } else {
    auto gate = x.load(shape, at);
    x.data += shape.cols * x.strides.col;
    auto up = x.load(shape, at);
    each_pack<Tile>(
        [&](int r, int p) { result.packs[r][p] = gated<Gate>(gate.packs[r][p], up.packs[r][p]); });
  }
  return result;
}

// Reads a transform's input. The line is where it would be with no Gate: from column `col` on, of `cols`.
template <class T, Access ACCESS, class Gate>
struct LineReader {
  using Value = Held<T>;

  Line<const T> line;
  i64 col, cols;

  template <int N>
  DEVICE Pack<Value, N> load(int at) const {
    if constexpr (!USED<Gate>) {
      return ::load<ACCESS, N>(line, at);
    } else if constexpr (Gate::INTERLEAVED) {
      Line<const T> both = {line.start + col * line.step, line.step, 2 * smaller(line.length, WHOLE / 2)};
      return gated<Gate>(::load<ACCESS, 2 * N>(both, 2 * at));
    } else {
      Line<const T> ups = {line.start + cols * line.step, line.step, line.length};
      return gated<Gate>(::load<ACCESS, N>(line, at), ::load<ACCESS, N>(ups, at));
    }
  }
};
