// What raw kernels take from CuPy's carray.cuh. Its CArray and CIndexer serve only CuPy's own launches.
#pragma once
#include "cupy/cuda_workaround.h"

#ifndef M_PI
#define M_PI 3.141592653589793
#endif

#define CUPY_FOR(i, n)                                                          \
  for (ptrdiff_t i = ptrdiff_t(blockIdx.x) * blockDim.x + threadIdx.x; i < (n); \
       i += ptrdiff_t(blockDim.x) * gridDim.x)
