// Threads of control that hand over to each other by name, in a few instructions. For x86-64, as ROCm is.
#pragma once

namespace sim {

struct Fibre {
  void *stack, *resume, *frame;

  // `entry` must not return. The stack's top is a multiple of 16.
  static Fibre starting(void (*entry)(), char* top) {
    top -= 8;  // where a call would have put its return address
    return {top, reinterpret_cast<void*>(entry), nullptr};
  }
};

// Every other register is declared lost, so the compiler saves just those that are live.
__attribute__((always_inline)) inline void switch_fibre(Fibre& from, const Fibre& to) {
  Fibre* saved = &from;
  const Fibre* next = &to;
  asm volatile(
      "lea 1f(%%rip), %%rax\n mov %%rsp, (%0)\n mov %%rax, 8(%0)\n mov %%rbp, 16(%0)\n"
      "mov (%1), %%rsp\n mov 16(%1), %%rbp\n jmp *8(%1)\n 1:"
      : "+D"(saved), "+S"(next)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1",
        "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13",
        "xmm14", "xmm15", "memory", "cc");
}

}  // namespace sim
