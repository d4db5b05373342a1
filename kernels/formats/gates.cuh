// Gated activations, f(gate) * up, rounded after each step as two separate operations would round them.
#pragma once
#include "common/memory.cuh"
#include "formats/elements.cuh"

// Named as in Python.
namespace gates {

struct silu {
  static DEVICE float of(float value) {
    constexpr float LOG2_E = 1.44269504f;
    return multiply(value, rough_reciprocal(add(1.f, rough_exp2(multiply(value, -LOG2_E)))));
  }
};

}  // namespace gates

template <class Gate, class T, int N>
DEVICE Pack<T, N> gated(const Pack<T, N>& gate, const Pack<T, N>& up) {
  float values[N];
  UNROLL
  for (int i = 0; i < N; i++) values[i] = Gate::of(decode(gate, i));
  auto activated = encode<T, N>(values);
  UNROLL
  for (int i = 0; i < N; i++) values[i] = multiply(decode(activated, i), decode(up, i));
  return encode<T, N>(values);
}

// Reads a transform's input from a line. What a Gate multiplies lies `up` elements further on.
template <class T, Access ACCESS, class Gate>
struct LineReader {
  using Value = Held<T>;

  Line<const T> line;
  i64 up;

  template <int N>
  DEVICE Pack<Value, N> load(int at) const {
    auto pack = ::load<ACCESS, N>(line, at);
    if constexpr (USED<Gate>) {
      Line<const T> ups = {line.start + up * line.step, line.step, line.length};
      pack = gated<Gate>(pack, ::load<ACCESS, N>(ups, at));
    }
    return pack;
  }
};
