#include "core/thread_pool.h"

#include <chrono>
#include <limits>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace tonic {
namespace {

// Returns once `ready` holds for the counter.
template <class Ready>
void spin_then_sleep(const std::atomic<int32_t>& counter, Ready ready) {
  using Clock = std::chrono::steady_clock;
  const auto sleep_at = Clock::now() + std::chrono::microseconds(200);
  for (int32_t seen = counter.load(); !ready(seen); seen = counter.load()) {
    if (Clock::now() >= sleep_at) counter.wait(seen);
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int worker = 1; worker < threads; ++worker) workers_.emplace_back([this, worker] { work(worker); });
  } catch (const std::system_error& refusal) {
    // The workers that did start are joined as this unwinds, and no destructor runs to stop them.
    stop();
    throw std::system_error(refusal.code(), fmt::format("cannot start {} threads", threads));
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  unclaimed_ = kStopping;
  unclaimed_.notify_all();
}

void ThreadPool::run(int64_t count, const void* closure, Invoke invoke) {
  if (count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < count; ++index) invoke(closure, index, 0);
    return;
  }
  require(count <= std::numeric_limits<int32_t>::max(), "a job of {} tasks is too many", count);
  invoke_ = invoke;
  closure_ = closure;
  count_ = count;
  unfinished_ = static_cast<int32_t>(count);
  unclaimed_ = static_cast<int32_t>(count);
  unclaimed_.notify_all();

  while (run_one_task(0)) {
  }
  spin_then_sleep(unfinished_, [](int32_t left) { return left == 0; });
  if (error_) {
    failed_.clear();
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

bool ThreadPool::run_one_task(int worker) {
  int32_t left = unclaimed_.load();
  while (left > 0 && !unclaimed_.compare_exchange_weak(left, left - 1)) {
  }
  if (left <= 0) return false;
  try {
    invoke_(closure_, count_ - left, worker);
  } catch (...) {
    if (!failed_.test_and_set()) error_ = std::current_exception();
  }
  if (--unfinished_ == 0) unfinished_.notify_one();
  return true;
}

void ThreadPool::work(int worker) {
  while (unclaimed_ != kStopping) {
    if (!run_one_task(worker)) spin_then_sleep(unclaimed_, [](int32_t left) { return left != 0; });
  }
}

}  // namespace tonic
