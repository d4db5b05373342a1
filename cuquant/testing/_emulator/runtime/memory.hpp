// Checks accesses: to global memory against each byte's rights, and to shared memory for races.
#pragma once
#include "fibers.hpp"

namespace emulator {

constexpr char RACE[] = "a race in shared memory";
constexpr Size SHARED_BYTES = 256 << 10;

void check_global(const void* address, Size size, bool writing) {
  for (const char* byte = static_cast<const char*>(address); size; byte++, size--) {
    unsigned char known = 0;
    for (const Region* region = launch->regions; region < launch->regions + launch->region_count; region++) {
      if (Size(byte - region->start) >= region->size) continue;
      unsigned char& rights = region->rights[byte - region->start];
      known |= rights;
      if (writing && rights & WRITABLE) rights |= READABLE;
    }
    if (known & (writing ? WRITABLE : READABLE)) continue;
    const char* within = writing ? "a write to a read-only array" : "a read of an output that nothing wrote";
    const char* outside = writing ? "a write outside the arrays" : "a read outside the arrays";
    fail(fault_here(known ? within : outside, byte));
  }
}

// What is known of a grain of shared memory. Two of its readers or atomics are kept, so that one of them is
// always another thread's.
struct Cell {
  Touch write, others[2];
};

// The dynamic shared memory of a block, or a __shared__ variable.
struct Space {
  char* start;
  Size size, first_cell;
  unsigned rank;
  bool is_guard, is_used;
};

alignas(1024) char own_shared[MOST_CTAS][SHARED_BYTES];
Space* spaces;
Cell* cells;
Size space_count, cell_count, grain;

// Cells outlive a launch, and their phases tell that they are stale.
bool arrange_shared_memory() {
  space_count = launch->cluster + launch->variable_count, grain = launch->dynamic_shared ? 1 : 4;
  spaces = static_cast<Space*>(realloc(spaces, space_count * sizeof(Space)));
  Size needed = 0;
  for (unsigned i = 0; spaces && i < space_count; needed += spaces[i++].size / grain + 1) {
    if (i < launch->cluster) {
      spaces[i] = {launch->dynamic_shared ? launch->dynamic_shared() : own_shared[i], launch->shared_bytes,
                   needed, i};
    } else {
      SharedVariable variable = launch->variables[i - launch->cluster];
      spaces[i] = {spaces->start + variable.offset, variable.size, needed, 0, variable.is_guard};
    }
  }
  if (needed > cell_count) {
    free(cells);
    cells = static_cast<Cell*>(calloc(needed, sizeof(Cell)));
    cell_count = cells ? needed : 0;
  }
  return spaces && cells;
}

// The nearest, if the address is within `reach` of one.
Space* space_near(const void* address, long reach = 0) {
  Space* near = nullptr;
  for (Space* space = spaces; space < spaces + space_count; space++) {
    Size offset = static_cast<const char*>(address) - space->start;
    if (offset < space->size) return space;
    if (offset + reach < space->size + 2 * reach) near = space;
  }
  return near;
}

struct Cells {
  Cell *first, *last;

  Cell* begin() const { return first; }
  Cell* end() const { return last; }
};

Cells cells_of(const Space* space, const void* address, Size size, bool writing) {
  Size offset = space ? static_cast<const char*>(address) - space->start : 0;
  if (!space || offset >= space->size || size > space->size - offset) {
    fail(writing ? "a write outside shared memory" : "a read outside shared memory");
  }
  if (ctas[space->rank].ended) fail("an access to the shared memory of a block that has ended");
  return {cells + space->first_cell + offset / grain, cells + space->first_cell + (offset + size) / grain};
}

Touch touch_now(Use use, Site site) {
  unsigned stamp = extension.stamp ? extension.stamp() : 0;
  return {site,
          cluster_phase,
          ctas[rank].barriers,
          current_warp().barriers,
          stamp,
          static_cast<unsigned short>(thread),
          static_cast<unsigned char>(rank),
          use};
}

// Whether another thread's touch could as well come after this one's.
bool is_concurrent(const Touch& other) {
  if (other.cluster_phase != cluster_phase) return false;
  if (other.rank == rank) {
    if (other.block_barriers != ctas[rank].barriers || other.thread == thread) return false;
    unsigned theirs = ctas[rank].fibers[other.thread].synced, ours = current().synced;
    if (other.thread / 32 == thread / 32 && (theirs < ours ? theirs : ours) > other.warp_barriers)
      return false;
  }
  return !extension.is_ordered || !extension.is_ordered(other);
}

bool conflict(Use a, Use b) {
  return a == Use::Write || b == Use::Write ||
         (a != b && a != Use::CompareAndSwap && b != Use::CompareAndSwap);
}

Fault race_with(const Touch& other) {
  Fault fault = fault_here(RACE);
  fault.other_site = other.site, fault.other_thread = ctas[other.rank].fibers[other.thread].index;
  return fault;
}

// Finds a race even if this order of the threads gives the right result. One between two writes is returned,
// and not reported.
const Touch* touch(Cells grains, const Touch& now) {
  static Touch overwritten;
  const Touch* found = nullptr;
  for (Cell& cell : grains) {
    for (const Touch& other : cell.others) {
      if (conflict(other.use, now.use) && is_concurrent(other)) fail(race_with(other));
    }
    if (is_concurrent(cell.write)) {
      if (now.use != Use::Write) fail(race_with(cell.write));
      found = &(overwritten = cell.write);
    }
    if (now.use == Use::Write) {
      cell.write = now;
      continue;
    }
    auto& [last, earlier] = cell.others;
    // A warp's barrier would not order another warp's, so that is worth more than a neighbour's.
    if (last.thread != now.thread && (last.thread / 32 != now.thread / 32 || !is_concurrent(earlier)))
      earlier = last;
    last = now;
  }
  return found;
}

}  // namespace emulator
