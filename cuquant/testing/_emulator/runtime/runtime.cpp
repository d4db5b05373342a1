// Runs a grid on the CPU, one cluster at a time.
//
// A CTA runs as far as it can before the next one starts, and so does a warp, and a lane. That is the
// schedule under which a missing barrier does the most harm.
#undef _FORTIFY_SOURCE  // which refuses a jump to another stack
#define EMULATOR_RUNTIME
#include <fenv.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#include "barriers.hpp"
#include "formats.hpp"
#include "instrumentation.hpp"
#include "signals.hpp"

namespace emulator {

// Forwards, backwards or scattered, by the seed.
Word arranged(Word i, Word count, unsigned seed) {
  constexpr Word PRIME = (1ull << 32) + 15;  // which divides no count
  return seed % 3 == 0 ? i : seed % 3 == 1 ? count - 1 - i : (i * (PRIME % count) + seed) % count;
}

bool is_over() { return launch->fault.kind || launch->stop; }

bool can_run(unsigned next) {
  thread = next;
  if (current().state == State::Polling && extension.has_stopped_polling()) current().state = State::Ready;
  return current().state == State::Ready;
}

// Returns whether any of its lanes ran, or may now.
bool run_warp(unsigned warp, unsigned seed) {
  for (bool ran = false;; ran = true) {
    slice_ended = false;
    for (unsigned i = 0; i < 32 && !is_over(); i++) {
      unsigned next = 32 * warp + arranged(i, 32, seed);
      if (next < threads && can_run(next)) resume(next), ran = true;
    }
    bool released = !is_over() && (release_lanes(warp, false) || release_lanes(warp, true));
    if (!released || slice_ended) return ran || released;
  }
}

// Until its threads end, or wait for another CTA. Returns whether any ran.
bool run_cta(unsigned seed) {
  unsigned warps = (threads + 31) / 32, rounds = 0;
  for (bool ran = true; ran && !is_over(); rounds += ran) {
    ran = false;
    for (unsigned i = 0; i < warps; i++) ran |= run_warp(arranged(i, warps, seed), seed);
    ran |= !is_over() && release_block();
  }
  ctas[rank].ended = true;
  for (unsigned i = 0; i < threads; i++) ctas[rank].ended &= ctas[rank].fibers[i].state == State::Done;
  return rounds;
}

void begin_cluster() {
  if (extension.begin_cluster) extension.begin_cluster();
  first_phase = cluster_phase + 1;
  for (rank = 0; rank < launch->cluster; rank++) {
    ctas[rank].ended = false, ctas[rank].synced_at = 0;
    for (unsigned i = 0; i < threads; i++) {
      Fiber& fiber = ctas[rank].fibers[i];
      fiber.state = State::Ready, fiber.index = index_in(blockDim, i), fiber.synced_at = fiber.met_at = 0;
      fiber.synced = fiber.barrier.count = fiber.last_write.count = ctas[rank].warps[i / 32].barriers = 0;
    }
  }
  for (Size i = 0; i < space_count; i++) memset(spaces[i].start, 0xff, spaces[i].size);  // NaN
}

void run_cluster(Word first_block, unsigned seed) {
  auto enter = [&](unsigned next) { rank = next, blockIdx = index_in(gridDim, first_block + rank); };
  begin_cluster();
  begin_ordering(first_block);
  do {
    cluster_phase++;
    for (bool ran = true; ran;) {
      ran = false;
      for (unsigned i = 0; i < launch->cluster && !is_over(); i++) {
        enter(arranged(i, launch->cluster, seed));
        ran |= run_cta(seed + rank);
      }
    }
  } while (!is_over() && release_cluster());
  for (unsigned i = 0; i < launch->cluster * threads && !is_over(); i++) {
    if (ctas[i / threads].fibers[i % threads].state != State::Done)
      enter(i / threads), accuse(i % threads, DIVERGENT);
  }
  if (unwritten_read.kind && launch->fault.kind != RACE) launch->fault = unwritten_read;
  end_visits();
}

// Whatever the calling thread had set. XLA's flush subnormals.
struct FloatMode {
  fenv_t before;

  FloatMode(bool flushes) {
    fegetenv(&before), fesetenv(FE_DFL_ENV);
#if __x86_64__
    if (flushes) __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif __aarch64__
    if (flushes) __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
  }

  ~FloatMode() { fesetenv(&before); }
};

extern "C" EMULATOR_API void run_grid(Launch* given) {
  FloatMode mode(given->flushes);
  CrashHandlers handlers;
  runner = pthread_self();
  running = given;
  launch = given, gridDim = launch->grid, blockDim = launch->block;
  threads = blockDim.x * blockDim.y * blockDim.z;
  begin_checks();
  if (!arrange_shared_memory()) launch->fault.kind = "no memory for the checks of shared memory";
  if (launch->dynamic_shared && !arrange_pages()) launch->fault.kind = "no memory for the checks of races";
  Word clusters = Word(gridDim.x) * gridDim.y * gridDim.z / launch->cluster;
  for (Word i = 0; i < clusters && !is_over(); i++) {
    Word index = arranged(i, clusters, launch->seed);
    run_cluster(index * launch->cluster, launch->seed + index);
  }
  for (unsigned i = 0; is_over() && i < launch->cluster * threads; i++)
    ctas[i / threads].fibers[i % threads].started = false;
  free_pages();
  fflush(stdout);
  running = nullptr;
}

}  // namespace emulator
