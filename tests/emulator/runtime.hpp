// What runtime.cpp offers the kernels. No standard header: one kernel then builds in a tenth of a second.
#pragma once

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, gridDim;

void block_barrier();
void warp_barrier();
unsigned read_lane(unsigned value, unsigned lane);  // every lane offers a value, and takes one
void check_access(const void* address, unsigned size, bool writing);
void note_wait();
void* dynamic_shared();
