// CUB's operators, and its reductions and scans within a warp.
#pragma once
#include "libraries/lanes.hpp"
#include "standard/functional.hpp"
#include "standard/limits.hpp"

namespace cub {

using Sum = std::plus<>;
using Max = cuda::maximum<>;
using Min = cuda::minimum<>;

struct NullType {};

template <class Key, class Value>
struct KeyValuePair {
  Key key;
  Value value;
};

// Of equal values, these two take the lower key.
struct ArgMax {
  EMULATED auto operator()(const auto& a, const auto& b) const {
    return b.value > a.value || (b.value == a.value && b.key < a.key) ? b : a;
  }
};

struct ArgMin {
  EMULATED auto operator()(const auto& a, const auto& b) const {
    return b.value < a.value || (b.value == a.value && b.key < a.key) ? b : a;
  }
};

// The result is defined only in the first lane of each logical warp.
template <class T, int WIDTH = 32>
class WarpReduce {
 public:
  struct TempStorage {};

  EMULATED WarpReduce(TempStorage&) {}

  EMULATED T Reduce(T value, auto combine, int count = WIDTH) {
    auto lanes = emulator::LaneGroup::of_width(WIDTH);
    T total = lanes.reduce(value, combine, count);
    return lanes.rank() ? emulator::undefined<T>() : total;
  }

  EMULATED T Sum(T value, int count = WIDTH) { return Reduce(value, cub::Sum(), count); }
  EMULATED T Max(T value, int count = WIDTH) { return Reduce(value, cub::Max(), count); }
  EMULATED T Min(T value, int count = WIDTH) { return Reduce(value, cub::Min(), count); }
};

template <class T>
struct __Sums {
  T inclusive, exclusive, total;
  bool is_first;  // and so has no exclusive sum
};

// The scans of one value a thread, for warps and blocks alike. `Scope::__scan` gives the sums.
template <class T, class Scope>
class __Scans {
 public:
  EMULATED void InclusiveScan(T value, T& result, auto combine, T& total) {
    __Sums<T> sums = static_cast<Scope*>(this)->__scan(value, combine);
    result = sums.inclusive, total = sums.total;
  }

  EMULATED void ExclusiveScan(T value, T& result, T initial, auto combine, T& total) {
    __Sums<T> sums = static_cast<Scope*>(this)->__scan(value, combine);
    result = sums.is_first ? initial : T(combine(initial, sums.exclusive)), total = sums.total;
  }

  EMULATED void InclusiveScan(T value, T& result, auto combine) {
    InclusiveScan(value, result, combine, value);
  }
  EMULATED void ExclusiveScan(T value, T& result, T initial, auto combine) {
    ExclusiveScan(value, result, initial, combine, value);
  }
  EMULATED void InclusiveSum(T value, T& result) { InclusiveScan(value, result, Sum()); }
  EMULATED void InclusiveSum(T value, T& result, T& total) { InclusiveScan(value, result, Sum(), total); }
  EMULATED void ExclusiveSum(T value, T& result) { ExclusiveScan(value, result, T{}, Sum()); }
  EMULATED void ExclusiveSum(T value, T& result, T& total) {
    ExclusiveScan(value, result, T{}, Sum(), total);
  }
};

template <class T, int WIDTH = 32>
class WarpScan : public __Scans<T, WarpScan<T, WIDTH>> {
  emulator::LaneGroup lanes = emulator::LaneGroup::of_width(WIDTH);

 public:
  struct TempStorage {};

  EMULATED WarpScan(TempStorage&) {}
  EMULATED T Broadcast(T value, unsigned source) { return lanes.from(source, value); }

  EMULATED __Sums<T> __scan(T value, auto combine) {
    T inclusive = lanes.inclusive_scan(value, combine);
    return {inclusive, lanes.from(lanes.rank() - 1, inclusive), lanes.from(lanes.size() - 1, inclusive),
            !lanes.rank()};
  }
};

}  // namespace cub
