// Copies entries of x into the slots of a plain cache that `rows` names, and rounds them to the cache's type.
//
// Layout: an entry and a slot have the same RANK axes, each with a stride in either array. A thread moves
// PACK values of the last axis, and consecutive threads step along that.
#include "common/memory.cuh"
#include "formats/elements.cuh"

template <class Config>
struct WritePlainRows {
  using Input = Config::Input;
  using Cached = Config::Cached;
  static constexpr int PACK = Config::PACK;
  static constexpr Access ACCESS = PACK > 1 ? Access::Aligned : Access::Singly;

  struct Axis {
    FastDivmod size;
    i64 from, to;  // strides in elements
  };

  const Input* x;
  Cached* cache;
  PerBatch<typename Config::Row> rows;
  i64 packs;
  u64 slots;
  i64 entry_stride, slot_stride;
  Axis axes[Config::RANK];  // the fastest first

  DEVICE void run() {
    i64 index = i64(blockIdx.x) * Config::THREADS + threadIdx.x;
    await_previous_kernel();
    if (index >= packs) return;
    UNROLL
    for (const Axis& axis : axes) {
      i64 i = axis.size.divmod(index);
      x += i * axis.from;
      cache += i * axis.to;
    }
    i64 entry = index, row = rows[entry];
    auto pack = load<ACCESS, PACK>(Line<const Input>{x + entry * entry_stride, 1, PACK}, 0);
    float values[PACK];
    UNROLL
    for (int i = 0; i < PACK; i++) values[i] = decode(pack, i);
    if (u64(row) < slots)
      store<ACCESS, 1>(Line<Cached>{cache + row * slot_stride, 1, PACK}, 0, encode<Cached, PACK>(values));
  }
};
