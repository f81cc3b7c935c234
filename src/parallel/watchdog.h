#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <string>
#include <thread>

namespace tonic {

struct Mpi;

// A thread of each rank that notices a job which has stopped moving, and which would otherwise hold its
// devices for ever. There are two signs:
//
//   Silence. Each rank sends heartbeats to the next. They stop if its process is frozen or its machine cut
//   off. A stall. A follower has work to do, but finishes no exchange. Either it is stuck, on the host or on
//   its device, or it is waiting for a rank that is. The leader cannot tell, since it has long tasks of its
//   own.
//
// Time is counted in the thread's own ticks, so a job that is suspended as a whole goes on afterwards.
class Watchdog {
 public:
  // Silence counts after a third of `timeout`, so that a rank is named before the others stall on it.
  Watchdog(const Mpi& mpi, int rank, int size, std::chrono::seconds timeout,
           std::function<void(const std::string& cause)> end_job);

  // The rank has come out of an exchange.
  void note_progress() { stalled_ticks_ = 0; }

  // A rank may wait for the leader's next order for as long as the leader lives.
  void set_idle(bool is_idle) { is_idle_ = is_idle; }

 private:
  void watch(const std::stop_token& stop);
  bool exchange_heartbeats() const;

  const Mpi& mpi_;
  int rank_;
  int next_;
  int previous_;
  std::chrono::seconds timeout_;
  std::function<void(const std::string&)> end_job_;
  std::atomic<int64_t> stalled_ticks_ = 0;
  std::atomic<bool> is_idle_ = false;
  std::jthread thread_;
};

}  // namespace tonic
