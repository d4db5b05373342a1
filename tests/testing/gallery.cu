// Kernels as CUDA's users write them. Each section is a source of its own, for test_gallery.py.

// == saxpy
extern "C" __global__ void saxpy(float a, const float* __restrict__ x, float* __restrict__ y, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
    y[i] = a * x[i] + y[i];
  }
}

// == tiled_product
#define TILE 16
extern "C" __global__ void tiled_product(const float* A, const float* B, float* C, int M, int N, int K) {
  __shared__ float As[TILE][TILE], Bs[TILE][TILE];
  int tx = threadIdx.x, ty = threadIdx.y, row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx;
  float sum = 0.0f;
  for (int t = 0; t < K; t += TILE) {
    As[ty][tx] = row < M && t + tx < K ? A[row * K + t + tx] : 0.0f;
    Bs[ty][tx] = col < N && t + ty < K ? B[(t + ty) * N + col] : 0.0f;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < TILE; ++k) sum += As[ty][k] * Bs[k][tx];
    __syncthreads();  // before the next tile
  }
  if (row < M && col < N) C[row * N + col] = sum;
}

// == scan
extern "C" __global__ void scan(const int* in, int* out, int n) {
  extern __shared__ int tree[];
  int t = threadIdx.x, offset = 1;
  tree[2 * t] = in[2 * t], tree[2 * t + 1] = in[2 * t + 1];
  for (int d = n >> 1; d > 0; d >>= 1, offset *= 2) {
    __syncthreads();
    if (t < d) tree[offset * (2 * t + 2) - 1] += tree[offset * (2 * t + 1) - 1];
  }
  if (t == 0) tree[n - 1] = 0;
  for (int d = 1; d < n; d *= 2) {
    offset >>= 1;
    __syncthreads();
    if (t < d) {
      int left = offset * (2 * t + 1) - 1, right = left + offset, kept = tree[left];
      tree[left] = tree[right];
      tree[right] += kept;
    }
  }
  __syncthreads();
  out[2 * t] = tree[2 * t], out[2 * t + 1] = tree[2 * t + 1];
}

// == histogram
extern "C" __global__ void histogram(const unsigned char* data, size_t n, unsigned* counts) {
  __shared__ unsigned bins[256];
  for (int i = threadIdx.x; i < 256; i += blockDim.x) bins[i] = 0;
  __syncthreads();
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    atomicAdd(&bins[data[i]], 1);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 256; i += blockDim.x) atomicAdd(&counts[i], bins[i]);
}

// == softmax
struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Op>
__device__ float block_reduce(float v, float neutral, Op op) {
  static __shared__ float partial[32];
  for (int d = warpSize / 2; d > 0; d /= 2) v = op(v, __shfl_xor_sync(0xffffffff, v, d));
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = v;
  __syncthreads();
  v = threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : neutral;
  for (int d = warpSize / 2; d > 0; d /= 2) v = op(v, __shfl_xor_sync(0xffffffff, v, d));
  return v;
}

extern "C" __global__ void softmax(const float* x, float* y, int width) {
  x += blockIdx.x * width, y += blockIdx.x * width;
  float top = -1e30f, sum = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) top = max(top, x[i]);
  top = block_reduce(top, -1e30f, Max());
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += __expf(x[i] - top);
  sum = block_reduce(sum, 0, [](float a, float b) { return a + b; });
  for (int i = threadIdx.x; i < width; i += blockDim.x) y[i] = __fdividef(expf(x[i] - top), sum);
}

// == last_block_sums
__device__ unsigned finished = 0;

extern "C" __global__ void last_block_sums(const double* x, int n, volatile double* partial, double* total) {
  int i = blockIdx.x * 32 + threadIdx.x;
  double v = i < n ? x[i] : 0;
  for (int d = 16; d > 0; d >>= 1) v += __shfl_down_sync(~0u, v, d);
  if (threadIdx.x != 0) return;
  partial[blockIdx.x] = v;
  __threadfence();
  if (atomicInc(&finished, gridDim.x - 1) == gridDim.x - 1) {
    for (int b = 0; b < gridDim.x; b++) *total += partial[b];
  }
}

// == vector_relu
extern "C" __global__ void vector_relu(const float* x, float* y, int n) {
  int i = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (i + 4 <= n) {
    float4 v = __ldg(reinterpret_cast<const float4*>(x + i));
    *reinterpret_cast<float4*>(y + i) =
        make_float4(fmaxf(v.x, 0), fmaxf(v.y, 0), fmaxf(v.z, 0), fmaxf(v.w, 0));
  } else {
    for (; i < n; i++) y[i] = fmaxf(x[i], 0);
  }
}

// == stencil
extern "C" __global__ void stencil(const float* in, float* out, int nx, int ny, int nz) {
  __shared__ float tile[6][6][10];
  int x = blockIdx.x * 8 + threadIdx.x - 1, y = blockIdx.y * 4 + threadIdx.y - 1;
  int z = blockIdx.z * 4 + threadIdx.z - 1, i = threadIdx.x, j = threadIdx.y, k = threadIdx.z;
  bool inside = x >= 0 && x < nx && y >= 0 && y < ny && z >= 0 && z < nz;
  tile[k][j][i] = inside ? in[(z * ny + y) * nx + x] : 0;
  __syncthreads();
  if (!inside || i % 9 == 0 || j % 5 == 0 || k % 5 == 0) return;
  float sum = tile[k][j][i - 1] + tile[k][j][i + 1] + tile[k][j - 1][i] + tile[k][j + 1][i];
  out[(z * ny + y) * nx + x] = sum + tile[k - 1][j][i] + tile[k + 1][j][i] - 6 * tile[k][j][i];
}

// == transpose
#include <cuda_fp16.h>

extern "C" __global__ void transpose(const half* in, half* out, int rows, int cols) {
  __shared__ half tile[32][33];
  int x = blockIdx.x * 32 + threadIdx.x, y = blockIdx.y * 32 + threadIdx.y;
  for (int j = 0; j < 32 && x < cols && y + j < rows; j += 8) {
    tile[threadIdx.y + j][threadIdx.x] = in[(y + j) * cols + x];
  }
  __syncthreads();
  x = blockIdx.y * 32 + threadIdx.x, y = blockIdx.x * 32 + threadIdx.y;
  for (int j = 0; j < 32 && x < rows && y + j < cols; j += 8) {
    out[(y + j) * rows + x] = tile[threadIdx.x][threadIdx.y + j];
  }
}

// == bitonic_sort
extern "C" __global__ void bitonic_sort(int* values) {
  __shared__ int s[128];
  const unsigned t = threadIdx.x;
  s[t] = values[t];
  __syncthreads();
  for (unsigned k = 2; k <= 128; k <<= 1) {
    for (unsigned j = k >> 1; j > 0; j >>= 1) {
      unsigned other = t ^ j;
      if (other > t && (s[t] > s[other]) == !(t & k)) {
        int kept = s[t];
        s[t] = s[other], s[other] = kept;
      }
      __syncthreads();  // a pass
    }
  }
  values[t] = s[t];
}

// == keep_positive
extern "C" __global__ void keep_positive(const int* x, int n, int* kept, int* count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x & 31;
  if (i < n && x[i] > 0) {
    unsigned active = __activemask();
    int leader = __ffs(active) - 1, base = 0;
    if (lane == leader) base = atomicAdd(count, __popc(active));
    base = __shfl_sync(active, base, leader);
    kept[base + __popc(active & ((1u << lane) - 1))] = x[i];
  }
}

// == layer_norm
#include <cuda_bf16.h>

extern "C" __global__ void __launch_bounds__(32) layer_norm(const __nv_bfloat162* x, __nv_bfloat162* y) {
  float2 v[4];
  float sum = 0, squares = 0;
  for (int i = 0; i < 4; i++) v[i] = __bfloat1622float2(x[blockIdx.x * 128 + 32 * i + threadIdx.x]);
  for (float2 p : v) sum += p.x + p.y, squares += p.x * p.x + p.y * p.y;
  for (int d = 1; d < 32; d *= 2)
    sum += __shfl_xor_sync(~0u, sum, d), squares += __shfl_xor_sync(~0u, squares, d);
  float mean = sum / 256, gain = rsqrtf(squares / 256 - mean * mean + 1e-5f);
  for (int i = 0; i < 4; i++) {
    y[blockIdx.x * 128 + 32 * i + threadIdx.x] =
        __floats2bfloat162_rn((v[i].x - mean) * gain, (v[i].y - mean) * gain);
  }
}

// == to_fp8
#include <cuda_fp8.h>

extern "C" __global__ void to_fp8(const float4* x, __nv_fp8x4_e4m3* codes, float* scales) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float4 v = x[i];
  float amax = fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
  amax = __uint_as_float(__reduce_max_sync(0xffffffff, __float_as_uint(amax)));
  float scale = amax / 448.f;
  if (threadIdx.x % 32 == 0) scales[i / 32] = scale;
  codes[i] = __nv_fp8x4_e4m3(make_float4(v.x / scale, v.y / scale, v.z / scale, v.w / scale));
}

// == convolve
__constant__ float TAPS[5] = {1, 4, 6, 4, 1};

extern "C" __global__ void convolve(const float* x, float* y, int n) {
  extern __shared__ float window[];
  int first = blockIdx.x * blockDim.x - 2;
  for (int i = threadIdx.x; i < blockDim.x + 4; i += blockDim.x) window[i] = x[min(max(first + i, 0), n - 1)];
  if (first + 2 + threadIdx.x >= n) return;
  __syncthreads();
  float sum = 0;
  for (int k = 0; k < 5; k++) sum = fmaf(TAPS[k], window[threadIdx.x + k], sum);
  y[first + 2 + threadIdx.x] = sum;
}

// == sparse_product
extern "C" __global__ void sparse_product(const int* starts, const int* cols, const float* values,
                                          const float* x, float* y, int rows) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 8, lane = threadIdx.x % 8;
  if (row >= rows) return;
  float sum = 0;
  for (int j = starts[row] + lane; j < starts[row + 1]; j += 8) sum += values[j] * x[cols[j]];
  unsigned group = 0xffu << (threadIdx.x & 24);
  for (int d = 4; d; d /= 2) sum += __shfl_down_sync(group, sum, d, 8);
  if (lane == 0) y[row] = sum;
}

// == argmax
struct Best {
  float value;
  int index;
};

extern "C" __global__ void argmax(const float* x, int n, int* out) {
  __shared__ Best best[64];
  int t = threadIdx.x;
  Best mine = {-3e38f, -1};
  for (int i = t; i < n; i += 64) {
    if (x[i] > mine.value) mine = {x[i], i};
  }
  best[t] = mine;
  __syncthreads();
  if (t < 32) {
    for (int d = 32; d > 0; d /= 2) {
      if (t < d && best[t + d].value > best[t].value) best[t] = best[t + d];
      __syncwarp();
    }
  }
  if (t == 0) *out = best[0].index;
}

// == segment_max
__device__ float atomicMax(float* address, float value) {
  int old = *(int*)address, assumed;
  do {
    assumed = old;
    old = atomicCAS((int*)address, assumed, __float_as_int(fmaxf(value, __int_as_float(assumed))));
  } while (assumed != old);
  return __int_as_float(old);
}

extern "C" __global__ void segment_max(const float* x, const long long* segment, int n, float* out) {
  __shared__ float tops[7];
  if (threadIdx.x < 7) tops[threadIdx.x] = -1000;
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) atomicMax(tops + segment[i], x[i]);
  __syncthreads();
  if (threadIdx.x < 7) out[threadIdx.x] = tops[threadIdx.x];
}

// == spread_labels
extern "C" __global__ void spread_labels(const bool* joined, int* labels) {
  __shared__ int s[50];
  __shared__ bool changed;
  int t = threadIdx.x;
  s[t] = t;
  do {
    __syncthreads();
    if (t == 0) changed = false;
    int label = t > 0 && joined[t] ? s[t - 1] : s[t];
    __syncthreads();
    if (label < s[t]) s[t] = label, changed = true;
    __syncthreads();  // the round
  } while (changed);
  labels[t] = s[t];
}

// == int8_product
extern "C" __global__ void int8_product(const signed char* a, const signed char* x, int* y, int width) {
  const int4* row = (const int4*)(a + threadIdx.x * width);
  int sum = 0;
  for (int i = 0; i < width / 16; i++) {
    int4 u = row[i], v = ((const int4*)x)[i];
    sum = __dp4a(u.x, v.x, __dp4a(u.y, v.y, __dp4a(u.z, v.z, __dp4a(u.w, v.w, sum))));
  }
  y[threadIdx.x] = sum;
}

// == rotary
#include <cuda_fp16.h>

struct Shape {
  int tokens, pairs;
  float base;
};

extern "C" __global__ void rotary(half2* x, Shape shape) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  int token = i / shape.pairs, pair = i % shape.pairs;
  if (token >= shape.tokens) return;
  float sine, cosine;
  sincosf(token * powf(shape.base, -pair / (float)shape.pairs), &sine, &cosine);
  half2 turned = __halves2half2(-x[i].y, x[i].x);
  x[i] = __hfma2(x[i], __float2half2_rn(cosine), turned * __float2half2_rn(sine));
}
