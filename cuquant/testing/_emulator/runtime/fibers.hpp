// CUDA's threads, as fibers that yield at barriers and shuffles.
#pragma once
#include "launch.hpp"

EMULATOR_API uint3 threadIdx, blockIdx;
EMULATOR_API dim3 blockDim, gridDim;

namespace emulator {

// A frame has at most half of a stack, so one that begins in the upper half ends inside it.
constexpr Size STACK_BYTES = (1 << 20) + (64 << 10), MOST_THREADS = 1024, MOST_CTAS = 8;

enum class State { Ready, AtWarp, AtBlock, AtCluster, Polling, Done };
enum class Meeting { Barrier, Exchange, Convergence };  // of lanes

using Offer = unsigned[6];

struct Fiber {
  jmp_buf place;
  char* stack;
  uint3 index;
  State state;
  bool started, vote;
  Meeting meeting;
  unsigned mask;               // of the lanes that it waits for, and then of those that came
  unsigned synced;             // its warp's count of barriers, after the last that it had a part in
  unsigned synced_at, met_at;  // the ticks of that barrier, and of its last meeting of any kind
  Offer offer;
  const void* site;  // of the barrier that it waits at
  Path barrier, last_write;
};

struct Warp {
  Offer offers[32];  // of the lanes that last met
  unsigned barriers;
};

struct Cta {
  Fiber fibers[MOST_THREADS];
  Warp warps[MOST_THREADS / 32];
  unsigned barriers, votes;
  unsigned synced_at;  // the tick of its last barrier
  bool ended;
};

// Who touched some shared memory, and between which barriers.
struct Touch {
  Site site;
  Word cluster_phase;
  unsigned block_barriers, warp_barriers, stamp;
  unsigned short thread;
  unsigned char rank;
  Use use;
};

// For a twin of instructions that run beside the threads. Any of these may be null.
struct Extension {
  void (*begin_cluster)();
  bool (*has_stopped_polling)();
  unsigned (*stamp)();                      // on a touch
  bool (*is_ordered)(const Touch& before);  // before this thread's present, by its stamp
} extension;

Launch* launch;
Cta ctas[MOST_CTAS];
unsigned rank, thread, threads;
Word first_phase, cluster_phase;  // counts clusters and their barriers
unsigned ticks;                   // counts all that can order a launch's accesses to global memory
jmp_buf scheduler;
volatile bool in_fiber;  // a library also calls here as it loads
const char* blame;       // of the next thread to run

uint3 index_in(uint3 size, Word number) {
  return {unsigned(number % size.x), unsigned(number / size.x % size.y), unsigned(number / size.x / size.y)};
}

Fiber& current() { return ctas[rank].fibers[thread]; }
Warp& current_warp() { return ctas[rank].warps[thread / 32]; }
bool is_on_stack(const void* address) {
  return Size(static_cast<const char*>(address) - current().stack) < STACK_BYTES;
}

// By frame pointers, which is safe whatever a kernel has done to its stack.
void trace(Path& path) {
  auto frame = static_cast<void* const*>(__builtin_frame_address(0));
  for (path.count = 0; path.count < Path::MOST && is_on_stack(frame);
       frame = static_cast<void* const*>(*frame)) {
    path.sites[path.count++] = frame[1];
  }
}

// In the source, since the compiler moves no code at -O0.
bool is_before(const Path& a, const Path& b) {
  int i = a.count, j = b.count;
  while (i && j && a.sites[i - 1] == b.sites[j - 1]) i--, j--;
  return j && (a.count == 0 || (i && a.sites[i - 1] < b.sites[j - 1]));
}

Fault fault_here(const char* kind, const void* address = nullptr) {
  Fault fault = {kind, blockIdx, threadIdx};
  trace(fault.path);
  fault.address = address, fault.other_block = blockIdx;
  return fault;
}

[[noreturn]] void fail(const Fault& fault) {
  launch->fault = fault;
  _longjmp(scheduler, 1);
}

void fail(const char* kind) { fail(fault_here(kind)); }

// See locals.hpp. The first of the widest reads is kept, since a byte of real data often looks like garbage.
EMULATOR_API Word garbage asm("emulator_garbage");
unsigned garbage_bytes asm("emulator_garbage_bytes");

void note_garbage(const char* kind, unsigned bytes) {
  if (bytes > garbage_bytes) garbage_bytes = bytes, launch->garbage_read = fault_here(kind);
}

void settle();

void yield(State state) {
  settle();
  current().state = state;
  if (!_setjmp(current().place)) _longjmp(scheduler, 1);
  if (blame) fail(blame);
}

void run_thread() {
  for (;; yield(State::Done)) launch->entry(launch->parameters);
}

// Only a start makes system calls, so a fiber is kept from block to block unless it was stopped midway.
void resume(unsigned next) {
  static ucontext_t context;
  thread = next, threadIdx = current().index;
  if (_setjmp(scheduler)) {
    in_fiber = false;
    return;
  }
  in_fiber = true;
  Fiber& fiber = current();
  if (fiber.started) _longjmp(fiber.place, 1);
  if (!fiber.stack) fiber.stack = static_cast<char*>(malloc(STACK_BYTES));
  if (!fiber.stack) fail("no memory for a thread's stack");
  fiber.started = true;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack, context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

}  // namespace emulator
