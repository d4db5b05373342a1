// How threads wait for one another, and when they may go on. As on a GPU, none waits for one that has ended.
#pragma once
#include "fibers.hpp"

namespace emulator {

constexpr char DIVERGENT[] = "a barrier or shuffle that only some threads reach";

unsigned lane() { return thread % 32; }
void cluster_barrier() { yield(State::AtCluster); }

unsigned block_barrier(bool vote) {
  current().vote = vote, current().site = __builtin_return_address(0);
  if (launch->dynamic_shared) trace(current().barrier);
  yield(State::AtBlock);
  return ctas[rank].votes;
}

// Every lane offers words, and sees the offers of those that came.
const Offer* meet(Meeting meeting, unsigned mask, const void* words = nullptr, Size bytes = 0) {
  if (!(mask >> lane() & 1)) fail("a mask that lacks the thread's own lane");
  current().meeting = meeting, current().mask = mask;
  if (bytes) memcpy(current().offer, words, bytes);
  yield(State::AtWarp);
  return current_warp().offers;
}

Word offered(unsigned lane) {
  Word word = ~0ull;
  if (current().mask >> lane & 1) memcpy(&word, current_warp().offers[lane], sizeof word);
  return word;
}

void warp_barrier(unsigned mask) { meet(Meeting::Barrier, mask); }

Word shuffle(unsigned mask, Word value, unsigned source) {
  meet(Meeting::Exchange, mask, &value, sizeof value);
  if (current().mask >> source & 1 || !launch->dynamic_shared) return offered(source);
  note_garbage("a result that depends on a shuffle from a lane that takes no part", 4);
  return garbage;
}

Lanes gather(unsigned mask, Word value) {
  meet(Meeting::Exchange, mask, &value, sizeof value);
  Lanes lanes = {{}, current().mask};
  for (int i = 0; i < 32; i++) lanes.values[i] = offered(i);
  return lanes;
}

unsigned ballot(unsigned mask, bool vote) {
  Lanes lanes = gather(mask, vote);
  unsigned votes = 0;
  for (int i = 0; i < 32; i++) votes |= unsigned(lanes.values[i] == 1) << i;
  return votes;
}

unsigned converged_lanes() {
  current().site = __builtin_return_address(0);
  meet(Meeting::Convergence, ~0u);
  return current().mask;
}

// Has a waiting thread report it, with its own path.
void accuse(unsigned waiting, const char* kind, const Fiber* other = nullptr,
            const void* other_site = nullptr) {
  blame = kind;
  resume(waiting);
  blame = nullptr;
  if (other) launch->fault.other_thread = other->index, launch->fault.other_site = {other_site};
}

// Lets one group of lanes go on, if it is complete. Lanes converge only when no other group is.
bool release_lanes(unsigned warp, bool converging) {
  Fiber* lanes = ctas[rank].fibers + 32 * warp;
  unsigned count = threads - 32 * warp < 32 ? threads - 32 * warp : 32, live = 0, left = 0;
  for (unsigned i = 0; i < count; i++) {
    live |= unsigned(lanes[i].state != State::Done) << i;
    left |=
        unsigned(lanes[i].state == State::AtWarp && converging == (lanes[i].meeting == Meeting::Convergence))
        << i;
  }
  for (unsigned group = 0; (left &= ~group);) {
    Fiber& first = lanes[__builtin_ctz(left)];
    unsigned mask = first.mask;
    group = 0;
    for (unsigned i = 0; i < count; i++) {
      bool alike = lanes[i].meeting == first.meeting &&
                   (converging ? lanes[i].site == first.site : lanes[i].mask == mask);
      group |= unsigned(left >> i & 1 && alike) << i;
    }
    if (!converging && group != (mask & live)) continue;
    Warp& own = ctas[rank].warps[warp];
    bool orders = first.meeting == Meeting::Barrier;
    own.barriers += orders, ticks++;
    for (unsigned i = 0; i < count; i++) {
      if (orders && mask >> i & 1) lanes[i].synced = own.barriers, lanes[i].synced_at = ticks;
      if (!(group >> i & 1)) continue;
      lanes[i].state = State::Ready, lanes[i].mask = group, lanes[i].met_at = ticks;
      memcpy(own.offers[i], lanes[i].offer, sizeof(Offer));
    }
    return true;
  }
  return false;
}

// A thread may return before a barrier. One that goes round it, and on to store something, has diverged.
bool has_skipped(const Fiber& ended, const Path& barrier) {
  return is_before(ended.barrier, barrier) && is_before(barrier, ended.last_write);
}

bool release_block() {
  Cta& cta = ctas[rank];
  Fiber* first = nullptr;
  for (Fiber* fiber = cta.fibers; fiber < cta.fibers + threads; fiber++) {
    if (fiber->state != State::Done && fiber->state != State::AtBlock) return false;
    if (fiber->state == State::AtBlock && !first) first = fiber;
  }
  if (!first) return false;
  cta.votes = 0, cta.barriers++, cta.synced_at = ++ticks;
  for (Fiber* fiber = cta.fibers; fiber < cta.fibers + threads; fiber++) {
    bool ended = fiber->state == State::Done;
    if (ended ? has_skipped(*fiber, first->barrier) : fiber->site != first->site) {
      return accuse(first - cta.fibers, DIVERGENT, fiber, ended ? nullptr : fiber->site), false;
    }
    if (!ended) fiber->state = State::Ready, cta.votes += fiber->vote;
  }
  return true;
}

bool release_cluster() {
  unsigned waiting = 0;
  for (int releasing = 0; releasing < 2; releasing++) {
    for (unsigned i = 0; i < launch->cluster * threads; i++) {
      State& state = ctas[i / threads].fibers[i % threads].state;
      if (state == State::Done) continue;
      if (state != State::AtCluster) return false;
      if (releasing) state = State::Ready, waiting++;
    }
  }
  return waiting;
}

}  // namespace emulator
