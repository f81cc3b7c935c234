#include "backend/gpu/hip/emulation/lanes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <mutex>
#include <span>

#include "core/error.h"
#include "core/random.h"

// What shared_memory() refers to.
namespace tonic::gpu {
alignas(128) thread_local std::byte dynamic_shared[2 * emulation::kLdsBytes];
}

namespace tonic::emulation {
namespace {

void barrier(uint64_t /*lanes*/) {}

// Where a fiber left off.
struct Fiber {
  void* stack;
  void* next_instruction;
  void* frame;
};

// Nearly all of the emulation's time goes here. A library's switch also saves the floating-point modes and
// upsets the prediction of returns, which makes it several times slower. ROCm too is only for x86-64.
[[gnu::always_inline]] inline void switch_fibers(Fiber* from, Fiber* to) {
  asm volatile(
      "lea 1f(%%rip), %%rax\n"
      "mov %%rsp, (%0)\n"
      "mov %%rax, 8(%0)\n"
      "mov %%rbp, 16(%0)\n"
      "mov (%1), %%rsp\n"
      "mov 16(%1), %%rbp\n"
      "jmp *8(%1)\n"
      "1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1",
        "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13",
        "xmm14", "xmm15", "memory", "cc");
}

// Each fiber passes control straight to the next lane, and the last to the scheduler.
class ComputeUnit {
 public:
  void run_block(int threads, bool backwards, const std::function<void()>& kernel) {
    kernel_ = &kernel;
    backwards_ = backwards;
    diverged_ = false;
    live_.fill(0);
    for (int thread = 0; thread < threads; ++thread) {
      // As after a call, the stack is eight bytes short of aligned.
      fibers_[thread] = {stacks_.get() + (thread + 1) * kStackBytes - 8, reinterpret_cast<void*>(&start),
                         nullptr};
      live_[thread / kLanes] |= uint64_t{1} << thread % kLanes;
    }
    const int waves = (threads + kLanes - 1) / kLanes;
    while (std::ranges::any_of(live_, std::identity{})) {
      for (int i = 0; i < waves; ++i) run_to_barrier(backwards ? waves - 1 - i : i);
    }
  }

  void stop_at(WaveInstruction instruction) {
    diverged_ |= instruction_ != nullptr && instruction_ != instruction;
    instruction_ = instruction;
    pass_on();
  }

 private:
  // A power of two would crowd the stacks into a few sets of the cache.
  static constexpr size_t kStackBytes = (64 << 10) + 192;
  static constexpr int kScheduler = kMostThreads;

  [[noreturn]] static void start();

  void run_to_barrier(int wave) {
    wave_ = wave;
    while (live_[wave] != 0) {
      waiting_ = live_[wave];
      instruction_ = nullptr;
      pass_on();
      require(!diverged_, "the lanes of wave {} reached different barriers or cross-lane instructions", wave);
      if (instruction_ == nullptr || instruction_ == barrier) return;
      instruction_(live_[wave]);
    }
  }

  void pass_on() {
    const int previous = current_;
    current_ = kScheduler;
    if (waiting_ != 0) {
      const int next = backwards_ ? std::bit_width(waiting_) - 1 : std::countr_zero(waiting_);
      waiting_ &= ~(uint64_t{1} << next);
      place.thread.x = current_ = wave_ * kLanes + next;
    }
    switch_fibers(&fibers_[previous], &fibers_[current_]);
  }

  const std::function<void()>* kernel_ = nullptr;
  bool backwards_ = false;
  std::array<uint64_t, kMostThreads / kLanes> live_{};  // Each wave's lanes that are still in the kernel.

  int wave_ = 0;
  uint64_t waiting_ = 0;                   // Its lanes that have yet to take this turn.
  WaveInstruction instruction_ = nullptr;  // Where the others stopped.
  bool diverged_ = false;

  int current_ = kScheduler;
  std::array<Fiber, kMostThreads + 1> fibers_{};
  std::unique_ptr<std::byte[]> stacks_ =
      std::make_unique_for_overwrite<std::byte[]>(kMostThreads * kStackBytes);
};

std::mutex unit_mutex;
ComputeUnit unit;

void ComputeUnit::start() {
  (*unit.kernel_)();
  unit.live_[unit.wave_] &= ~(uint64_t{1} << lane());
  unit.pass_on();
  __builtin_unreachable();
}

bool toss() {
  static uint64_t tosses = 0;
  return Random(0).below(tosses++, 2) == 0;
}

}  // namespace

void run_grid(dim3 blocks, int threads, size_t shared_bytes, const std::function<void()>& kernel) {
  constexpr std::byte kPoison{0xff};
  const std::span lds(gpu::dynamic_shared);
  const std::lock_guard lock(unit_mutex);
  place = {.thread = {0, 0, 0}, .threads = dim3(threads), .blocks = blocks};
  const auto beyond = lds.subspan(shared_bytes, shared_bytes);
  std::ranges::fill(beyond, kPoison);

  const uint64_t count = uint64_t{blocks.x} * blocks.y * blocks.z;
  const bool backwards = toss();
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t block = backwards ? count - 1 - i : i;
    place.block = dim3(block % blocks.x, block / blocks.x % blocks.y, block / blocks.x / blocks.y);
    std::ranges::fill(lds.first(shared_bytes), kPoison);
    unit.run_block(threads, toss(), kernel);
  }
  require(std::ranges::count(beyond, kPoison) == std::ssize(beyond),
          "a kernel wrote past its {} bytes of LDS", shared_bytes);
}

void issue(WaveInstruction instruction) { unit.stop_at(instruction); }

void wait_for_block() { issue(barrier); }

}  // namespace tonic::emulation
