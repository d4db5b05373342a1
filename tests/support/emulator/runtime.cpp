// Runs a grid on the CPU, one cluster at a time. Threads are fibers that yield at barriers and shuffles.
//
// A CTA runs as far as it can before the next one starts, and so does a warp, and a lane. That is the
// schedule under which a missing barrier does the most harm. asynchronous.hpp has what runs beside threads.
#undef _FORTIFY_SOURCE  // which refuses a jump to another stack
#include "runtime.hpp"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <utility>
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
constexpr size_t STACK_BYTES = 128 << 10, SHARED_BYTES = 256 << 10, MOST_THREADS = 1024, MOST_CTAS = 8;

enum class State { Ready, AtWarpBarrier, AtBlockBarrier, AtClusterBarrier, Polling, Done };

using Group = std::vector<std::function<void()>>;

struct Fiber {
  jmp_buf place;
  std::unique_ptr<char[]> stack;
  State state;
  bool started, waited;
  unsigned shuffles, warp_barriers;
  std::function<bool()> polled;
  std::deque<Group> queues[3];  // the last group of each is still open
};

// For each of a cluster's warps, how many of its arrivals at barriers in memory are known to have happened.
struct Clock : std::array<unsigned, MOST_CTAS * 32> {
  void join(const Clock& other) {
    for (size_t i = 0; i < size(); i++) (*this)[i] = std::max((*this)[i], other[i]);
  }
};

// Who last touched a word of shared memory, and between which barriers.
struct Touch {
  uint64_t cluster_phase;
  unsigned rank, block_barriers, thread, warp_barriers, arrivals;
};

struct Cta {
  Fiber fibers[MOST_THREADS];
  unsigned block_barriers;
  bool ended;
  Clock clocks[32];
  // Two sets, as a lane may make its next offer before the others have taken this one.
  Offer offers[2][MOST_THREADS];
  Touch last_read[SHARED_BYTES / 4], last_write[SHARED_BYTES / 4];
};

Cta ctas[MOST_CTAS];
alignas(1024) char shared[MOST_CTAS][SHARED_BYTES];
unsigned rank, threads, shared_bytes;
uint64_t cluster_phase;  // counts clusters and their barriers
jmp_buf scheduler;
std::vector<Region> regions;
std::string fault;
void (*entry)(const char*);
const char* parameters;

Fiber& current() { return ctas[rank].fibers[threadIdx.x]; }

Clock& warp_clock() { return ctas[rank].clocks[threadIdx.x / 32]; }
unsigned& warp_arrivals() { return warp_clock()[32 * rank + threadIdx.x / 32]; }
void forget_barriers();

void yield(State state) {
  current().state = state;
  if (!_setjmp(current().place)) _longjmp(scheduler, 1);
}

void fail(const std::string& what) {
  fault = what + " in thread " + std::to_string(threadIdx.x) + " of block " + std::to_string(blockIdx.x);
  yield(State::Done);
}

void run_thread() {
  for (;; yield(State::Done)) entry(parameters);
}

// Only a start makes system calls, so a fiber is kept from block to block unless it was stopped midway.
void resume() {
  static ucontext_t context;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = current();
  if (std::exchange(fiber.started, true)) _longjmp(fiber.place, 1);
  if (!fiber.stack) fiber.stack.reset(new char[STACK_BYTES]);
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = STACK_BYTES};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
}

// XLA's threads, which call here too, flush them.
struct KeepSubnormals {
  fenv_t before;
  KeepSubnormals() { fegetenv(&before), fesetenv(FE_DFL_ENV); }
  ~KeepSubnormals() { fesetenv(&before); }
};

bool all_are(std::span<Fiber> fibers, State state) {
  return std::ranges::all_of(fibers, [&](const Fiber& fiber) { return fiber.state == state; });
}

// Lets them go on if they all wait at this barrier.
bool release(std::span<Fiber> fibers, State barrier) {
  if (!all_are(fibers, barrier)) return false;
  for (Fiber& fiber : fibers) fiber.state = State::Ready;
  return true;
}

std::span<Fiber> fibers_of(Cta& cta) { return {cta.fibers, threads}; }

// Forwards, backwards or shuffled, by the seed.
std::vector<unsigned> arranged(unsigned count, unsigned seed) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (seed % 3 == 1) std::reverse(order.begin(), order.end());
  if (seed % 3 == 2) std::shuffle(order.begin(), order.end(), std::minstd_rand(seed));
  return order;
}

bool can_run(Fiber& fiber) {
  if (fiber.state == State::Polling && fiber.polled()) fiber.state = State::Ready;
  return fiber.state == State::Ready;
}

// Until its threads end, or wait for another CTA. Returns whether any ran.
bool run_cta(unsigned seed) {
  Cta& cta = ctas[rank];
  auto warps = arranged(threads / 32, seed), lanes = arranged(32, seed);
  unsigned resumed = 0;
  for (unsigned before = -1; std::exchange(before, resumed) != resumed;) {
    for (unsigned warp : warps) {
      do {
        for (unsigned lane : lanes) {
          threadIdx.x = 32 * warp + lane;
          if (can_run(current())) resume(), resumed++;
          if (!fault.empty()) return false;
        }
      } while (release(fibers_of(cta).subspan(32 * warp, 32), State::AtWarpBarrier));
    }
    cta.block_barriers += release(fibers_of(cta), State::AtBlockBarrier);
  }
  cta.ended = all_are(fibers_of(cta), State::Done);
  return resumed;
}

// Threads that have ended do not hold it up.
bool release_cluster(std::span<Cta> cluster) {
  std::vector<Fiber*> waiting;
  for (Cta& cta : cluster) {
    for (Fiber& fiber : fibers_of(cta)) {
      if (fiber.state != State::Done && fiber.state != State::AtClusterBarrier) return false;
      if (fiber.state != State::Done) waiting.push_back(&fiber);
    }
  }
  for (Fiber* fiber : waiting) fiber->state = State::Ready;
  return !waiting.empty();
}

void run_cluster(unsigned first_block, unsigned size, unsigned seed) {
  std::span cluster(ctas, size);
  forget_barriers();
  for (Cta& cta : cluster) {
    cta.ended = false;
    for (Fiber& f : fibers_of(cta)) {
      f.state = State::Ready, f.waited = f.shuffles = f.warp_barriers = 0;
      for (auto& queue : f.queues) queue.clear();
    }
    std::fill_n(cta.clocks, threads / 32, Clock{});
    std::memset(shared[&cta - ctas], 0xff, shared_bytes);  // NaN
  }
  do {
    cluster_phase++;
    for (bool ran = true; std::exchange(ran, false);) {
      for (unsigned next : arranged(size, seed)) {
        rank = next, blockIdx.x = first_block + rank;
        ran |= run_cta(seed + rank);
        if (!fault.empty()) return;
      }
    }
  } while (release_cluster(cluster));
  if (!std::ranges::all_of(cluster, &Cta::ended)) fault = "a barrier or shuffle that only some threads reach";
}

}  // namespace

void cluster_barrier() { yield(State::AtClusterBarrier); }
void block_barrier() { yield(State::AtBlockBarrier); }
void warp_barrier() { yield(State::AtWarpBarrier), current().warp_barriers++; }
void note_wait() { current().waited = true; }
void* dynamic_shared() { return shared[rank]; }
unsigned cluster_rank() { return rank; }

void* shared_of(const void* address, unsigned other) {
  return shared[other] + (static_cast<const char*>(address) - shared[rank]);
}

const Offer* exchange(const unsigned* words, int count) {
  Offer* set = ctas[rank].offers[current().shuffles++ % 2];
  std::copy_n(words, count, set[threadIdx.x]);
  yield(State::AtWarpBarrier);  // a shuffle orders no memory
  return set + threadIdx.x / 32 * 32;
}

void check_access(const void* address, unsigned size, bool writing) {
  if (!current().waited) fail("an access before the previous kernel has ended");
  check_address(address, size, writing);
}

void check_address(const void* address, unsigned size, bool writing) {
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
  size_t place = static_cast<const char*>(address) - shared[0], offset = place % SHARED_BYTES;
  if (offset % size || place >= sizeof shared || offset + size > shared_bytes) {
    fail("a misaligned or stray shared access");
  }
  Cta& owner = ctas[place / SHARED_BYTES];
  if (owner.ended) fail("an access to the shared memory of a block that has ended");
  Touch now = {cluster_phase,           rank,           ctas[rank].block_barriers, threadIdx.x,
               current().warp_barriers, warp_arrivals()};
  auto races = [&](Touch other) {
    if (other.cluster_phase != now.cluster_phase) return false;
    if (warp_clock()[32 * other.rank + other.thread / 32] > other.arrivals) return false;
    if (other.rank != now.rank) return true;
    bool ordered = other.thread / 32 == now.thread / 32 && other.warp_barriers != now.warp_barriers;
    return other.block_barriers == now.block_barriers && other.thread != now.thread && !ordered;
  };
  for (size_t word = offset / 4; word < (offset + size) / 4; word++) {
    if (races(owner.last_write[word]) || (writing && races(owner.last_read[word]))) {
      fail("a race in shared memory");
    }
    (writing ? owner.last_write : owner.last_read)[word] = now;
  }
}

#include "asynchronous.hpp"

// Returns what went wrong, or an empty string.
extern "C" const char* run_grid(void (*kernel)(const char*), const char* packed, unsigned blocks,
                                unsigned block_threads, unsigned block_bytes, unsigned cluster,
                                const Region* buffers, unsigned count, unsigned seed) {
  if (block_threads % 32 || block_threads > MOST_THREADS) return "a block that is not 1 to 32 whole warps";
  if (cluster > MOST_CTAS) return "a cluster of more than 8 blocks";
  KeepSubnormals keep;
  entry = kernel, parameters = packed, gridDim.x = blocks, threads = block_threads,
  shared_bytes = block_bytes;
  regions.assign(buffers, buffers + count);
  if (!std::exchange(fault, "").empty()) {
    for (Cta& cta : ctas) {
      for (Fiber& fiber : cta.fibers) fiber.started = false;
    }
  }
  for (unsigned index : arranged(blocks / cluster, seed)) {
    run_cluster(index * cluster, cluster, seed + index);
    if (!fault.empty()) break;
  }
  return fault.c_str();
}
