// Each CTA of a cluster adds the next one's row of x, times a factor, to its own row of y.
#include "common/ptx.cuh"

#ifdef __CUDACC_RTC__  // the CPU build has its own
DEVICE u32 rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of the CTA with this rank.
DEVICE float* in_cta(float* address, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(rank));
  return address;
}
#endif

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
