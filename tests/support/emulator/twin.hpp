// What the twins of ptx*.cuh need, beyond the emulator's core. The compiler includes this before a kernel.
#pragma once
#ifndef EMULATOR_RUNTIME
#include "emulator/core.hpp"
#include "emulator/export.hpp"

// As on a GPU. The compiler's time goes by the number of functions, so this also builds a sixth faster.
#undef __forceinline__
#define __forceinline__ EMULATED

#define __shared__ static  // so a kernel with clusters must keep to dynamic shared memory
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define tanhf __builtin_tanhf
#define fabsf __builtin_fabsf
#define copysignf __builtin_copysignf
#endif

#pragma GCC visibility push(default)
namespace emulator {
void cluster_barrier();
}
using emulator::cluster_barrier;

using Offer = unsigned[6];
const Offer* swap_words(const unsigned* words, int count);  // every lane offers words, and sees all 32 offers
void check_access(const void* address, unsigned size, bool writing);
void check_address(const void* address, unsigned size, bool writing);  // at any time
void check_shared(const void* address, unsigned size, bool writing);
void note_wait();
void* dynamic_shared();
unsigned cluster_rank();
void* shared_of(const void* address, unsigned rank);

// A thread's operations wait in groups, in one of these queues.
enum class Queue { Copies, Stores, Products };
void commit(Queue queue);
void finish(Queue queue, unsigned pending);
void copy_later(void* to, const void* from, unsigned size, unsigned from_size);

void meet_at_numbered_barrier(unsigned number, unsigned threads);
void init_barrier(void* barrier, unsigned arrivals);
void arrive_at_barrier(void* barrier, unsigned expected_bytes);
bool test_barrier(void* barrier, unsigned parity);
void await_barrier(void* barrier, unsigned parity);
void land_copies_at(void* barrier);
void send_later(void* to, const void* bytes, unsigned size, void* barrier);
void load_box(const void* descriptor, void* to, int batch, int row, int byte, void* barrier, unsigned ranks);
void store_box(const void* descriptor, const void* from, int batch, int row, int byte);

// Arithmetic is many times faster in the runtime, which is optimized and is built only once.
unsigned encode_by_value(float value, int bits, int mantissa, unsigned top);
float decode_by_value(unsigned code, int bits, int mantissa, unsigned top);

enum class Number { E4m3, E5m2, Int8, Float16, Bfloat16 };
// An mma of 16 rows by 8 columns, from this lane's four accumulators, four words of `a` and two of `b`.
void multiply_in_warp(void* accumulators, const unsigned* a, Number a_type, const unsigned* b, Number b_type);
// `a` is 64 rows in shared memory or, if it is null, `own_rows` has this lane's two. With
// `b_panel_bytes`, the sum goes down the rows of `b`, whose columns lie in panels so far apart.
void multiply_later(void* accumulators, int count, const void* a, const void* own_rows, Number a_type,
                    const void* b, Number b_type, bool adding, unsigned b_panel_bytes = 0);
#pragma GCC visibility pop
