// What only a signal reveals, or ends.
#pragma once
#include "fibers.hpp"

namespace emulator {

// For as long as this lives.
struct Handler {
  int signal;
  struct sigaction before;

  Handler(int signal, void (*handle)(int, siginfo_t*, void*)) : signal(signal) {
    struct sigaction action = {};
    action.sa_sigaction = handle, action.sa_flags = SA_SIGINFO | SA_NODEFER;
    sigaction(signal, &action, &before);
  }

  ~Handler() { sigaction(signal, &before, nullptr); }
};

Launch* volatile running;
pthread_t runner;

// What no check sees coming, such as a far index into a constant table or a call through a null pointer.
struct CrashHandlers {
  static inline const CrashHandlers* active;
  Handler each[4] = {{SIGSEGV, handle}, {SIGBUS, handle}, {SIGFPE, handle}, {SIGILL, handle}};

  CrashHandlers() { active = this; }

  static void handle(int signal, siginfo_t*, void* context) {
    if (in_fiber && pthread_equal(pthread_self(), runner)) {
      Fault fault =
          fault_here(signal == SIGFPE ? "an integer division that overflows" : "an illegal address");
      auto& registers = static_cast<ucontext_t*>(context)->uc_mcontext;
#if __x86_64__
      fault.path.sites[0] = reinterpret_cast<char*>(registers.gregs[REG_RIP]) + 1;
#elif __aarch64__
      fault.path.sites[0] = reinterpret_cast<char*>(registers.pc) + 1;
#endif
      fail(fault);
    }
    // Another thread's, which happens again under its own handler.
    for (const Handler& handler : active->each) sigaction(handler.signal, &handler.before, nullptr);
  }
};

// From another thread. A kernel stops at the end of its slice, unless it is in an empty loop, which has none.
extern "C" EMULATOR_API void stop_grid(Launch* given) {
  given->stop = true;
  if (running == given) usleep(100'000);
  if (running != given) return;
  Handler jump(SIGURG, [](int, siginfo_t*, void*) { in_fiber ? _longjmp(scheduler, 1) : void(); });
  for (; running == given; usleep(10'000)) pthread_kill(runner, SIGURG);
}

}  // namespace emulator
