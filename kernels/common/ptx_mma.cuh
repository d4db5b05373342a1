// The tensor cores: mma.sync and wgmma. The tests' emulator has a twin of this file for the CPU.
//
// Every MMA here sums over 32 bytes of each row, whatever the elements. Of a warp's 16 rows of results, lane
// 4g + t has the accumulators of rows g and g + 8, and of columns 2t and 2t + 1 in every 8.
#pragma once
#include "common/ptx_async.cuh"
#include "formats/elements.cuh"

// Transposes 8 x 8 values of 16 bits, of which lane 4g + t has columns 2t and 2t + 1 of row g.
DEVICE u32 transposed_8x8(u32 pair) {
  u32 r;
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(r) : "r"(pair));
  return r;
}

// Four operands of an asm statement, with the constraint `kind`.
#define FOUR(kind, c, i) kind(c[i]), kind(c[i + 1]), kind(c[i + 2]), kind(c[i + 3])

// If A and B are FP8 types, this expands `instruction` with their PTX suffixes.
#define FOR_FLOAT8(instruction)                                                             \
  if constexpr (SAME<A, float8_e4m3fn> && SAME<B, float8_e4m3fn>) instruction("e4m3.e4m3"); \
  if constexpr (SAME<A, float8_e4m3fn> && SAME<B, float8_e5m2>) instruction("e4m3.e5m2");   \
  if constexpr (SAME<A, float8_e5m2> && SAME<B, float8_e4m3fn>) instruction("e5m2.e4m3");   \
  if constexpr (SAME<A, float8_e5m2> && SAME<B, float8_e5m2>) instruction("e5m2.e5m2")

// A warp computes c += a @ b.T, for 16 rows of a and 8 of b. FP8 needs compute capability 8.9 and CUDA 12.4,
// and bfloat16 needs 8.0.
template <class A, class B, class Accumulator>
DEVICE void warp_mma(Accumulator (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define WARP_MMA(types, kind)                                            \
  asm("mma.sync.aligned.m16n8k32.row.col." types                         \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : FOUR(kind, c, 0)                                                 \
      : FOUR("r", a, 0), "r"(b[0]), "r"(b[1]))
#define WARP_MMA_FLOAT8(types) WARP_MMA("f32." types ".f32", "+f")
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(A) == 2) mma<A>(c, a, b);
  if constexpr (SAME<A, int8>) WARP_MMA("s32.s8.s8.s32", "+r");
  FOR_FLOAT8(WARP_MMA_FLOAT8);
#else
  // Turing's instructions are smaller: int8 takes four of them, and float16 two.
  UNROLL
  for (int i = 0; i < 4; i++) {
    if constexpr (SAME<A, int8>) {
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
          : "r"(a[i]), "r"(b[i / 2]));
    } else if (i % 2 == 0) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, "
          "%3};"
          : FOUR("+f", c, 0)
          : "r"(a[i]), "r"(a[i | 1]), "r"(b[i / 2]));
    }
  }
#endif
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// A warpgroup, which is four warps, gives up registers or takes those that others gave up. REGISTERS is what
// each of its threads has afterwards.
template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Where wgmma finds rows of 128 bytes in shared memory, swizzled as mma/panel.cuh says.
struct MatrixDescriptor {
  // The descriptor counts addresses and strides in chunks of 16 bytes.
  static constexpr u32 ADDRESS_RANGE = 1 << 18;
  static constexpr u64 SWIZZLE_128_BYTES = 1ull << 62;
  static constexpr u64 STRIDE_OF_8_ROWS = u64(8 * 128 / 16) << 32;

  u32 start;

  DEVICE explicit MatrixDescriptor(const void* rows) : start(shared_address(rows) % ADDRESS_RANGE / 16) {}
  DEVICE u64 bits() const { return SWIZZLE_128_BYTES | STRIDE_OF_8_ROWS | start; }

  DEVICE MatrixDescriptor operator+(u32 chunks) const {
    MatrixDescriptor moved = *this;
    moved.start += chunks;
    return moved;
  }
};

// Keeps the compiler from moving a use of the accumulators across the asynchronous instructions.
template <class Accumulator, int N>
DEVICE void fence_accumulators(Accumulator (&c)[N]) {
  UNROLL
  for (int i = 0; i < N; i++) {
    if constexpr (SAME<Accumulator, float>) asm volatile("" : "+f"(c[i])::"memory");
    if constexpr (SAME<Accumulator, int>) asm volatile("" : "+r"(c[i])::"memory");
  }
}

// A group of wgmmas lies between these two calls.
DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING of this warp's committed groups are still in flight.
template <int PENDING>
DEVICE void await_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Inline PTX numbers its operands, so each width spells its registers out.
// clang-format off
#define ACCS_8(kind, i) FOUR(kind, c, i), FOUR(kind, c, i + 4)
#define ACCS_16(kind, i) ACCS_8(kind, i), ACCS_8(kind, i + 8)
#define ACCS_32(kind, i) ACCS_16(kind, i), ACCS_16(kind, i + 16)
#define ACCS_64(kind, i) ACCS_32(kind, i), ACCS_32(kind, i + 32)
#define ACCS_80(kind, i) ACCS_64(kind, i), ACCS_16(kind, i + 64)
#define ACCS_96(kind, i) ACCS_64(kind, i), ACCS_32(kind, i + 64)
#define ACCS_128(kind, i) ACCS_64(kind, i), ACCS_64(kind, i + 64)
#define PLACES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PLACES_16 PLACES_8 \
  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PLACES_32 PLACES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLACES_64 PLACES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PLACES_80 PLACES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define PLACES_96 PLACES_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define PLACES_128 PLACES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// One shape of wgmma, with a in shared memory or in registers. A lane has `count` accumulators, for `width` rows
// of b. `flag`, `b_place` and `a0` to `a3` are the numbers of the asm operands that follow the accumulators.
#define WGMMA_OF(count, width, flag, b_place, a0, a1, a2, a3, types, kind, options, transposes)       \
  if constexpr (N == count && SAME<From, MatrixDescriptor>)                                           \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #width \
                 types " {" PLACES_##count "}, %" #a0 ", %" #b_place ", p" options transposes transposes ";}" \
                 : ACCS_##count(kind, 0) : "r"(int(adding)), "l"(b.bits()), "l"(a.bits()));           \
  else if constexpr (N == count)                                                                      \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #width \
                 types " {" PLACES_##count "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_place  \
                 ", p" options transposes ";}"                                                        \
                 : ACCS_##count(kind, 0) : "r"(int(adding)), "l"(b.bits()), FOUR("r", a, 0))
#define WGMMA(...) {                                                \
    WGMMA_OF(8, 16, 8, 9, 10, 11, 12, 13, __VA_ARGS__);             \
    WGMMA_OF(16, 32, 16, 17, 18, 19, 20, 21, __VA_ARGS__);          \
    WGMMA_OF(32, 64, 32, 33, 34, 35, 36, 37, __VA_ARGS__);          \
    WGMMA_OF(64, 128, 64, 65, 66, 67, 68, 69, __VA_ARGS__);         \
    WGMMA_OF(80, 160, 80, 81, 82, 83, 84, 85, __VA_ARGS__);         \
    WGMMA_OF(96, 192, 96, 97, 98, 99, 100, 101, __VA_ARGS__);       \
    WGMMA_OF(128, 256, 128, 129, 130, 131, 132, 133, __VA_ARGS__);  \
  }
#define WGMMA_FLOAT8(types) WGMMA("k32.f32." types, "+f", ", 1, 1", "")
// clang-format on

// A warpgroup starts c = a @ b.T or, if `adding`, c += a @ b.T, for 64 rows of a and 2N of b. Each warp has
// 16 of a's rows. `a` is a MatrixDescriptor of all 64, or this warp's fragment of four registers.
template <class A, class B, class Accumulator, int N, class From>
DEVICE void wgmma(Accumulator (&c)[N], const From& a, MatrixDescriptor b, bool adding) {
  static_assert(N == 8 || (N % 16 == 0 && N <= 128 && N != 48 && N != 112));
  if constexpr (SAME<A, float16>) WGMMA("k16.f32.f16.f16", "+f", ", 1, 1", ", 0");
  if constexpr (SAME<A, bfloat16>) WGMMA("k16.f32.bf16.bf16", "+f", ", 1, 1", ", 0");
  if constexpr (SAME<A, int8>) WGMMA("k32.s32.s8.s8", "+r", "", "");
  FOR_FLOAT8(WGMMA_FLOAT8);
}

// The same for c += a @ b, of 16-bit values, which sums down 16 rows of b. Its 2N columns lie in panels of
// 64, which are PANEL_BYTES apart.
template <class Value, u32 PANEL_BYTES, int N, class From>
DEVICE void wgmma_down_columns(float (&c)[N], const From& a, MatrixDescriptor b) {
  static_assert(N % 32 == 0 && N <= 128 && !SAME<From, MatrixDescriptor>);
  constexpr bool adding = true;
  b.start += PANEL_BYTES / 16 << 16;  // the field above the address
  if constexpr (SAME<Value, float16>) WGMMA("k16.f32.f16.f16", "+f", ", 1, 1", ", 1");
  if constexpr (SAME<Value, bfloat16>) WGMMA("k16.f32.bf16.bf16", "+f", ", 1, 1", ", 1");
}
#endif
