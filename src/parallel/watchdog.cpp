#include "parallel/watchdog.h"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "parallel/mpi.h"

namespace tonic {

Watchdog::Watchdog(const Mpi& mpi, int rank, int size, std::chrono::seconds timeout,
                   std::function<void(const std::string&)> end_job)
    : mpi_(mpi),
      rank_(rank),
      next_((rank + 1) % size),
      previous_((rank + size - 1) % size),
      timeout_(timeout),
      end_job_(std::move(end_job)),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void Watchdog::watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kTick{250};
  const std::chrono::seconds silence = timeout_ / 3;
  std::mutex unshared;
  std::unique_lock lock(unshared);
  std::condition_variable_any never_notified;
  for (int64_t silent_ticks = 0;
       !never_notified.wait_for(lock, stop, kTick, [&] { return stop.stop_requested(); });) {
    silent_ticks = exchange_heartbeats() ? 0 : silent_ticks + 1;
    if (silent_ticks * kTick > silence) {
      end_job_(
          fmt::format("rank {} has been silent for {} s: its process is frozen, or its machine is cut off",
                      previous_, silence.count()));
    }
    if (rank_ == 0 || is_idle_) note_progress();
    if (stalled_ticks_++ * kTick > timeout_) {
      end_job_(fmt::format(
          "no progress for {} s, so a rank or its device hangs; if loading or a step takes that long, raise "
          "--rank-timeout",
          timeout_.count()));
    }
  }
}

// Returns whether the previous rank has been heard from since the last call. It never waits.
bool Watchdog::exchange_heartbeats() const {
  constexpr int kTag = 0;  // All other messages are collectives.
  MPI_Request sending = nullptr;
  mpi_.Isend(nullptr, 0, mpi_.u8, next_, kTag, mpi_.world, &sending);
  mpi_.Request_free(&sending);
  for (bool is_heard = false;; is_heard = true) {
    int has_arrived = 0;
    mpi_.Iprobe(previous_, kTag, mpi_.world, &has_arrived, MPI_STATUS_IGNORE);
    if (has_arrived == 0) return is_heard;
    mpi_.Recv(nullptr, 0, mpi_.u8, previous_, kTag, mpi_.world, MPI_STATUS_IGNORE);
  }
}

}  // namespace tonic
