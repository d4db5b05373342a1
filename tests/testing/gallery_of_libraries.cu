// More kernels for test_gallery.py, as in gallery.cu. These use libraries, or work together in global memory.

// == tile_sums
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;

__device__ int sum_in(cg::thread_group group, int* slots, int value) {
  for (int half = group.size() / 2; half > 0; half /= 2) {
    slots[group.thread_rank()] = value;
    group.sync();  // the slots are full
    if (group.thread_rank() < half) value += slots[group.thread_rank() + half];
    group.sync();
  }
  return value;
}

extern "C" __global__ void tile_sums(const int* x, int* out) {
  __shared__ int slots[64];
  cg::thread_block block = cg::this_thread_block();
  cg::thread_block_tile<8> tile = cg::tiled_partition<8>(cg::tiled_partition<32>(block));
  int i = cg::this_grid().thread_rank(), v = x[i], *own = out + 8 * i;
  own[0] = cg::reduce(tile, v, cg::plus<int>());
  own[1] = cg::reduce(tile, v, cg::greater<int>());
  own[2] = cg::exclusive_scan(tile, v);
  own[3] = tile.shfl_xor(v, 1) + tile.shfl_down(v, 7);
  own[4] = tile.ballot(v & 1);
  own[5] = 10 * tile.meta_group_size() + tile.meta_group_rank();
  auto alike = cg::binary_partition(tile, v & 1);
  own[6] = 10 * alike.size() + alike.thread_rank();
  int total = sum_in(block, slots, v);
  own[7] = block.thread_rank() ? 0 : total;
}

// == tensor_product
#include <mma.h>
using namespace nvcuda;

extern "C" __global__ void tensor_product(const half* a, const half* b, float* c, int n, int k) {
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> right;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums;
  int row = 16 * blockIdx.x, col = 16 * (threadIdx.x / 32);
  wmma::fill_fragment(sums, 0.f);
  for (int step = 0; step < k; step += 16) {
    wmma::load_matrix_sync(left, a + row * k + step, k);
    wmma::load_matrix_sync(right, b + col * k + step, k);
    wmma::mma_sync(sums, left, right, sums);
  }
  for (int i = 0; i < sums.num_elements; i++) sums.x[i] *= 2;
  wmma::store_matrix_sync(c + row * n + col, sums, n, wmma::mem_row_major);
}

// == tensor_shapes
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;

template <int M, int N, int K, class T, class Stored, class Sum>
__device__ void add_product(const Stored* a, const Stored* b, Sum* c) {
  fragment<matrix_a, M, N, K, T, col_major> left;
  fragment<matrix_b, M, N, K, T, row_major> right;
  fragment<accumulator, M, N, K, Sum> sums;
  load_matrix_sync(left, a, 32);
  load_matrix_sync(right, b, 32);
  load_matrix_sync(sums, c, 32, mem_col_major);
  mma_sync(sums, left, right, sums);
  store_matrix_sync(c, sums, 32, mem_col_major);
}

extern "C" __global__ void tensor_shapes(const __nv_bfloat16* h, const signed char* bytes, const float* f,
                                         float* c, int* whole) {
  add_product<32, 8, 16, __nv_bfloat16>(h, h + 512, c);
  add_product<8, 32, 16, signed char>(bytes, bytes + 512, whole);
  add_product<16, 16, 8, precision::tf32>(f, f + 512, c + 512);
}

// == block_statistics
#include <cub/block/block_reduce.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

extern "C" __global__ void block_statistics(const int* x, int valid, int* of_block, int* of_warps,
                                            int* running) {
  using BlockReduce = cub::BlockReduce<int, 96>;
  using Best = cub::KeyValuePair<int, double>;
  __shared__ BlockReduce::TempStorage storage;
  __shared__ cub::BlockReduce<Best, 96>::TempStorage for_best;
  __shared__ cub::WarpReduce<int, 16>::TempStorage for_sums[6];
  __shared__ cub::WarpScan<int>::TempStorage for_scans[3];
  int t = threadIdx.x, v = x[t];
  int sum = BlockReduce(storage).Sum(v, valid);
  __syncthreads();
  int top = BlockReduce(storage).Reduce(v, [](int a, int b) { return max(a, b); });
  Best best = cub::BlockReduce<Best, 96>(for_best).Reduce(Best{t, double(v)}, cub::ArgMin());
  if (t == 0) of_block[0] = sum, of_block[1] = top, of_block[2] = best.key;
  int part = cub::WarpReduce<int, 16>(for_sums[t / 16]).Sum(v);
  if (t % 16 == 0) of_warps[t / 16] = part;
  cub::WarpScan<int>(for_scans[t / 32]).ExclusiveSum(v, running[t]);
}

// == sort_and_scan
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>

extern "C" __global__ void sort_and_scan(const int* x, int n, int* order, int* sums, int* total) {
  using Load = cub::BlockLoad<int, 64, 3, cub::BLOCK_LOAD_TRANSPOSE>;
  using Sort = cub::BlockRadixSort<int, 64, 3, int>;
  using Scan = cub::BlockScan<int, 64>;
  __shared__ union {
    Load::TempStorage load;
    Sort::TempStorage sort;
    Scan::TempStorage scan;
  } storage;
  int keys[3], places[3], all;
  Load(storage.load).Load(x, keys, n, -100);
  for (int i = 0; i < 3; i++) places[i] = 3 * threadIdx.x + i;
  __syncthreads();  // for the sort
  Sort(storage.sort).SortDescending(keys, places);
  __syncthreads();
  Scan(storage.scan).ExclusiveSum(keys, keys, all);
  cub::BlockStore<int, 64, 3>().Store(order, places, n);
  cub::BlockStore<int, 64, 3>().Store(sums, keys, n);
  *total = all;
}

// == complex_functions
#include <cupy/complex.cuh>

extern "C" __global__ void complex_functions(const complex<double>* x, complex<double>* y) {
  complex<double> z = x[threadIdx.x], w(1, 2),
                  terms[] = {z * conj(w) - 2., w / z,  sqrt(z), exp(z),    log(z),
                             sin(z),           cos(z), tanh(z), pow(z, w), abs(z)};
  for (int i = 0; i < 10; i++) y[10 * threadIdx.x + i] += terms[i];
}

// == clamp_to_types
#include <cuda/std/cstdint>
#include <cuda/std/limits>
#include <cuda/std/type_traits>

template <class T>
__device__ double clamped(double v) {
  using Limits = cuda::std::numeric_limits<T>;
  if constexpr (cuda::std::is_integral_v<T>) v = trunc(v);
  return fmin(fmax(v, double(Limits::lowest())), double(Limits::max())) + Limits::epsilon();
}

extern "C" __global__ void clamp_to_types(const double* x, double* y) {
  using Unsigned = cuda::std::make_unsigned_t<cuda::std::int16_t>;
  int t = threadIdx.x;
  y[3 * t] = clamped<cuda::std::int8_t>(x[t]), y[3 * t + 1] = clamped<Unsigned>(x[t]);
  y[3 * t + 2] = clamped<cuda::std::conditional_t<cuda::std::is_signed<Unsigned>::value, int, float>>(x[t]);
}

// == volatile_halves
#include <cuda_fp16.h>

extern "C" __global__ void volatile_halves(const half* x, half* out) {
  __shared__ half storage[32];
  volatile half* s = storage;
  int t = threadIdx.x;
  half own = x[t], other;
  for (int d = 16; d > 0; d /= 2) {
    s[t] = own;
    __syncwarp();  // all have written
    other = s[t ^ d];
    own = __hmax(own, other);
    __syncwarp();
  }
  out[t] = own;
}

// == locked_sum
extern "C" __global__ void locked_sum(const int* x, int* lock, int* total) {
  if (threadIdx.x % 16) return;
  while (atomicCAS(lock, 0, 1));
  __threadfence();
  *(volatile int*)total += x[blockIdx.x * 64 + threadIdx.x], total[1] += 1;
  __threadfence();  // before the lock opens
  atomicExch(lock, 0);
}

// == last_block_gathers
extern "C" __global__ void last_block_gathers(const int* x, int* squares, unsigned* done, int* out) {
  __shared__ bool is_last;
  int t = threadIdx.x, i = blockIdx.x * 64 + t;
  squares[i] = x[i] * x[i];
  __syncthreads();
  if (t == 0) {
    __threadfence();
    is_last = atomicAdd(done, 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (!is_last) return;
  for (int b = 0; b < gridDim.x; b++) out[t] += __ldcg(squares + 64 * b + t);
  if (t == 0) *done = 0;
}

// == global_histogram
extern "C" __global__ void global_histogram(const int* x, int* counts, int* top, bool* seen) {
  int v = x[blockIdx.x * blockDim.x + threadIdx.x];
  atomicAdd(&counts[v], 1);
  if (v > *top) atomicMax(top, v);
  seen[v] = true;
}

// == moving_median
__device__ float median_of(const float* window, int size) {
  for (int i = 0; i < size; i++) {
    int below = 0;
    for (int j = 0; j < size; j++) below += window[j] < window[i];
    if (below == size / 2) return window[i];
  }
  return 0;
}

extern "C" __global__ void moving_median(const float* x, float* y) {
  float window[5];
  for (int i = 0; i < 5; i++) window[i] = x[threadIdx.x + i];
  y[threadIdx.x] = median_of(window, 5);
}
