#include "engine/engine_thread.h"

#include <algorithm>
#include <iterator>
#include <new>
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
          keep_working(stop);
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
  for (const Order& order : orders_) counters.waiting += std::ssize(order.requests);
  return counters;
}

void EngineThread::record(const EngineCounters& counters) {
  const std::lock_guard lock(mutex_);
  counters_ = counters;
}

// A scheduler that has thrown is of no further use, but a runner can start afresh.
void EngineThread::keep_working(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    try {
      work(stop);
    } catch (const std::bad_alloc&) {
      listener_.on_restart();
    }
  }
}

void EngineThread::work(const std::stop_token& stop) {
  Scheduler scheduler(runner_.limits());
  while (!stop.stop_requested()) {
    // Tasks go first, so that none is lost with a scheduler that throws.
    std::vector<Order> orders = receive(stop, scheduler.idle());
    for (const Order& order : orders) {
      if (order.kind == Order::call) order.task();
    }
    for (Order& order : orders) {
      if (order.kind == Order::add) {
        for (RequestId id = order.id; Request & request : order.requests)
          scheduler.add(id++, std::move(request), order.id);
      } else if (order.kind == Order::cancel) {
        scheduler.cancel(order.id);
      } else if (order.kind == Order::cancel_group) {
        scheduler.cancel_group(order.id);
      } else if (order.kind != Order::call) {
        scheduler.pause(order.id, order.kind == Order::pause);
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
