#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "backend/connect.h"

namespace tonic {

// The flags of every command that runs a model.
struct DeviceFlags {
  std::string device = "auto";
  std::string dtype = "auto";
  int threads = 0;
  bool enforce_eager = false;

  // Only some commands have these three. Zero ranks means as many as mpirun or srun started.
  int ranks = 1;
  std::string collectives = "auto";
  int rank_timeout_s = 1800;
};

// Opens the device and says on standard error which one it is.
std::unique_ptr<Backend> open_device(const DeviceFlags& flags);

// The same for one of a job's ranks, which all call it.
RankDevice open_device(const DeviceFlags& flags, const Ranks& ranks);

// Runs `body` on each of the ranks that the flags ask for, and returns its exit status. If they have yet to
// be started, this process starts them, and ends when they do.
int run_on_ranks(const DeviceFlags& flags, const std::function<int(const Ranks&)>& body);

// Returns open(), which the leader calls before the others do. So it alone downloads, or reports bad input.
auto leader_first(const Ranks& ranks, const auto& open) {
  if (!ranks.leads()) ranks.broadcast();
  auto opened = open();
  if (ranks.leads()) ranks.broadcast();
  return opened;
}

// Throws unless the device has this much memory free. `purpose` begins the message.
void require_memory(const Backend& backend, int64_t bytes, std::string_view purpose);

}  // namespace tonic
