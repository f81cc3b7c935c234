#include "server/http/work_lanes.h"

#include <algorithm>
#include <new>
#include <tuple>

#include <unistd.h>

#include "core/interruption.h"

namespace tonic {
namespace {

struct LaneShape {
  int threads;
  int64_t task_bytes;
  int64_t microseconds;
  int niceness;
};

// The heaviest work takes hundreds of megabytes, so only one thread does any.
constexpr std::array kLaneShapes = {LaneShape{2, 256 << 10, 25'000, 0}, LaneShape{1, 4 << 20, 500'000, 3},
                                    LaneShape{1, INT64_MAX, INT64_MAX, 6}};

}  // namespace

WorkLanes::WorkLanes(int64_t lane_bytes) : lane_bytes_(lane_bytes) {
  static_assert(kLaneShapes.size() == kLanes);
  for (size_t lane = 0; lane < kLanes; ++lane) {
    for (int thread = 0; thread < kLaneShapes[lane].threads; ++thread)
      threads_.emplace_back([this, lane](const std::stop_token& stop) { work(lane, stop); });
  }
}

bool WorkLanes::offer(Task task) {
  const size_t lane = first_lane(task);
  const std::lock_guard lock(mutex_);
  if (held_bytes_[lane] + task.bytes > lane_bytes_) return false;
  held_bytes_[lane] += waiting_[lane].emplace_back(std::move(task)).bytes;
  changed_[lane].notify_one();
  return true;
}

size_t WorkLanes::first_lane(const Task& task) {
  return std::ranges::find_if(kLaneShapes,
                              [&](const LaneShape& lane) { return task.bytes <= lane.task_bytes; }) -
         kLaneShapes.begin();
}

std::optional<WorkLanes::Task> WorkLanes::take(size_t lane, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  changed_[lane].wait(lock, stop, [&] { return !waiting_[lane].empty(); });
  if (stop.stop_requested()) return std::nullopt;
  Task task = std::move(waiting_[lane].front());
  waiting_[lane].pop_front();
  return task;
}

void WorkLanes::work(size_t lane, const std::stop_token& stop) {
  std::ignore = nice(kLaneShapes[lane].niceness);  // On Linux, of this thread alone.
  while (std::optional<Task> task = take(lane, stop)) {
    const auto is_wanted = [&] { return !task->abandoned.stop_requested() && !stop.stop_requested(); };
    const int64_t start = thread_microseconds();
    bool moves_on = false;
    try {
      const InterruptionScope scope(
          [&] { return !is_wanted() || thread_microseconds() - start > kLaneShapes[lane].microseconds; });
      if (is_wanted()) task->work();
    } catch (const Interrupted&) {
      moves_on = is_wanted();
    } catch (const std::bad_alloc&) {
      moves_on = lane + 1 < kLanes;  // It could not even say so, but may do better later.
    }

    const std::lock_guard lock(mutex_);
    if (moves_on) {
      waiting_[lane + 1].push_back(std::move(*task));
      changed_[lane + 1].notify_one();
    } else {
      held_bytes_[first_lane(*task)] -= task->bytes;
    }
  }
}

}  // namespace tonic
