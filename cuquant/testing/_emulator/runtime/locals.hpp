// A thread's local variables: the gaps round its arrays, and the garbage in what it has not set.
//
// It is no fault to read garbage, as in `int base; if (leader) base = ...; base = __shfl_sync(...)`. So a
// read is only noted. Python then launches again with other garbage, and compares the results.
#pragma once
#include "fibers.hpp"

namespace emulator {

constexpr unsigned GAP_WORD = 0xd5c3a917;  // frames.py writes these

bool is_in_gap(const char* address) {
  auto word = reinterpret_cast<const unsigned*>(Size(address) & -4);
  return word[0] == GAP_WORD && (word[-1] == GAP_WORD || word[1] == GAP_WORD);
}

// A function reaches its own locals and its callers', but no return address, and no frame that has ended.
bool is_in_frame(const char* address, Size size, Site site) {
  auto frame = static_cast<const char* const*>(__builtin_frame_address(0));
  while (is_on_stack(frame) && frame[1] != site.own) frame = reinterpret_cast<const char* const*>(*frame);
  const char* bottom = reinterpret_cast<const char*>(frame);  // of the runtime's outermost frame
  for (; is_on_stack(frame); frame = reinterpret_cast<const char* const*>(*frame)) {
    const char* top = reinterpret_cast<const char*>(frame);
    if (address + size <= top && address >= bottom) return true;
    bottom = top + 2 * sizeof(void*);
  }
  return false;
}

extern "C" void emulator_note_unset_local(unsigned bytes) {
  note_garbage("a result that depends on a variable that nothing set", bytes);
}

void check_local(const char* address, Size size, bool writing, Site site) {
  if (!is_in_frame(address, size, site) || is_in_gap(address) || is_in_gap(address + size - 1))
    fail(writing ? "a write outside a local array" : "a read outside a local array");
  Size step = size < 4 ? size : 4;
  for (Size i = 0; !writing && i + step <= size; i += step) {
    if (!memcmp(address + i, &garbage, step)) return emulator_note_unset_local(step);
  }
}

}  // namespace emulator

// frames.py calls these from between any two instructions, so they keep every register but r11.
#if __x86_64__
asm(R"(
  .pushsection .text
  .globl emulator_spoil_frame, emulator_meet_garbage
  .type emulator_spoil_frame, @function
  .type emulator_meet_garbage, @function

emulator_spoil_frame:  # from r11 down to the caller's stack pointer
  push %rax
  push %rcx
  mov emulator_garbage@GOTPCREL(%rip), %rax
  mov (%rax), %rax
  lea 24(%rsp), %rcx
  jmp 2f
1:
  sub $8, %r11
  mov %rax, (%r11)
2:
  cmp %rcx, %r11
  ja 1b
  pop %rcx
  pop %rax
  ret

emulator_meet_garbage:  # of ecx bytes. Here rcx is free, and r11 is not
  push %rbp
  mov %rsp, %rbp
  pushfq
  cmp emulator_garbage_bytes(%rip), %ecx
  jbe 1f
  .irp register, rax, rdx, rsi, rdi, r8, r9, r10, r11
  push %\register
  .endr
  sub $512, %rsp
  and $-16, %rsp
  fxsave (%rsp)
  mov %ecx, %edi
  call emulator_note_unset_local
  fxrstor (%rsp)
  lea -72(%rbp), %rsp
  .irp register, r11, r10, r9, r8, rdi, rsi, rdx, rax
  pop %\register
  .endr
1:
  popfq
  pop %rbp
  ret
  .popsection
)");
#endif
