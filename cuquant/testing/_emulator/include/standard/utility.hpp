// The parts of <cuda/std/utility> that kernels use.
#pragma once
#include "standard/type_traits.hpp"

namespace std {

template <class T>
constexpr remove_reference_t<T>&& move(T&& value) {
  return static_cast<remove_reference_t<T>&&>(value);
}

template <class T>
constexpr T&& forward(remove_reference_t<T>& value) {
  return static_cast<T&&>(value);
}

template <class T>
EMULATED void swap(T& a, T& b) {
  T kept = a;
  a = b, b = kept;
}

template <class First, class Second>
struct pair {
  First first;
  Second second;
};

template <class First, class Second>
constexpr pair<First, Second> make_pair(First first, Second second) {
  return {first, second};
}

template <class T, T... VALUES>
struct integer_sequence {
  static constexpr size_t size() { return sizeof...(VALUES); }
};

template <size_t... VALUES>
using index_sequence = integer_sequence<size_t, VALUES...>;
template <class T, T COUNT>
using make_integer_sequence = integer_sequence<T, __integer_pack(COUNT)...>;
template <size_t COUNT>
using make_index_sequence = make_integer_sequence<size_t, COUNT>;

}  // namespace std
