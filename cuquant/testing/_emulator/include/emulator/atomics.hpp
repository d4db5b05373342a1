// Atomics, votes, and the other ways for threads to work together.
#pragma once
#include "emulator/core.hpp"

namespace emulator {

template <class T>
EMULATED T atomically(T* address, auto change, Use use, Scope scope) {
  begin_atomic(address, sizeof(T), use, scope);
  T old = *address, once = change(old), twice = change(once);
  *address = once;
  end_atomic(__builtin_memcmp(&once, &twice, sizeof(T)));
  return old;
}

template <class T>
EMULATED T reduced(unsigned mask, T value, auto combine) {
  Lanes lanes = gather(mask, value);
  for (unsigned other = 0; other < 32; other++) {
    if (other != lane() && lanes.mask >> other & 1) value = combine(value, T(lanes.values[other]));
  }
  return value;
}

}  // namespace emulator

#define EMULATED_ATOMIC_IN(scope, name, use, result, T, ...)                                 \
  EMULATED T name(T* address, __VA_ARGS__) {                                                 \
    return emulator::atomically(                                                             \
        address, [=](T old) { return result; }, emulator::Use::use, emulator::Scope::scope); \
  }
#define EMULATED_ATOMIC_OF(name, ...)                  \
  EMULATED_ATOMIC_IN(Device, name, __VA_ARGS__)        \
  EMULATED_ATOMIC_IN(Block, name##_block, __VA_ARGS__) \
  EMULATED_ATOMIC_IN(Device, name##_system, __VA_ARGS__)
#define EMULATED_ATOMIC(name, T, result) EMULATED_ATOMIC_OF(name, Atomic, result, T, T value)
#define MONOTONIC(name, T, result) EMULATED_ATOMIC_OF(name, Monotonic, result, T, T value)
#define COMPARE_AND_SWAP(T) \
  EMULATED_ATOMIC_OF(atomicCAS, CompareAndSwap, old == expected ? value : old, T, T expected, T value)

#define ORDERED_ATOMICS(T)                           \
  MONOTONIC(atomicMin, T, value < old ? value : old) \
  MONOTONIC(atomicMax, T, value > old ? value : old) \
  MONOTONIC(atomicAnd, T, old& value)                \
  MONOTONIC(atomicOr, T, old | value)                \
  EMULATED_ATOMIC(atomicXor, T, old ^ value)

#define SUMMING_ATOMICS(T)                   \
  EMULATED_ATOMIC(atomicAdd, T, old + value) \
  EMULATED_ATOMIC(atomicExch, T, value)

#define INTEGER_ATOMICS(T) ORDERED_ATOMICS(T) SUMMING_ATOMICS(T) COMPARE_AND_SWAP(T)

INTEGER_ATOMICS(int)
INTEGER_ATOMICS(unsigned)
INTEGER_ATOMICS(unsigned long long)
ORDERED_ATOMICS(long long)
SUMMING_ATOMICS(float)
COMPARE_AND_SWAP(unsigned short)
EMULATED_ATOMIC(atomicAdd, double, old + value)
EMULATED_ATOMIC(atomicSub, int, old - value)
EMULATED_ATOMIC(atomicSub, unsigned, old - value)
EMULATED_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
EMULATED_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)

EMULATED void __threadfence() { emulator::fence(emulator::Scope::Device); }
EMULATED void __threadfence_block() { emulator::fence(emulator::Scope::Block); }
EMULATED void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) {}

EMULATED int __syncthreads_count(int vote) { return emulator::block_barrier(vote); }
EMULATED int __syncthreads_or(int vote) { return emulator::block_barrier(vote) > 0; }
EMULATED int __syncthreads_and(int vote) { return emulator::block_barrier(!vote) == 0; }

EMULATED int __any_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote) != 0; }
EMULATED int __all_sync(unsigned mask, int vote) { return emulator::ballot(mask, !vote) == 0; }
EMULATED unsigned __activemask() { return emulator::converged_lanes(); }

template <class T>
EMULATED unsigned __match_any_sync(unsigned mask, T value) {
  emulator::Word own = emulator::Offered<T>(value).word;
  emulator::Lanes lanes = emulator::gather(mask, own);
  unsigned alike = 0;
  for (int i = 0; i < 32; i++) alike |= unsigned(lanes.values[i] == own) << i;
  return alike & lanes.mask;
}

template <class T>
EMULATED unsigned __match_all_sync(unsigned mask, T value, int* all_alike) {
  *all_alike = __ballot_sync(mask, 1) == __match_any_sync(mask, value);
  return *all_alike ? mask : 0;
}

#define REDUCTION(name, T, result)                                          \
  EMULATED T __reduce_##name##_sync(unsigned mask, T value) {               \
    return emulator::reduced(mask, value, [](T a, T b) { return result; }); \
  }
#define REDUCTIONS(T) \
  REDUCTION(add, T, a + b) REDUCTION(min, T, a < b ? a : b) REDUCTION(max, T, a > b ? a : b)

REDUCTIONS(int)
REDUCTIONS(unsigned)
REDUCTION(and, unsigned, a& b)
REDUCTION(or, unsigned, a | b)
REDUCTION(xor, unsigned, a ^ b)

#undef REDUCTIONS
#undef REDUCTION
#undef INTEGER_ATOMICS
#undef SUMMING_ATOMICS
#undef ORDERED_ATOMICS
#undef MONOTONIC
#undef COMPARE_AND_SWAP
