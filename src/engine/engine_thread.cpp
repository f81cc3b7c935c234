#include "engine/engine_thread.h"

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
  arrived_.notify_one();
}

std::vector<EngineThread::Order> EngineThread::receive(const std::stop_token& stop, bool wait) {
  std::unique_lock lock(mutex_);
  if (wait) arrived_.wait(lock, stop, [&] { return !orders_.empty(); });
  return std::exchange(orders_, {});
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
    std::vector<Update> updates = scheduler.advance(runner_.run(scheduler.plan()));
    if (!updates.empty()) listener_.on_step(std::move(updates));
  }
}

}  // namespace tonic
