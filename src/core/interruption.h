#pragma once

// Lets a caller give up slow work part-way, however deep in other layers that is.

#include <cstdint>
#include <ctime>
#include <functional>
#include <utility>

namespace tonic {

// The CPU time that this thread has had.
inline int64_t thread_microseconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000 + time.tv_nsec / 1000;
}

// Not a std::exception, so that it passes whatever handles the work's own errors.
struct Interrupted {};

// While this lives, the thread's interruption points throw Interrupted once `must_stop` says so.
class InterruptionScope {
 public:
  explicit InterruptionScope(std::function<bool()> must_stop)
      : must_stop_(std::move(must_stop)), outer_(std::exchange(current, this)) {}
  InterruptionScope(const InterruptionScope&) = delete;
  ~InterruptionScope() { current = outer_; }

  // Cheap enough for an inner loop, since only one in a thousand asks.
  friend void interruption_point();

 private:
  static inline thread_local InterruptionScope* current = nullptr;

  std::function<bool()> must_stop_;
  InterruptionScope* outer_;
  uint32_t points_ = 0;
};

inline void interruption_point() {
  InterruptionScope* const scope = InterruptionScope::current;
  if (scope != nullptr && ++scope->points_ % 1024 == 0 && scope->must_stop_()) throw Interrupted();
}

}  // namespace tonic
