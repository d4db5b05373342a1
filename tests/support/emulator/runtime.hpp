// What runtime.cpp offers the kernels. No standard header: one kernel then builds in a tenth of a second.
#pragma once

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, gridDim;

void cluster_barrier();
void block_barrier();
void warp_barrier();
using Offer = unsigned[6];
const Offer* exchange(const unsigned* words, int count);  // every lane offers words, and sees all 32 offers
void check_access(const void* address, unsigned size, bool writing);
void check_shared(const void* address, unsigned size, bool writing);
void note_wait();
void* dynamic_shared();
unsigned cluster_rank();
void* shared_of(const void* address, unsigned rank);
