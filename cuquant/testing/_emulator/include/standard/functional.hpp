// The operators that reductions and scans take, from <cuda/functional> and <cuda/std/functional>.
#pragma once
#include "standard/type_traits.hpp"

// With no type, it takes operands of any.
#define EMULATED_OPERATOR(name, result)                                              \
  template <class T = void>                                                          \
  struct name {                                                                      \
    constexpr T operator()(const T& a, const T& b) const { return result; }          \
  };                                                                                 \
  template <>                                                                        \
  struct name<void> {                                                                \
    constexpr auto operator()(const auto& a, const auto& b) const { return result; } \
  };

namespace std {
EMULATED_OPERATOR(plus, a + b);
EMULATED_OPERATOR(multiplies, (a * b));
EMULATED_OPERATOR(bit_and, (a & b));
EMULATED_OPERATOR(bit_or, a | b);
EMULATED_OPERATOR(bit_xor, a ^ b);
}  // namespace std

namespace cuda {
EMULATED_OPERATOR(maximum, a < b ? b : a);
EMULATED_OPERATOR(minimum, a < b ? a : b);
}  // namespace cuda
