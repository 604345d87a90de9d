// A stack to run on, and the switch between two of them, in terms that the sanitizers follow.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
extern "C" void AnnotateIgnoreReadsBegin(const char*, int);  // ignores writes too
extern "C" void AnnotateIgnoreReadsEnd(const char*, int);
#endif

// swapcontext makes a system call, and every shuffle costs 32 switches; so x86-64 has its own.
#if defined(__x86_64__) && defined(__ELF__)
#define EMULATOR_OWN_SWITCH
extern "C" void emulator_switch_stacks(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden emulator_switch_stacks
  .globl emulator_switch_stacks
emulator_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#else
#include <ucontext.h>
#endif

namespace emulator {

// A switch tells ThreadSanitizer of no ordering: it knows only of release() and then acquire() on
// one address. Between unwatch() and watch() it ignores the running fiber's reads and writes.
#ifdef __SANITIZE_THREAD__
inline void release(void* token) { __tsan_release(token); }
inline void acquire(void* token) { __tsan_acquire(token); }
inline void unwatch() { AnnotateIgnoreReadsBegin(__FILE__, __LINE__); }
inline void watch() { AnnotateIgnoreReadsEnd(__FILE__, __LINE__); }
#else
inline void release(void*) {}
inline void acquire(void*) {}
inline void unwatch() {}
inline void watch() {}
#endif

struct Unwatched {
  Unwatched() { unwatch(); }
  ~Unwatched() { watch(); }
};

// Fibers last as long as the process.
class Fiber {
 public:
  // The caller's own stack.
  Fiber() {
#ifdef __SANITIZE_THREAD__
    identity_ = __tsan_get_current_fiber();
#endif
  }

  // `entry` calls arrive() first, and never returns.
  Fiber(void (*entry)(), int number) {
    constexpr size_t kStackBytes = 256 * 1024, kGuardBytes = 16 * 1024;
    char* memory = static_cast<char*>(mmap(nullptr, kGuardBytes + kStackBytes,
                                           PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0));
    if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE)) throw std::bad_alloc();
    bottom_ = memory + kGuardBytes;
    size_ = kStackBytes - number % 64 * 320;  // spreads the tops over the cache's sets
#ifdef EMULATOR_OWN_SWITCH
    void** top = reinterpret_cast<void**>(memory + kGuardBytes + size_);
    top[-2] = reinterpret_cast<void*>(entry);  // under a null return address, over six registers
    stack_pointer_ = top - 8;
#else
    getcontext(&context_);
    context_.uc_stack.ss_sp = memory + kGuardBytes;
    context_.uc_stack.ss_size = size_;
    makecontext(&context_, entry, 0);
#endif
#ifdef __SANITIZE_THREAD__
    identity_ = __tsan_create_fiber(0);
#endif
  }

  Fiber(const Fiber&) = delete;

  // Returns when another fiber switches back to this one.
  void switch_to(Fiber& next) {
    if (&next == this) return;
#ifdef __SANITIZE_ADDRESS__
    left_ = this;
    __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.size_);
#endif
#ifdef __SANITIZE_THREAD__
    __tsan_switch_to_fiber(next.identity_, __tsan_switch_to_fiber_no_sync);
#endif
#ifdef EMULATOR_OWN_SWITCH
    emulator_switch_stacks(&stack_pointer_, next.stack_pointer_);
#else
    swapcontext(&context_, &next.context_);
#endif
    arrive();
  }

  void arrive() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(fake_stack_, &left_->bottom_, &left_->size_);
#endif
  }

 private:
#ifdef EMULATOR_OWN_SWITCH
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
  const void* bottom_ = nullptr;
  size_t size_ = 0;
  [[maybe_unused]] void* identity_ = nullptr;    // ThreadSanitizer's
  [[maybe_unused]] void* fake_stack_ = nullptr;  // AddressSanitizer's
  static inline Fiber* left_ = nullptr;
};

}  // namespace emulator
