#include "engine/engine_thread.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "engine/scheduler.h"

namespace tonic {

EngineThread::EngineThread(Runner& runner, Listener listener)
    : runner_(runner),
      listener_(std::move(listener)),
      counters_{.total_pages = runner.limits().pages},
      thread_([this](const std::stop_token& stop) {
        std::exception_ptr failure;  // Handed over whole: this thread keeps no reference to it.
        try {
          work(stop);
        } catch (...) {
          failure = std::current_exception();
        }
        if (failure) listener_.on_failure(std::move(failure));
      }) {}

void EngineThread::send(Order order) {
  const std::lock_guard lock(mutex_);
  orders_.push_back(std::move(order));
  changed_.notify_one();
}

std::vector<EngineThread::Order> EngineThread::receive(const std::stop_token& stop, bool wait) {
  std::unique_lock lock(mutex_);
  if (wait) changed_.wait(lock, stop, [&] { return !orders_.empty(); });
  return std::exchange(orders_, {});
}

void EngineThread::publish(const std::stop_token& stop, std::vector<Update> updates) {
  constexpr size_t kMaxUntaken = 1024;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, stop, [&] { return updates_.size() < kMaxUntaken; });
  const bool is_news = updates_.empty() && !updates.empty();
  std::ranges::move(updates, std::back_inserter(updates_));
  lock.unlock();
  if (is_news) listener_.on_updates();
}

std::vector<Update> EngineThread::take_updates() {
  const std::lock_guard lock(mutex_);
  changed_.notify_one();
  return std::exchange(updates_, {});
}

EngineCounters EngineThread::counters() const {
  const std::lock_guard lock(mutex_);
  EngineCounters counters = counters_;
  counters.waiting +=
      std::ranges::count_if(orders_, [](const Order& order) { return order.request.has_value(); });
  return counters;
}

void EngineThread::record(const EngineCounters& counters) {
  const std::lock_guard lock(mutex_);
  counters_ = counters;
}

void EngineThread::work(const std::stop_token& stop) {
  Scheduler scheduler(runner_.limits());
  while (!stop.stop_requested()) {
    for (Order& order : receive(stop, scheduler.idle())) {
      if (order.request) {
        scheduler.add(order.id, std::move(*order.request));
      } else {
        scheduler.cancel(order.id);
      }
    }
    record(scheduler.counters());
    if (scheduler.idle()) continue;
    while (scheduler.can_plan()) {
      const Step& step = scheduler.plan();
      record(scheduler.counters());
      runner_.start(step);
    }
    std::vector<Update> updates = scheduler.advance(runner_.finish());
    record(scheduler.counters());
    publish(stop, std::move(updates));
  }
}

}  // namespace tonic
