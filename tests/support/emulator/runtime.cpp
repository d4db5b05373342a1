// Runs a grid on the CPU, one thread block at a time. Threads are fibers that yield at barriers and shuffles.
//
// A warp runs as far as it can before the next one starts, and a lane before the next lane. That is the
// schedule under which a missing barrier does the most harm.
#undef _FORTIFY_SOURCE  // which refuses a jump to another stack
#include "runtime.hpp"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cfenv>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

Index threadIdx, blockIdx, gridDim;

// A buffer, with the rights to each of its bytes.
struct Region {
  const char* start;
  size_t size;
  uint8_t* rights;
};

namespace {

constexpr uint8_t READABLE = 1, WRITABLE = 2;
constexpr size_t STACK_BYTES = 128 << 10, GUARD_BYTES = 256 << 10, MOST_THREADS = 1024;

enum class State { Ready, AtWarpBarrier, AtBlockBarrier, Done };

struct Fiber {
  jmp_buf place;
  State state;
  bool waited;
  unsigned shuffles, warp_barriers;
};

// Who last touched a word of shared memory, and between which barriers.
struct Touch {
  uint64_t phase;
  unsigned thread, warp_barriers;
};

Fiber fibers[MOST_THREADS];
char stacks[MOST_THREADS][STACK_BYTES];
alignas(16) char shared[2 * GUARD_BYTES];
Touch last_read[GUARD_BYTES / 4], last_write[GUARD_BYTES / 4];
uint64_t phase;  // counts thread blocks and their barriers
jmp_buf scheduler;
std::vector<Region> regions;
unsigned started;
std::string fault;
void (*entry)(const char*);
const char* parameters;

void yield(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void resume() {
  if (!_setjmp(scheduler)) _longjmp(fibers[threadIdx.x].place, 1);
}

void fail(const std::string& what) {
  fault = what + " in thread " + std::to_string(threadIdx.x) + " of block " + std::to_string(blockIdx.x);
  yield(State::Done);
}

void run_thread() {
  for (yield(State::Done);; yield(State::Done)) entry(parameters);
}

// Only this makes system calls, so a fiber is kept from block to block unless it was stopped midway.
void start_thread() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[threadIdx.x], .ss_size = STACK_BYTES};
  makecontext(&context, run_thread, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// XLA's threads, which call here too, flush them.
struct KeepSubnormals {
  fenv_t before;
  KeepSubnormals() { fegetenv(&before), fesetenv(FE_DFL_ENV); }
  ~KeepSubnormals() { fesetenv(&before); }
};

// Releases threads [from, to) if all that are left wait at this barrier.
bool release(unsigned from, unsigned to, State barrier) {
  auto count = [&](State s) {
    return std::count_if(fibers + from, fibers + to, [&](const Fiber& f) { return f.state == s; });
  };
  if (count(barrier) == 0 || count(barrier) != to - from) return false;
  std::for_each(fibers + from, fibers + to, [](Fiber& f) { f.state = State::Ready; });
  return true;
}

// Forwards, backwards or shuffled, by the seed.
std::vector<unsigned> arranged(unsigned count, unsigned seed) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (seed % 3 == 1) std::reverse(order.begin(), order.end());
  if (seed % 3 == 2) std::shuffle(order.begin(), order.end(), std::minstd_rand(seed));
  return order;
}

void run_block(unsigned threads, unsigned seed) {
  for (; started < threads; started++) threadIdx.x = started, start_thread();
  std::for_each(fibers, fibers + threads,
                [](Fiber& f) { f.state = State::Ready, f.waited = f.shuffles = f.warp_barriers = 0; });
  auto warps = arranged(threads / 32, seed), lanes = arranged(32, seed);
  do {
    phase++;
    for (unsigned warp : warps) {
      do {
        for (unsigned lane : lanes) {
          threadIdx.x = 32 * warp + lane;
          if (fibers[threadIdx.x].state == State::Ready) resume();
          if (!fault.empty()) return;
        }
      } while (release(32 * warp, 32 * warp + 32, State::AtWarpBarrier));
    }
  } while (release(0, threads, State::AtBlockBarrier));
  if (std::any_of(fibers, fibers + threads, [](const Fiber& f) { return f.state != State::Done; })) {
    fault = "a barrier or shuffle that only some threads reach";
  }
}

}  // namespace

void block_barrier() { yield(State::AtBlockBarrier); }
void warp_barrier() { yield(State::AtWarpBarrier), fibers[threadIdx.x].warp_barriers++; }
void note_wait() { fibers[threadIdx.x].waited = true; }
void* dynamic_shared() { return shared; }

const Offer* exchange(const unsigned* words, int count) {
  // Two sets, as a lane may make its next offer before the others have taken this one.
  static Offer offers[2][MOST_THREADS];
  Offer* set = offers[fibers[threadIdx.x].shuffles++ % 2];
  std::copy_n(words, count, set[threadIdx.x]);
  yield(State::AtWarpBarrier);  // a shuffle orders no memory
  return set + threadIdx.x / 32 * 32;
}

void check_access(const void* address, unsigned size, bool writing) {
  if (!fibers[threadIdx.x].waited) fail("an access before the previous kernel has ended");
  if (reinterpret_cast<uintptr_t>(address) % size) fail("a misaligned access");
  bool allowed[16] = {};
  for (const Region& region : regions) {
    for (unsigned i = 0; i < size; i++) {
      size_t offset = static_cast<const char*>(address) + i - region.start;
      if (offset >= region.size || !(region.rights[offset] & (writing ? WRITABLE : READABLE))) continue;
      allowed[i] = true;
      region.rights[offset] |= READABLE;
    }
  }
  if (std::count(allowed, allowed + size, false)) {
    fail(writing ? "a write outside the outputs" : "a read of memory that is no input and was not written");
  }
}

// Finds a race even if this order of the threads gives the right result.
void check_shared(const void* address, unsigned size, bool writing) {
  size_t offset = static_cast<const char*>(address) - shared;
  if (offset % size || offset >= GUARD_BYTES) fail("a misaligned or stray shared access");
  Touch now = {phase, threadIdx.x, fibers[threadIdx.x].warp_barriers};
  auto races = [&](Touch other) {
    bool ordered = other.thread / 32 == now.thread / 32 && other.warp_barriers != now.warp_barriers;
    return other.phase == phase && other.thread != now.thread && !ordered;
  };
  for (size_t word = offset / 4; word < (offset + size) / 4; word++) {
    if (races(last_write[word]) || (writing && races(last_read[word]))) fail("a race in shared memory");
    (writing ? last_write : last_read)[word] = now;
  }
}

// Returns what went wrong, or an empty string.
extern "C" const char* run_grid(void (*kernel)(const char*), const char* packed, unsigned blocks,
                                unsigned threads, unsigned shared_bytes, const Region* buffers,
                                unsigned count, unsigned seed) {
  if (threads % 32 || threads > MOST_THREADS) return "a block that is not 1 to 32 whole warps";
  KeepSubnormals keep;
  entry = kernel, parameters = packed, gridDim.x = blocks;
  regions.assign(buffers, buffers + count);
  if (!fault.empty()) started = 0;
  fault.clear();
  std::memset(shared, 0xff, shared_bytes + GUARD_BYTES);
  for (unsigned block : arranged(blocks, seed)) {
    blockIdx.x = block;
    std::memset(shared, 0xff, shared_bytes);  // NaN
    run_block(threads, seed + block);
    if (!fault.empty()) return fault.c_str();
  }
  char* guard = shared + shared_bytes;
  return std::count(guard, guard + GUARD_BYTES, char(0xff)) == GUARD_BYTES ? ""
                                                                           : "a write beyond shared memory";
}
