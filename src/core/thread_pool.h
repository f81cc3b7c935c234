#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace tonic {

// Fork-join workers. They spin briefly before they sleep, since a decode step is hundreds of short jobs.
class ThreadPool {
 public:
  // `threads` includes the caller of for_each, which is worker 0.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls task(index, worker) for each index below `count`, starting them in order, and returns when all have
  // ended. Rethrows the first exception. One job at a time: a task must not call for_each.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    run(count, &task, [](const void* closure, int64_t index, int worker) {
      (*static_cast<const Task*>(closure))(index, worker);
    });
  }

 private:
  using Invoke = void (*)(const void* closure, int64_t index, int worker);
  static constexpr int32_t kStopping = -1;

  void run(int64_t count, const void* closure, Invoke invoke);
  bool run_one_task(int worker);
  void work(int worker);
  void stop();

  // A worker reads the job only after it has claimed a task, which keeps the job from ending.
  Invoke invoke_ = nullptr;
  const void* closure_ = nullptr;
  int64_t count_ = 0;
  std::exception_ptr error_;
  std::atomic_flag failed_;

  alignas(64) std::atomic<int32_t> unclaimed_ = 0;
  alignas(64) std::atomic<int32_t> unfinished_ = 0;
  std::vector<std::jthread> workers_;
};

}  // namespace tonic
