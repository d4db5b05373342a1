// CUB's collectives of a block. Each goes through its TempStorage and ends with no barrier, as CUB's do. So
// to use that storage again without __syncthreads() is a race here too.
#pragma once
#include "libraries/cub_warp.hpp"

namespace cub {

enum BlockReduceAlgorithm {
  BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY,
  BLOCK_REDUCE_RAKING,
  BLOCK_REDUCE_WARP_REDUCTIONS
};
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };
enum BlockLoadAlgorithm {
  BLOCK_LOAD_DIRECT,
  BLOCK_LOAD_STRIPED,
  BLOCK_LOAD_VECTORIZE,
  BLOCK_LOAD_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE
};
enum BlockStoreAlgorithm {
  BLOCK_STORE_DIRECT,
  BLOCK_STORE_STRIPED,
  BLOCK_STORE_VECTORIZE,
  BLOCK_STORE_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE
};

// What every collective has: COUNT values in shared memory, and the thread's rank among THREADS.
template <class T, int COUNT, int THREADS>
class __Collective {
 public:
  struct TempStorage {
    alignas(T) char bytes[COUNT ? COUNT * sizeof(T) : 1];
  };

  EMULATED __Collective(TempStorage& storage) : shared(reinterpret_cast<T*>(storage.bytes)) {
    if (emulator::threads_in_block() != THREADS) emulator::fail("a CUB collective for another size of block");
  }

  EMULATED __Collective() : __Collective(own_storage()) {}

 protected:
  T* shared;
  int rank = emulator::rank_in_block();

 private:
  static TempStorage& own_storage() {
    __shared__ TempStorage storage;
    return storage;
  }
};

template <class T, int THREADS>
using __ByWarps = __Collective<T, (THREADS + 31) / 32, THREADS>;

// The result is defined only in the first thread.
template <class T, int X, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int Y = 1, int Z = 1>
struct BlockReduce : __ByWarps<T, X * Y * Z> {
  using __ByWarps<T, X * Y * Z>::__ByWarps;

  EMULATED T Reduce(T value, auto combine, int count = X * Y * Z) {
    int warp = this->rank / 32, valid = min(count, X * Y * Z);
    T total = emulator::LaneGroup::of_width(32).reduce(value, combine, max(valid - 32 * warp, 1));
    if (this->rank % 32 == 0) this->shared[warp] = total;
    __syncthreads();
    if (this->rank) return emulator::undefined<T>();
    for (int other = 1; 32 * other < valid; other++) total = combine(total, this->shared[other]);
    return total;
  }

  template <int ITEMS>
  EMULATED T Reduce(T (&values)[ITEMS], auto combine) {
    T own = values[0];
    for (int i = 1; i < ITEMS; i++) own = combine(own, values[i]);
    return Reduce(own, combine);
  }

  EMULATED T Sum(T value, int count = X * Y * Z) { return Reduce(value, cub::Sum(), count); }

  template <int ITEMS>
  EMULATED T Sum(T (&values)[ITEMS]) {
    return Reduce(values, cub::Sum());
  }
};

template <class T, int X, BlockScanAlgorithm ALGORITHM = BLOCK_SCAN_RAKING, int Y = 1, int Z = 1>
struct BlockScan : __ByWarps<T, X * Y * Z>, __Scans<T, BlockScan<T, X, ALGORITHM, Y, Z>> {
  using __Single = __Scans<T, BlockScan>;
  using __ByWarps<T, X * Y * Z>::__ByWarps;
  using __Single::InclusiveScan, __Single::ExclusiveScan, __Single::InclusiveSum, __Single::ExclusiveSum;

  EMULATED __Sums<T> __scan(T value, auto combine) {
    typename WarpScan<T>::TempStorage none;
    auto in_warp = WarpScan<T>(none).__scan(value, combine);
    __Sums<T> sums = {in_warp.inclusive, in_warp.exclusive, in_warp.total, !this->rank};
    if (in_warp.is_first) this->shared[this->rank / 32] = in_warp.total;
    __syncthreads();
    sums.total = this->shared[0];
    for (int warp = 1; 32 * warp < X * Y * Z; warp++) {
      if (warp == this->rank / 32) {
        sums.inclusive = combine(sums.total, sums.inclusive);
        sums.exclusive = in_warp.is_first ? sums.total : T(combine(sums.total, sums.exclusive));
      }
      sums.total = combine(sums.total, this->shared[warp]);
    }
    return sums;
  }

  // Each thread has consecutive items. A last argument, if there is one, gets the block's total.
  template <int ITEMS>
  EMULATED void InclusiveScan(T (&values)[ITEMS], T (&results)[ITEMS], auto combine, auto&... total) {
    results[0] = values[0];
    for (int i = 1; i < ITEMS; i++) results[i] = combine(results[i - 1], values[i]);
    auto sums = __scan(results[ITEMS - 1], combine);
    for (int i = 0; i < ITEMS && !sums.is_first; i++) results[i] = combine(sums.exclusive, results[i]);
    ((total = sums.total), ...);
  }

  template <int ITEMS>
  EMULATED void ExclusiveScan(T (&values)[ITEMS], T (&results)[ITEMS], T initial, auto combine,
                              auto&... total) {
    T running = values[0];
    for (int i = 1; i < ITEMS; i++) running = combine(running, values[i]);
    ExclusiveScan(running, running, initial, combine, total...);
    for (int i = 0; i < ITEMS; i++) {
      T value = values[i];
      results[i] = running, running = combine(running, value);
    }
  }

  template <int ITEMS>
  EMULATED void InclusiveSum(T (&values)[ITEMS], T (&results)[ITEMS], auto&... total) {
    InclusiveScan(values, results, Sum(), total...);
  }

  template <int ITEMS>
  EMULATED void ExclusiveSum(T (&values)[ITEMS], T (&results)[ITEMS], auto&... total) {
    ExclusiveScan(values, results, T{}, Sum(), total...);
  }
};

// What loads and stores have in common. Their algorithms are numbered alike.
template <class T, int THREADS, int ITEMS, int ALGORITHM>
struct __Transfer : __Collective<T, ALGORITHM >= BLOCK_LOAD_TRANSPOSE ? THREADS * ITEMS : 0, THREADS> {
  using __Transfer::__Collective::__Collective;

 protected:
  EMULATED int position(int item) const {
    return ALGORITHM == BLOCK_LOAD_STRIPED ? item * THREADS + this->rank : this->rank * ITEMS + item;
  }

  // CUB transposes through shared memory, within the block or within each warp.
  EMULATED void pass_through_storage() {
    if (ALGORITHM < BLOCK_LOAD_TRANSPOSE) return;
    constexpr int SPAN = ALGORITHM == BLOCK_LOAD_TRANSPOSE ? THREADS : 32;
    auto bytes = reinterpret_cast<char*>(this->shared);
    int first = this->rank / SPAN * SPAN, opposite = first + SPAN - 1 - this->rank % SPAN;
    bytes[this->rank * ITEMS * sizeof(T)] = ++passes;
    SPAN == 32 ? __syncwarp() : __syncthreads();
    passes = bytes[opposite * ITEMS * sizeof(T)];
  }

 private:
  char passes = 0;
};

template <class T, int X, int ITEMS, BlockLoadAlgorithm ALGORITHM = BLOCK_LOAD_DIRECT, int Y = 1, int Z = 1>
struct BlockLoad : __Transfer<T, X * Y * Z, ITEMS, ALGORITHM> {
  using BlockLoad::__Transfer::__Transfer;

  EMULATED void Load(auto source, T (&items)[ITEMS], int count = X * Y * Z * ITEMS) {
    for (int i = 0; i < ITEMS; i++) {
      if (this->position(i) < count) items[i] = source[this->position(i)];
    }
    this->pass_through_storage();
  }

  EMULATED void Load(auto source, T (&items)[ITEMS], int count, auto filler) {
    for (T& item : items) item = filler;
    Load(source, items, count);
  }
};

template <class T, int X, int ITEMS, BlockStoreAlgorithm ALGORITHM = BLOCK_STORE_DIRECT, int Y = 1, int Z = 1>
struct BlockStore : __Transfer<T, X * Y * Z, ITEMS, ALGORITHM> {
  using BlockStore::__Transfer::__Transfer;

  EMULATED void Store(auto target, T (&items)[ITEMS], int count = X * Y * Z * ITEMS) {
    this->pass_through_storage();
    for (int i = 0; i < ITEMS; i++) {
      if (this->position(i) < count) target[this->position(i)] = items[i];
    }
  }
};

// A stable sort. Each thread has consecutive items, before it and after it.
template <class Key, int X, int ITEMS, class Value = NullType>
struct BlockRadixSort
    : __Collective<std::conditional_t<(sizeof(Key) > sizeof(Value)), Key, Value>, X * ITEMS, X> {
  using BlockRadixSort::__Collective::__Collective;

  EMULATED void Sort(Key (&keys)[ITEMS]) { sort(false, keys); }
  EMULATED void Sort(Key (&keys)[ITEMS], Value (&values)[ITEMS]) { sort(false, keys, values); }
  EMULATED void SortDescending(Key (&keys)[ITEMS]) { sort(true, keys); }
  EMULATED void SortDescending(Key (&keys)[ITEMS], Value (&values)[ITEMS]) { sort(true, keys, values); }

 private:
  // As by their bits, a NaN lies beyond the infinity of its sign.
  EMULATED static bool is_less(Key a, Key b) {
    if constexpr (!std::is_integral_v<Key>) {
      auto side = [](Key key) {
        return key == key ? 0 : reinterpret_cast<signed char*>(&key + 1)[-1] < 0 ? -1 : 1;
      };
      if (a != a || b != b) return side(a) < side(b);
    }
    return a < b;
  }

  EMULATED void sort(bool descending, Key* keys, auto*... values) {
    auto all = reinterpret_cast<Key*>(this->shared);
    int first = this->rank * ITEMS, places[ITEMS] = {};
    for (int i = 0; i < ITEMS; i++) all[first + i] = keys[i];
    __syncthreads();
    for (int other = 0; other < X * ITEMS; other++) {
      Key rival = all[other];
      for (int i = 0; i < ITEMS; i++) {
        Key low = descending ? keys[i] : rival, high = descending ? rival : keys[i];
        places[i] += other < first + i ? !is_less(high, low) : is_less(low, high);
      }
    }
    (move(keys, places), ..., move(values, places));
  }

  template <class T>
  EMULATED void move(T* items, const int* places) {
    auto all = reinterpret_cast<T*>(this->shared);
    __syncthreads();
    for (int i = 0; i < ITEMS; i++) all[places[i]] = items[i];
    __syncthreads();
    for (int i = 0; i < ITEMS; i++) items[i] = all[this->rank * ITEMS + i];
  }
};

}  // namespace cub
