// The vocabulary of every kernel. No toolkit header is included: they cost seconds of compilation.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// Named as in Python. They give sizes and select conversions; values travel as words. The types of codes are
// in formats/elements.cuh.
using float64 = double;
using float32 = float;
enum class float16 : u16 {};
enum class bfloat16 : u16 {};
using int32 = int;
using int64 = i64;

template <class A, class B>
constexpr bool SAME = false;
template <class A>
constexpr bool SAME<A, A> = true;

template <bool FIRST>
DEVICE auto& either(auto& first, auto& second) {
  if constexpr (FIRST) {
    return first;
  } else {
    return second;
  }
}

template <bool FIRST, class A, class B>
struct Choice {
  using Type = B;
};
template <class A, class B>
struct Choice<true, A, B> {
  using Type = A;
};
template <bool FIRST, class A, class B>
using Either = Choice<FIRST, A, B>::Type;

constexpr u32 MAGNITUDE = 0x7fffffff, EXPONENT = 0x7f800000, QUIET_NAN = 0x7fc00000;  // of float32

// A Config has void for an option that a call does not use.
template <class Option>
constexpr bool USED = !SAME<Option, void>;

template <class T>
constexpr int BITS_OF = 8 * sizeof(T);
template <class T>
constexpr int BITS_OF<const T> = BITS_OF<T>;
template <class T>
constexpr int PER_ADDRESS = 8 * sizeof(T) / BITS_OF<T>;

template <class T>
DEVICE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
DEVICE To bit_cast(From value) {
  return reinterpret_cast<To&>(value);
}

DEVICE constexpr bool is_pow2(i64 n) { return n > 0 && (n & (n - 1)) == 0; }

// What one instruction moves: 1, 2 or 4 words.
template <int WORDS>
struct alignas(4 * WORDS) Vector {
  u32 words[WORDS];
};

// N consecutive elements, in registers as they lie in memory. Indices must be known at compile time.
template <class T, int N>
struct Pack {
  static constexpr int BITS = BITS_OF<T>, PER_WORD = 32 / BITS, WORDS = (N + PER_WORD - 1) / PER_WORD;
  u32 words[WORDS];

  DEVICE u32 get(int i) const { return words[i / PER_WORD] >> i % PER_WORD * BITS & ~0u >> (32 - BITS); }
  // The element must still be zero.
  DEVICE void put(int i, u32 bits) { words[i / PER_WORD] |= bits << i % PER_WORD * BITS; }
};

// The same words, as N elements of another type.
template <class T, int N, class From>
DEVICE Pack<T, N> relabel(const From& from) {
  Pack<T, N> pack;
  UNROLL
  for (int i = 0; i < pack.WORDS; i++) pack.words[i] = from.words[i];
  return pack;
}

// A divisor with floor((2^64 - 1) / value), from the plan: 64-bit division is a long subroutine.
struct FastDivmod {
  u64 value, inverse;

  // Leaves the quotient in `n` and returns the remainder.
  DEVICE i64 divmod(i64& n) const {
    u64 quotient = __umul64hi(n, inverse), remainder = n - quotient * value;
    bool low = remainder >= value;
    n = quotient + low;
    return low ? remainder - value : remainder;
  }

  // The same in a third of the instructions. `n` must be less than 2^32 - 1.
  DEVICE u32 divmod(u32& n) const {
    u32 quotient = (u64(n + 1) * u32(inverse >> 32) + (u64(n + 1) * u32(inverse) >> 32)) >> 32;
    u32 remainder = n - quotient * u32(value);
    n = quotient;
    return remainder;
  }
};
