#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "backend/connect.h"

namespace tonic {

// Where a model runs, and in what precision.
struct DeviceOptions {
  std::string device = "auto";
  std::string dtype = "auto";
  int threads = 0;
  bool enforce_eager = false;
  bool announces = true;  // Opening it says on standard error which device it is.

  // Zero ranks means as many as mpirun or srun started.
  int ranks = 1;
  std::string collectives = "auto";
  int rank_timeout_s = 1800;
};

std::unique_ptr<Backend> open_device(const DeviceOptions& options);

// The same for one of a job's ranks, which all call it.
RankDevice open_device(const DeviceOptions& options, const Ranks& ranks);

// Returns open(), which the leader calls before the others do. So it alone downloads, or reports bad input.
auto leader_first(const Ranks& ranks, const auto& open) {
  if (!ranks.leads()) ranks.broadcast();
  auto opened = open();
  if (ranks.leads()) ranks.broadcast();
  return opened;
}

}  // namespace tonic
