// What Python hands the runtime, and what it gets back. launch.py has the same structs.
#pragma once
#include "emulator/runtime.hpp"

namespace emulator {

// Where a thread is: return addresses, innermost first.
struct Path {
  static constexpr int MOST = 24;

  const void* sites[MOST];
  int count;
};

// A return address, and its caller's, in case that is in a constructor that the compiler wrote.
struct Site {
  const void *own, *caller;
};

struct Fault {
  const char* kind;  // null if there is none
  uint3 block, thread;
  Path path;
  const void* address;  // of an access
  Site other_site;      // of the other access in a race, or of the other barrier
  uint3 other_block, other_thread;
};

constexpr unsigned char READABLE = 1, WRITABLE = 2;

// Global memory, with the rights to each of its bytes.
struct Region {
  const char* start;
  Size size;
  unsigned char* rights;
};

// By its place in the thread-local storage of a library, from the dynamic shared memory on.
struct SharedVariable {
  long offset;
  Size size;
  bool is_guard;  // the compiler's, of a constructor. It is always set, since CUDA runs none
};

struct Launch {
  void (*entry)(void**);
  void** parameters;
  uint3 grid, block;
  unsigned shared_bytes, cluster, seed;
  bool flushes;  // subnormals
  const Region* regions;
  Size region_count;
  // Only an instrumented library has these. The runtime holds the shared memory of any other.
  char* (*dynamic_shared)();
  const SharedVariable* variables;
  Size variable_count;
  Size static_shared_bytes;  // the most that its variables may take
  unsigned char garbage;     // each byte of what nothing has set
  bool repeats;              // an earlier launch, and so prints nothing

  volatile bool stop;  // which another thread sets
  Fault fault;
  Fault garbage_read;  // which is a fault only if the results depend on it
  bool trusts_order;   // whether a race may be hidden, since the blocks ran in order
};

}  // namespace emulator
