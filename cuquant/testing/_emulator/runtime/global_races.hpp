// Finds races in global memory, whether or not this order of the threads gives the right result.
//
// Memory is divided into pages, and a page that is touched into grains as large as its smallest access. So
// the records grow with the arrays, and not with the grid or the time.
#pragma once
#include "memory.hpp"
#include "ordering.hpp"

namespace emulator {

constexpr char GLOBAL_RACE[] = "a race in global memory";
constexpr Size PAGE_BYTES = 1024, LARGEST_GRAIN = 16;

// The farther it is from this thread, the fewer barriers can order it.
int distance_to(const Visit& visit) {
  return is_past(visit) ? 0 : visit.block != block_number ? 3 : visit.thread / 32 != thread / 32 ? 2 : 1;
}

// The last write of a grain, and two of its reads or atomics, from threads as far apart as can be.
struct History {
  Visit write, last, earlier;

  void add(const Visit& visit) {
    if (last.block && distance_to(last) >= distance_to(earlier)) earlier = last;
    last = visit;
  }
};

struct Page {
  History* histories;
  Size grain;
  unsigned block;      // the last to touch it
  Page* next_touched;  // by that block

  // Each new grain inherits the history of the one that it was part of.
  void divide(Size finer) {
    auto divided = static_cast<History*>(calloc(PAGE_BYTES / finer, sizeof(History)));
    if (!divided) fail("no memory for the checks of global memory");
    for (Size i = 0; histories && i < PAGE_BYTES / finer; i++) divided[i] = histories[i * finer / grain];
    free(histories);
    histories = divided, grain = finer;
  }
};

// The pages of all regions, end to end.
Page *pages, *touched_pages;
Size page_count;

Size pages_in(const Region& region) { return region.size / PAGE_BYTES + 1; }

bool arrange_pages() {
  page_count = 0;
  for (Size i = 0; i < launch->region_count; i++) page_count += pages_in(launch->regions[i]);
  return (pages = static_cast<Page*>(calloc(page_count, sizeof(Page))));
}

void free_pages() {
  for (Size i = 0; pages && i < page_count; i++) free(pages[i].histories);
  free(pages);
  pages = touched_pages = nullptr, global_flags = {};
}

// Writes what the block has released into its visits, so that nothing else need be kept of it.
void end_visits() {
  for (Page* page = touched_pages; page && device_fences.used; page = page->next_touched) {
    for (History* history = page->histories; history < page->histories + PAGE_BYTES / page->grain;
         history++) {
      auto settle = [](Visit& visit) {
        if (visit.block == block_number && device_fences.has_released(visit)) visit.released = true;
      };
      settle(history->write), settle(history->last), settle(history->earlier);
    }
  }
  touched_pages = nullptr;
}

// A CAS loop begins with a plain read, and `if (v > *top) atomicMax(top, v)` only saves an atomic.
bool is_preview(const Visit& read, const Visit& atomic) {
  bool stands_before = read.caller_site == atomic.caller_site && read.own_site < atomic.own_site;
  return read.use == Use::Read &&
         (atomic.use == Use::CompareAndSwap || (atomic.use == Use::Monotonic && stands_before));
}

bool conflict(const Visit& a, const Visit& b) {
  if (a.use == Use::Read && b.use == Use::Read) return false;
  Scope needed = a.block == b.block ? Scope::Block : Scope::Device;
  if (a.scope >= needed && b.scope >= needed) return a.use == Use::Write && b.use == Use::Write;
  return !is_preview(a, b) && !is_preview(b, a);
}

Fault race_with(const Visit& other, const void* address) {
  Fault fault = fault_here(GLOBAL_RACE, address);
  auto entry = reinterpret_cast<const char*>(launch->entry);
  fault.other_site = {entry + other.own_site, entry + other.caller_site};
  fault.other_block = index_in(gridDim, other.block - 1);
  fault.other_thread = index_in(blockDim, other.thread);
  return fault;
}

// Adds the visit, and gives one that it races with, or else an empty one.
Visit record(History& history, const Visit& now) {
  auto races = [&](const Visit& other) {
    if (!other.block || !conflict(other, now)) return false;
    if (!is_past(other)) return true;
    launch->trusts_order |= rests_on_order(other);
    return false;
  };
  // The last to count itself may reset the counter: the atomics of one word have an order.
  bool resets = now.use == Use::Write && history.last.block == now.block &&
                history.last.thread == now.thread && history.last.use == Use::Atomic;
  Visit rival = {};
  if (races(history.earlier) && !(resets && history.earlier.is_strong())) rival = history.earlier;
  if (races(history.last)) rival = history.last;
  if (races(history.write)) rival = history.write;

  if (now.use != Use::Write) return history.add(now), rival;
  if (resets) history.last = history.earlier = {};
  if (races(history.write)) {
    // Both write one value, or the launch is about to end. Like a read, the other races with any change.
    history.write.use = Use::Read, history.write.scope = Scope::Thread;
    history.add(history.write);
  }
  history.write = now;
  return rival;
}

struct Place {
  const Region* region;
  Page* first_page;  // of the region
  Size offset;
};

// Of a byte that is known to be in a region.
Place place_of(const char* address) {
  const Region* region = launch->regions;
  Page* first_page = pages;
  for (; Size(address - region->start) >= region->size; region++) first_page += pages_in(*region);
  return {region, first_page, Size(address - region->start)};
}

// Of a byte that has just been read.
bool is_changed(const char* address) {
  auto [region, first_page, offset] = place_of(address);
  const Page& page = first_page[offset / PAGE_BYTES];
  return page.histories && page.histories[offset % PAGE_BYTES / page.grain].write.block;
}

// What is read-only has no races.
Visit visit_global(const char* address, Size size, const Visit& now) {
  auto [region, first_page, start] = place_of(address);
  Size end = start + size;
  Visit rival = {};
  if (!(region->rights[start] & WRITABLE)) return rival;

  Size grain = Size(1) << __builtin_ctzl(start | size | LARGEST_GRAIN);
  for (Size offset = start; offset < end;) {
    Page& page = first_page[offset / PAGE_BYTES];
    if (!page.histories || grain < page.grain) page.divide(grain);
    if (page.block != block_number) {
      page.block = block_number, page.next_touched = touched_pages;
      touched_pages = &page;
    }
    Visit found = record(page.histories[offset % PAGE_BYTES / page.grain], now);
    if (found.block) rival = found;
    offset += page.grain;
  }
  return rival;
}

}  // namespace emulator
