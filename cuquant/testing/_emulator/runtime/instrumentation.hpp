// What a compiler's sanitizers call, in place of their own libraries. So an unchanged source reports every
// access, every misaligned pointer and every basic block.
#pragma once
#include "global_races.hpp"
#include "locals.hpp"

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

// A write that changes nothing is no race, so threads may all write one value. A write is announced before it
// is made, so this waits to see it.
struct {
  Fault race;
  const void* address;
  Size size;
  char before[256];
} racing_write;

// An index outside its array. This waits for the access, whose own fault would say more.
Fault bad_index;

Size static_shared_bytes;  // of the variables that the kernel has used, as a GPU leaves out the others

void begin_checks() {
  unwritten_read = bad_index = {}, racing_write.address = nullptr, in_atomic = false, blocks_left = SLICE;
  static_shared_bytes = ticks = garbage_bytes = 0;
  memset(&garbage, launch->garbage, sizeof garbage);
}

void suspect_write(const Fault& race, const void* address, Size size) {
  if (size > sizeof racing_write.before) fail(race);
  racing_write.race = race, racing_write.address = address, racing_write.size = size;
  memcpy(racing_write.before, address, size);
}

void settle_write() {
  if (!racing_write.address) return;
  bool differs = memcmp(racing_write.address, racing_write.before, racing_write.size);
  racing_write.address = nullptr;
  if (differs) fail(racing_write.race);
}

void settle() {
  if (bad_index.kind) fail(bad_index);
  settle_write();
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

void check_shared(Space& space, const void* address, Size size, Use use, Site site, bool whole) {
  if (&space != spaces && !space.is_used) {
    space.is_used = true, static_shared_bytes += space.size;
    if (static_shared_bytes > launch->static_shared_bytes) fail("more shared memory than a block may have");
  }
  Cells grains = cells_of(&space, address, size, use != Use::Read);
  if (use != Use::Write && !unwritten_read.kind && !is_written(grains, whole)) {
    unwritten_read = fault_here("a read of shared memory that nothing wrote");
    patience = 256;
  }
  if (const Touch* other = touch(grains, touch_now(use == Use::Monotonic ? Use::Atomic : use, site)))
    suspect_write(race_with(*other), address, size);
}

void check_for_global_race(const char* address, Size size, const Visit& now) {
  Visit rival = visit_global(address, size, now);
  if (!rival.block) return;
  if (now.use != Use::Write) fail(race_with(rival, address));
  suspect_write(race_with(rival, address), address, size);
}

void check(const void* pointer, Size size, Use use, Scope scope, Site site, bool whole = true) {
  if (!in_fiber || in_atomic || !size) return;
  auto address = static_cast<const char*>(pointer);
  bool writing = use != Use::Read;
  if (writing) settle_write();
  if (is_on_stack(address)) {
    if (use > Use::Write) fail("an atomic on a local variable");
    check_local(address, size, writing, site);
  } else if (writing || !is_index(address)) {
    if (writing) trace(current().last_write);
    Space* space = space_near(address, SHARED_GAP);
    Visit now = visit_now(use, scope, site);  // a word of shared memory can release and acquire too
    if (now.is_strong()) exchange_news(space ? shared_flags : global_flags, address, size, use);
    if (space) {
      if (!space->is_guard) check_shared(*space, address, size, use, site, whole);
    } else {
      check_global(address, size, writing);
      check_for_global_race(address, size, now);
    }
  }
  if (bad_index.kind) fail(bad_index);
}

void check(const void* address, Size size, Use use) {
  check(address, size, use, Scope::Thread, CALLER, false);
}

void check_launch_bounds(unsigned most_threads, unsigned, unsigned) {
  if (most_threads && threads > most_threads) fail("a block of more threads than __launch_bounds__ allows");
}

[[noreturn]] void fail_misaligned(const void* address) {
  const Space* space = space_near(address);
  bool is_skewed = space && Size(space->start) % LARGEST_GRAIN;
  fail(fault_here(
      is_skewed ? "a misaligned access to a __shared__ variable that lacks alignas" : "a misaligned access",
      address));
}

// A GPU reads it through a cache that writes do not update.
void check_unchanged(const void* address) {
  auto byte = static_cast<const char*>(address);
  if (is_on_stack(byte) || space_near(byte)) fail("an __ldg outside global memory");
  if (is_changed(byte)) fail(fault_here("an __ldg of what the kernel has written", byte));
}

void begin_atomic(const void* address, Size size, Use use, Scope scope) {
  if (Size(address) % size) fail_misaligned(address);
  check(address, size, use, scope, CALLER);
  in_atomic = true;
}

void end_atomic(bool counts) {
  if (counts) counted.add(heard);
  in_atomic = false;
}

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
#define ACCESS(name, size, use, scope)                                                  \
  CALLBACK name(const void* address) {                                                  \
    emulator::check(address, size, emulator::Use::use, emulator::Scope::scope, CALLER); \
  }
#define ACCESSES(size)                                   \
  ACCESS(__tsan_read##size, size, Read, Thread)          \
  ACCESS(__tsan_write##size, size, Write, Thread)        \
  ACCESS(__tsan_volatile_read##size, size, Read, Device) \
  ACCESS(__tsan_volatile_write##size, size, Write, Device)

ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)

CALLBACK __tsan_read_range(const void* address, emulator::Size size) {
  emulator::check(address, size, emulator::Use::Read, emulator::Scope::Thread, CALLER, false);
}

CALLBACK __tsan_write_range(const void* address, emulator::Size size) {
  emulator::check(address, size, emulator::Use::Write, emulator::Scope::Thread, CALLER);
}

CALLBACK __tsan_init() {}
CALLBACK __tsan_vptr_update(void*, void*) {}
CALLBACK __sanitizer_cov_trace_pc() { emulator::enter_basic_block(); }

CALLBACK __ubsan_handle_type_mismatch_v1(void*, const void* address) { emulator::fail_misaligned(address); }

CALLBACK __ubsan_handle_out_of_bounds() {
  if (!emulator::bad_index.kind) emulator::bad_index = emulator::fault_here("an index outside its array");
}

// The compiler's description of a cast from a float to an integer.
struct Cast {
  struct Type {
    unsigned short kind, info;  // a float's bits; or twice the log2 of an integer's, plus 1 if it has a sign
  };

  const char* file;
  unsigned line, column;
  const Type *from, *to;
};

// Gives what a GPU would, which assembly.py puts in place of the result of the CPU's instruction.
extern "C" EMULATOR_API emulator::Word __ubsan_handle_float_cast_overflow(const Cast* cast,
                                                                          emulator::Word bits) {
  emulator::blocks_left += 4;  // no other thread may run before that instruction
  bool from_double = cast->from->info == 64, is_signed = cast->to->info & 1;
  int width = cast->to->info >> 1 == 6 ? 64 : 32;  // a GPU cuts narrower integers from 32 bits
  double value = from_double ? __builtin_bit_cast(double, bits) : __builtin_bit_cast(float, unsigned(bits));
  emulator::Word result = emulator::to_integer(value, from_double, width, is_signed);
  // The CPU converts only to signed integers, and the compiler flips the top bit of a larger one afterwards.
  return width == 64 && !is_signed && value >= 0x1p63 ? result ^ 1ull << 63 : result;
}

extern "C" EMULATOR_API int __wrap_printf(const char* format, ...) {
  va_list values;
  va_start(values, format);
  int length = emulator::launch->repeats ? vsnprintf(nullptr, 0, format, values) : vprintf(format, values);
  va_end(values);
  return length;
}

// These would end the process.
CALLBACK __ubsan_handle_divrem_overflow() { emulator::fail("an integer division by zero"); }
CALLBACK __ubsan_handle_missing_return() { emulator::fail("a function that ends with no value"); }
CALLBACK __ubsan_handle_builtin_unreachable() { emulator::fail("code that was marked unreachable"); }
CALLBACK __wrap___stack_chk_fail() { emulator::fail("a write outside a local array"); }
