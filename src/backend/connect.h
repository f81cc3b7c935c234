#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "ops/communicator.h"
#include "parallel/ranks.h"

namespace tonic {

// One rank's device, and what joins it to the others'. The Ranks outlive it.
struct RankDevice {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Communicator> communicator;  // Null for a rank on its own.
  std::string collectives;                     // The communicator's library.
  int sharers = 1;                             // The ranks that use this device's memory, this one included.
};

// Gives NCCL and RCCL the settings that the user has not. It comes before any use of a GPU, and any thread.
void set_collectives_environment();

// Every rank calls this. Those of one machine take its GPUs in turn, or divide the cores that they share.
// `device` and `threads` are as for open_backend().
//
// `collectives` is mpi, nccl or auto, which takes NCCL where each rank has a GPU to itself. Naming one gives
// even a single rank a communicator. `eager` turns a GPU's graphs off, as does any rank's runtime that
// corrupts them.
RankDevice open_rank_device(const Ranks& ranks, std::string_view device, int threads,
                            std::string_view collectives, bool eager);

}  // namespace tonic
