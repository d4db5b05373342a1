// Each CTA of a cluster adds the next one's row of x, times a factor, to its own row of y.
#include "common/ptx.cuh"

template <class Config>
struct Exchange {
  const float* x;
  float factor;
  float* y;

  DEVICE void run() const {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
    static_assert(Config::THREADS == 0, "the launch asked for sm_90a");
#endif
    int i = blockIdx.x * Config::THREADS + threadIdx.x;
    float* mine = shared_memory<float>() + threadIdx.x;
    await_previous_kernel();
    write_shared(mine, read<float>(x + i));
    sync_cluster();  // before reading
    float next = read_shared(in_cta(mine, (rank_in_cluster() + 1) % Config::CLUSTER));
    sync_cluster();  // before ending
    write(y + i, multiply_add(next, factor, read<float>(y + i)));
  }
};
