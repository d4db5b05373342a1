// The instructions that work on registers alone. The tests' emulator has a twin of this file for the CPU.
#pragma once
#include "common/types.cuh"

// CuPy compiles with -ftz=true. Written as PTX, these keep subnormals and are never fused into an FMA.
DEVICE float add(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float subtract(float a, float b) {
  asm("sub.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float multiply(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float multiply_toward_zero(float a, float b) {
  asm("mul.rz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float multiply_add(float a, float b, float c) {
  asm("fma.rn.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

// Clipped to 0..1, and NaN to 0.
DEVICE float multiply_add_clipped(float a, float b, float c) {
  asm("fma.rn.sat.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

// A multiply-add in the register of the sum.
DEVICE void accumulate(float& sum, float a, float b) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(sum) : "f"(a), "f"(b));
}

DEVICE float divide(float a, float b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float magnitude_of(float a) {
  asm("abs.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float reciprocal(float a) {
  asm("rcp.rn.f32 %0, %0;" : "+f"(a));
  return a;
}

// These three are good to a few units in the last place, and flush subnormals.
DEVICE float rough_reciprocal(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float rough_exp2(float a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float rough_log2(float a) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

// As good, and it keeps subnormals.
DEVICE float rough_rsqrt(float a) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(a));
  return a;
}

// These two are within 2^-20 of the truth, from -pi to pi.
DEVICE float rough_sin(float a) {
  asm("sin.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

DEVICE float rough_cos(float a) {
  asm("cos.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

// a & mask | b. Given two constants, the compiler would spend two instructions.
DEVICE u32 and_or(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

DEVICE u32 and_xor(u32 a, u32 mask, u32 b) {
  u32 r;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(r) : "r"(a), "r"(mask), "r"(b));
  return r;
}

// As __byte_perm, but a choice of 8 or more fills its byte with the sign of the one chosen.
DEVICE u32 permute(u32 low, u32 high, u32 choices) {
  u32 r;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(low), "r"(high), "r"(choices));
  return r;
}

// A constant that stays in a register. The compiler would make it afresh for each instruction that has two.
DEVICE u32 held(u32 constant) {
  u32 zero;
  asm("mov.u32 %0, %%tid.y;" : "=r"(zero));
  return constant + zero;
}

// A number, or an address in global memory, that stays in registers. The compiler would compute it afresh for
// each use.
DEVICE u32 pinned(u32 number) {
  asm("" : "+r"(number));
  return number;
}

template <class T>
DEVICE const T* pinned(const T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// This lane's number. What is computed from it stays where it is written. The compiler would move it out of
// an outer loop, and then keep it in registers that an inner loop needs.
DEVICE u32 lane_here() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < 32);
  return lane;
}

// The same for an address in global memory.
template <class T>
DEVICE const T* here(const T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// An address in global memory, so many strides on. It is one instruction, where the compiler would spend
// several.
template <class T>
DEVICE const T* bytes_on(const T* address, u32 strides, u32 stride_bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(strides), "r"(stride_bytes));
  __builtin_assume(__isGlobal(address));
  return address;
}

// These two are in a form that the next instruction absorbs.
DEVICE u16 half_of_word(u32 word, bool high) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[high];
}

DEVICE u32 both_halves(u32 pair, bool high) {
  u32 r;
  if (high) asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(r) : "r"(pair));
  if (!high) asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(r) : "r"(pair));
  return r;
}

// Of two float16 or, from compute capability 8.0, two bfloat16. Subnormals are kept.
template <class T>
DEVICE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 r;
  if constexpr (SAME<T, float16>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  if constexpr (SAME<T, bfloat16>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  return r;
}

DEVICE float f64_to_f32(double a) {
  float r;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(r) : "d"(a));
  return r;
}

DEVICE float f16_to_f32(u16 a) {
  float r;
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(a));
  return r;
}

DEVICE u32 f32_to_f16x2(float low, float high) {
  u32 r;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(r)
      : "f"(low), "f"(high));
#endif
  return r;
}

#if __CUDA_ARCH__ >= 800
DEVICE u32 f32_to_bf16x2(float low, float high) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high));
  return r;
}

DEVICE u32 f32_to_finite_bf16x2(float low, float high) {
  u32 r;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high));
  return r;
}

DEVICE u32 f32_to_finite_f16x2(float low, float high) {
  u32 r;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(low), "f"(high));
  return r;
}

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// A warp's c += a @ b, of 16 x 16 by 16 x 8. hadamard/mma_level.cuh says which lane holds what.
template <class T>
DEVICE void mma(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (SAME<T, float16>) MMA("f16");
  if constexpr (SAME<T, bfloat16>) MMA("bf16");
}
#endif

#if __CUDA_ARCH__ >= 890
DEVICE u16 f32_to_e4m3x2(float low, float high) {
  u16 r;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(r) : "f"(low), "f"(high));
  return r;
}

DEVICE u16 f32_to_e5m2x2(float low, float high) {
  u16 r;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(r) : "f"(low), "f"(high));
  return r;
}

DEVICE u32 e4m3x2_to_f16x2(u16 a) {
  u32 r;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(a));
  return r;
}
#endif

#if __CUDA_ARCH__ >= 900
DEVICE u32 max_s16x2(u32 a, u32 b) {
  asm("max.s16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 max_u16x2(u32 a, u32 b) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
#endif
