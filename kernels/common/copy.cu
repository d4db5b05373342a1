// Copies between any two layouts of one shape, for arrays that the other kernels cannot address.
//
// Layout: RANK axes, each with a stride in either array. A thread moves one Unit, the widest type to which
// both layouts are aligned, and consecutive threads step along the fastest axis.
#include "common/ptx.cuh"

template <class Config>
struct Copy {
  struct Axis {
    FastDivmod size;
    i64 from, to;  // strides in bytes
  };

  const u8* from;
  u8* to;
  i64 units;
  Axis axes[Config::RANK];  // the fastest first

  DEVICE void run() {
    i64 index = i64(blockIdx.x) * Config::THREADS + threadIdx.x;
    await_previous_kernel();
    if (index >= units) return;
    UNROLL
    for (int a = 0; a < Config::RANK; a++) {
      i64 i = axes[a].size.divmod(index);
      from += i * axes[a].from;
      to += i * axes[a].to;
    }
    write(to, read<typename Config::Unit>(from));
  }
};
