// What a compiler's sanitizers call, in place of their own libraries. So an unchanged source reports every
// access, every misaligned pointer and every basic block.
#pragma once
#include "memory.hpp"

#define CALLER \
  emulator::Site { __builtin_return_address(0), __builtin_return_address(1) }

namespace emulator {

constexpr int SLICE = 1 << 14;        // basic blocks, after which a thread that spins lets the others run
constexpr long SHARED_GAP = 1 << 15;  // within which an address counts as meant for shared memory

bool in_atomic, slice_ended;
int blocks_left = SLICE;

// A read of what nothing wrote is most often a race, with a write that is yet to come. So it waits for that,
// for so many slices: what was read may be a loop's bound.
Fault unwritten_read;
int patience;

// Threads may all write the same value. A write is announced before it is made, so this waits to see it.
struct {
  Fault race;
  const void* address;
  Size size;
  char before[16];
} second_write;

void settle_write() {
  if (!second_write.address) return;
  bool differs = memcmp(second_write.address, second_write.before, second_write.size);
  second_write.address = nullptr;
  if (differs) fail(second_write.race);
}

// A struct's padding need not have been written.
bool is_written(Cells grains, bool all) {
  for (Cell& cell : grains) {
    if ((cell.write.cluster_phase >= first_phase) != all) return !all;
  }
  return all;
}

bool is_index(const void* address) {
  auto within = [&](const void* index) { return Size(address) - Size(index) < sizeof(uint3); };
  return within(&threadIdx) || within(&blockIdx) || within(&blockDim) || within(&gridDim);
}

// Only its callers' locals are in reach of a thread, and not their return addresses.
void check_local(const char* address, Size size, bool writing) {
  auto frame = static_cast<const char* const*>(__builtin_frame_address(0));
  const char* bottom = reinterpret_cast<const char*>(frame);
  for (; is_on_stack(frame); frame = reinterpret_cast<const char* const*>(*frame)) {
    const char* top = reinterpret_cast<const char*>(frame);
    if (address + size <= top && address >= bottom) return;
    bottom = top + 2 * sizeof(void*);
  }
  fail(writing ? "a write outside a local array" : "a read outside a local array");
}

void check(const void* address, Size size, Use use, Site site, bool whole = true) {
  if (!in_fiber || in_atomic || !size) return;
  bool writing = use != Use::Read;
  if (writing) settle_write();
  if (is_on_stack(address)) return check_local(static_cast<const char*>(address), size, writing);
  if (!writing && is_index(address)) return;
  if (writing) trace(current().last_write);
  const Space* space = space_near(address, SHARED_GAP);
  if (!space) return check_global(address, size, writing);
  if (space->is_guard) return;

  Cells grains = cells_of(space, address, size, writing);
  if (use != Use::Write && !unwritten_read.kind && !is_written(grains, whole)) {
    unwritten_read = fault_here("a read of shared memory that nothing wrote");
    patience = 256;
  }
  if (const Touch* other = touch(grains, touch_now(use, site))) {
    if (size > sizeof second_write.before) fail(race_with(*other));
    second_write = {race_with(*other), address, size};
    memcpy(second_write.before, address, size);
  }
}

void check(const void* address, Size size, Use use) { check(address, size, use, CALLER, false); }

void begin_atomic(const void* address, Size size, Use use) {
  if (Size(address) % size) fail(fault_here("a misaligned access", address));
  check(address, size, use, CALLER);
  in_atomic = true;
}

void end_atomic() { in_atomic = false; }

void enter_basic_block() {
  if (!in_fiber) return;
  if (static_cast<char*>(__builtin_frame_address(0)) < current().stack + STACK_BYTES / 2)
    fail("a stack overflow");
  if (in_atomic || --blocks_left > 0) return;
  blocks_left = SLICE, slice_ended = true;
  if (unwritten_read.kind && --patience < 0) fail(unwritten_read);
  yield(State::Ready);
}

}  // namespace emulator

#define CALLBACK extern "C" EMULATOR_API void
#define ACCESS(name, size, use) \
  CALLBACK name(const void* address) { emulator::check(address, size, emulator::Use::use, CALLER); }
#define ACCESSES(size)                  \
  ACCESS(__tsan_read##size, size, Read) \
  ACCESS(__tsan_write##size, size, Write)

ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)

CALLBACK __tsan_read_range(const void* address, emulator::Size size) {
  emulator::check(address, size, emulator::Use::Read, CALLER, false);
}

CALLBACK __tsan_write_range(const void* address, emulator::Size size) {
  emulator::check(address, size, emulator::Use::Write, CALLER);
}

CALLBACK __tsan_init() {}
CALLBACK __tsan_vptr_update(void*, void*) {}
CALLBACK __sanitizer_cov_trace_pc() { emulator::enter_basic_block(); }

CALLBACK __ubsan_handle_type_mismatch_v1(void*, const void* address) {
  emulator::fail(emulator::fault_here("a misaligned access", address));
}

// These would end the process.
CALLBACK __ubsan_handle_divrem_overflow() { emulator::fail("an integer division by zero"); }
CALLBACK __ubsan_handle_missing_return() { emulator::fail("a function that ends with no value"); }
CALLBACK __ubsan_handle_builtin_unreachable() { emulator::fail("code that was marked unreachable"); }
CALLBACK __wrap___stack_chk_fail() { emulator::fail("a write outside a local array"); }
