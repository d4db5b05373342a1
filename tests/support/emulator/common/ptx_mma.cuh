// kernels/common/ptx_mma.cuh for the CPU. Its accumulators have all of float32's bits, which FP8 tensor
// cores' lack.
#pragma once
#include "common/ptx_async.cuh"
#include "formats/elements.cuh"

template <class T>
constexpr Number NUMBER = SAME<T, float8_e4m3fn> ? Number::E4m3
                          : SAME<T, float8_e5m2> ? Number::E5m2
                          : SAME<T, int8>        ? Number::Int8
                          : SAME<T, float16>     ? Number::Float16
                                                 : Number::Bfloat16;

inline u32 transposed_8x8(u32 pair) {
  const Offer* lanes = swap_words(&pair, 1);
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  return __byte_perm(lanes[8 * t + g / 2][0], lanes[8 * t + 4 + g / 2][0], g % 2 ? 0x7632 : 0x5410);
}

template <class A, class B, class Accumulator>
void warp_mma(Accumulator (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  static_assert(SAME<A, int8> || SAME<A, float16> || __CUDA_ARCH__ >= (sizeof(A) == 1 ? 890 : 800));
  multiply_in_warp(c, a, NUMBER<A>, b, NUMBER<B>);
}

template <int REGISTERS>
void shrink_registers() {}

template <int REGISTERS>
void grow_registers() {}

struct MatrixDescriptor {
  const u8* rows;

  explicit MatrixDescriptor(const void* rows) : rows(static_cast<const u8*>(rows)) {}
  MatrixDescriptor operator+(u32 chunks) const { return MatrixDescriptor(rows + 16 * chunks); }
};

inline void fence_accumulators(auto&) {}
inline void begin_wgmmas() {}
inline void commit_wgmmas() { commit(Queue::Products); }

template <int PENDING>
void await_wgmmas() {
  finish(Queue::Products, PENDING);
  __syncwarp();
}

template <class A, class B, class Accumulator, int N>
void wgmma(Accumulator (&c)[N], MatrixDescriptor a, MatrixDescriptor b, bool adding) {
  multiply_later(c, N, a.rows, nullptr, NUMBER<A>, b.rows, NUMBER<B>, adding);
}

template <class A, class B, class Accumulator, int N>
void wgmma(Accumulator (&c)[N], const u32 (&a)[4], MatrixDescriptor b, bool adding, u32 b_panel_bytes = 0) {
  const Offer* lanes = swap_words(a, 4) + threadIdx.x % 32 / 4 * 4;
  u32 rows[2][8];
  for (int i = 0; i < 16; i++) rows[i / 8][i % 8] = lanes[i % 4][i / 8 + i % 8 / 4 * 2];
  multiply_later(c, N, nullptr, rows, NUMBER<A>, b.rows, NUMBER<B>, adding, b_panel_bytes);
}

template <class Value, u32 PANEL_BYTES, int N>
void wgmma_down_columns(float (&c)[N], const u32 (&a)[4], MatrixDescriptor b) {
  wgmma<Value, Value>(c, a, b, true, PANEL_BYTES);
}
