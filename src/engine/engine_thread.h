#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/counters.h"
#include "engine/runner.h"

namespace tonic {

// A scheduler and a runner on a thread of their own. Any thread may call these; orders take
// effect at the next step.
class EngineThread {
 public:
  // Called on the engine's thread, which waits for them.
  struct Listener {
    std::function<void()> on_updates;  // take_updates() has something again.
    std::function<void()> on_restart;  // Memory ran out within a step, and it has dropped what it ran.
    std::function<void(std::exception_ptr)> on_failure;  // The engine has stopped.
  };

  EngineThread(Runner& runner, Listener listener);

  // Adds requests that have passed check(), as a group. Their ids count up from the group's.
  void add(GroupId group, std::vector<Request> requests) { send({Order::add, group, std::move(requests)}); }

  // Updates that are already on their way still arrive.
  void cancel(RequestId id) { send({Order::cancel, id}); }
  void cancel_group(GroupId group) { send({Order::cancel_group, group}); }
  void pause(GroupId group, bool paused) { send({paused ? Order::pause : Order::resume, group}); }

  // Calls the task between two steps, and before it takes up any later order.
  void call(std::function<void()> task) { send({.kind = Order::call, .task = std::move(task)}); }

  // The engine pauses while many are waiting to be taken.
  std::vector<Update> take_updates();

  // As of the latest step, or later. They already count whatever take_updates() has returned.
  EngineCounters counters() const;

 private:
  struct Order {
    enum Kind : uint8_t { add, cancel, cancel_group, pause, resume, call } kind;
    uint64_t id;
    std::vector<Request> requests;
    std::function<void()> task;
  };

  void send(Order order);
  std::vector<Order> receive(const std::stop_token& stop, bool wait);
  void publish(const std::stop_token& stop, std::vector<Update> updates);
  void record(const EngineCounters& counters);
  void work(const std::stop_token& stop);
  void keep_working(const std::stop_token& stop);

  Runner& runner_;
  Listener listener_;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<Order> orders_;
  std::vector<Update> updates_;
  EngineCounters counters_;
  std::jthread thread_;  // Last, so that it ends first.
};

}  // namespace tonic
