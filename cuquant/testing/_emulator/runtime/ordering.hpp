// Whether one access to global memory must come before another, by barriers or by fences.
//
// An access is *strong* if it is atomic or volatile. A thread *releases* what it has done with a fence and
// then a strong write, and a block *acquires* that with a strong read of the same word.
#pragma once
#include "flags.hpp"

namespace emulator {

// One access. It is small, since each word of the arrays keeps three.
struct Visit {
  int own_site, caller_site;  // from the kernel's entry
  unsigned block;             // counted from 1, so that an empty visit has none
  unsigned tick;
  Use use;
  Scope scope;
  unsigned short thread : 15;
  unsigned short released : 1;  // to other blocks. It is final when its block ends

  bool is_strong() const { return scope != Scope::Thread; }
};

// The ticks before which a fence covers the accesses of a thread, of its warp and of its block.
struct Cover {
  unsigned own, warp, block;
};

// The fences of one scope in the running block.
struct Fences {
  Cover unreleased[MOST_THREADS];
  unsigned short waiting[MOST_THREADS];  // the threads that have fenced since the last release
  unsigned waiting_count;
  unsigned by_thread[MOST_THREADS], by_warp[MOST_THREADS / 32], by_block;  // what is released
  bool used;

  void add() {
    if (!unreleased[thread].own) waiting[waiting_count++] = thread;
    unreleased[thread] = {++ticks, current().synced_at, ctas[0].synced_at};
    used = true;
  }

  // For every thread, since it is common for all to fence and for one to signal.
  void release() {
    for (; waiting_count; waiting_count--) {
      unsigned fenced = waiting[waiting_count - 1];
      Cover cover = unreleased[fenced];
      unreleased[fenced] = {};
      by_thread[fenced] = cover.own;
      if (cover.warp > by_warp[fenced / 32]) by_warp[fenced / 32] = cover.warp;
      if (cover.block > by_block) by_block = cover.block;
    }
  }

  bool has_released(const Visit& visit) const {
    return visit.tick < by_thread[visit.thread] || visit.tick < by_warp[visit.thread / 32] ||
           visit.tick < by_block;
  }
} block_fences, device_fences;

unsigned block_number;  // of the running block, as in a visit
// What it has heard: by its last strong read, by all of them, and by those that count as atomicAdd does.
News heard, acquired, counted;

void fence(Scope scope) {
  block_fences.add();
  if (scope == Scope::Device) device_fences.add();
}

void begin_ordering(Word block) {
  block_number = block + 1, acquired = counted = {}, shared_flags = {};
  if (block_fences.used) block_fences = device_fences = {};
}

// A strong read hears the news in its word. A strong write passes that on, and its block's own after a fence.
void exchange_news(Flags& flags, const void* address, Size size, Use use) {
  if (use != Use::Write) acquired.add(heard = flags.read(address, size));
  if (use == Use::Read) return;
  flags.write(address, size, acquired);
  if (block_fences.used) flags.write(address, size, {block_number, block_number, ++ticks});
}

// Whether a visit that is past may be so only because its block ran first. A wait for such a block ends at
// once, even if its condition is wrong. A count has no such doubt, since some block gets each number.
bool rests_on_order(const Visit& visit) {
  return visit.block != block_number && (counted.has_gaps || !counted.covers(visit.block, visit.tick));
}

Visit visit_now(Use use, Scope scope, Site site) {
  bool signals = scope != Scope::Thread && use != Use::Read;
  if (signals) block_fences.release(), device_fences.release();
  auto from_entry = [](const void* address) { return int(Size(address) - Size(launch->entry)); };
  return {from_entry(site.own),
          from_entry(site.caller),
          block_number,
          ticks,
          use,
          scope,
          static_cast<unsigned short>(thread),
          signals && device_fences.by_thread[thread]};
}

// Whether it must come before what this thread does now.
bool is_past(const Visit& visit) {
  if (!visit.block) return true;
  bool is_acquired = acquired.covers(visit.block, visit.tick);
  if (visit.block != block_number) return visit.released && is_acquired;
  if (visit.thread == thread || visit.tick < ctas[0].synced_at) return true;
  if (visit.thread / 32 == thread / 32) {
    const Fiber &ours = current(), &theirs = ctas[0].fibers[visit.thread];
    if (visit.tick < ours.synced_at && visit.tick < theirs.synced_at) return true;
    // A shuffle orders no memory. But a warp that reduces what it has read may then overwrite that.
    if (visit.use == Use::Read && visit.tick < ours.met_at && visit.tick < theirs.met_at) return true;
  }
  return is_acquired && (visit.released || block_fences.has_released(visit));
}

}  // namespace emulator
