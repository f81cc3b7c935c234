#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <vector>

namespace tonic {

// Threads on which light work never waits for heavy work: a multilevel feedback queue.
//
// A task starts in the first lane that takes its size. If it uses up that lane's CPU time, it is interrupted
// and starts again in the next.
class WorkLanes {
 public:
  struct Task {
    int64_t bytes;               // Of its input.
    std::stop_token abandoned;   // Drops it, whether it is waiting or running.
    std::function<void()> work;  // Has no effect before its last interruption point.
  };

  // Each lane holds at most so many bytes of the tasks that started there, until they end.
  explicit WorkLanes(int64_t lane_bytes);

  // Returns whether there was room for it.
  bool offer(Task task);

 private:
  static constexpr size_t kLanes = 3;

  static size_t first_lane(const Task& task);
  std::optional<Task> take(size_t lane, const std::stop_token& stop);
  void work(size_t lane, const std::stop_token& stop);

  int64_t lane_bytes_;
  std::mutex mutex_;
  std::array<std::condition_variable_any, kLanes> changed_;
  std::array<std::deque<Task>, kLanes> waiting_;
  std::array<int64_t, kLanes> held_bytes_{};
  std::vector<std::jthread> threads_;  // Last, so that they end first.
};

}  // namespace tonic
