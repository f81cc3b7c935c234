#include "engine/engine_thread.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "engine/scheduler.h"

namespace tonic {

EngineThread::EngineThread(Runner& runner, Listener listener)
    : runner_(runner), listener_(std::move(listener)), thread_([this](const std::stop_token& stop) {
        try {
          work(stop);
        } catch (...) {
          listener_.on_failure(std::current_exception());
        }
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
    if (scheduler.idle()) continue;
    publish(stop, scheduler.advance(runner_.run(scheduler.plan())));
  }
}

}  // namespace tonic
