#pragma once

#include <algorithm>
#include <cstddef>

#include "core/sizes.h"
#include "core/thread_pool.h"

namespace tonic::cpu {

constexpr int64_t kCacheLine = 64;

// A row-major matrix, or the part of one that starts at some element.
template <class T>
struct View {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  View from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
};

// A matrix for each worker.
template <class T>
struct PerWorker {
  View<T> all;  // A row of this holds a worker's matrix.
  int64_t stride;

  View<T> operator[](int worker) const { return {all[worker], stride}; }
};

// One launch of a kernel: its threads and its workspace.
//
// A kernel takes its scratch memory and then hands out tasks. In a rehearsal no task runs and there is no
// memory, so the code that uses a workspace is also the code that sizes it.
class Job {
 public:
  Job(ThreadPool& pool, std::byte* workspace) : pool_(pool), workspace_(workspace) {}

  static Job rehearsal(ThreadPool& pool) {
    Job job(pool, nullptr);
    job.is_rehearsal_ = true;
    return job;
  }

  // If so, only a task may touch a tensor's data.
  bool is_rehearsal() const { return is_rehearsal_; }
  int threads() const { return pool_.size(); }
  int64_t workspace_bytes() const { return most_taken_; }

  // Scratch that holds anything. Each row starts on a cache line.
  template <class T>
  View<T> shared(int64_t rows, int64_t cols) {
    constexpr int64_t kBytes = sizeof(T);
    const int64_t row_bytes = row_bytes_for<T>(cols);
    std::byte* start = is_rehearsal_ ? nullptr : workspace_ + taken_;
    taken_ += rows * row_bytes;
    most_taken_ = std::max(most_taken_, taken_);
    return {reinterpret_cast<T*>(start), row_bytes / kBytes};
  }

  // A gap follows each matrix, or a core that fetches ahead would keep taking lines from the next worker's.
  template <class T>
  PerWorker<T> per_worker(int64_t rows, int64_t cols) {
    constexpr int64_t kBytes = sizeof(T);
    constexpr int64_t kGapBytes = 4096;
    const int64_t stride = row_bytes_for<T>(cols) / kBytes;
    return {shared<T>(threads(), rows * stride + kGapBytes / kBytes), stride};
  }

  // Runs one stage of a kernel, whose scratch the next may use again.
  template <class Stage>
  void in_stage(const Stage& stage) {
    const int64_t before = taken_;
    stage();
    taken_ = before;
  }

  // Calls task(index, worker) for each index below `count`.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    if (!is_rehearsal_) pool_.for_each(count, task);
  }

  // Calls visit(row, worker) for each row, in tasks that are large enough to be worth handing out.
  template <class Visit>
  void for_each_row(int64_t rows, int64_t cols, const Visit& visit) {
    constexpr int64_t kTasksPerThread = 8;  // Long runs of memory are fetched ahead better.
    const int64_t task_rows = std::max(ceil_div(kTaskElements, cols), rows / (kTasksPerThread * threads()));
    for_each(ceil_div(rows, task_rows), [&](int64_t task, int worker) {
      const int64_t end = std::min(rows, (task + 1) * task_rows);
      for (int64_t row = task * task_rows; row < end; ++row) visit(row, worker);
    });
  }

  // Calls visit(first, length) on runs that cover `count` elements, each but the last kTaskElements long.
  template <class Visit>
  void for_each_run(int64_t count, const Visit& visit) {
    for_each(ceil_div(count, kTaskElements), [&](int64_t task, int) {
      visit(task * kTaskElements, std::min(kTaskElements, count - task * kTaskElements));
    });
  }

  static constexpr int64_t kTaskElements = 16384;

 private:
  template <class T>
  static int64_t row_bytes_for(int64_t cols) {
    return round_up(cols * int64_t{sizeof(T)}, kCacheLine);
  }

  ThreadPool& pool_;
  std::byte* workspace_;
  int64_t taken_ = 0;
  int64_t most_taken_ = 0;
  bool is_rehearsal_ = false;
};

}  // namespace tonic::cpu
