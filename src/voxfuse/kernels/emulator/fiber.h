// A fiber is a function with a stack of its own, which can stop halfway and be resumed. Each GPU thread is one.
#pragma once
// The fortified longjmp refuses to jump to another stack.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <ucontext.h>

#include <memory>

namespace emulator {

class Fiber {
 public:
  // Stands for the stack that the caller is already running on.
  Fiber() = default;

  // The function starts at the first switch to this fiber, and must never return.
  explicit Fiber(void (*function)()) : stack_(new char[kStackBytes]), has_run_(false) {
    getcontext(&context_);
    context_.uc_stack = {};
    context_.uc_stack.ss_sp = stack_.get();
    context_.uc_stack.ss_size = kStackBytes;
    context_.uc_link = nullptr;
    makecontext(&context_, function, 0);
  }

  // Stops this fiber, which must be the running one, and returns when another switches back to it.
  // swapcontext makes a system call for the signal mask each time, and _longjmp makes none. AddressSanitizer follows
  // only the former from stack to stack.
  void switch_to(Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
    swapcontext(&context_, &next.context_);
#else
    has_run_ = true;
    if (_setjmp(registers_)) return;
    if (next.has_run_) _longjmp(next.registers_, 1);
    setcontext(&next.context_);
#endif
  }

 private:
  static constexpr int kStackBytes = 256 << 10;

  jmp_buf registers_;
  std::unique_ptr<char[]> stack_;
  bool has_run_ = true;
  ucontext_t context_;
};

}  // namespace emulator
