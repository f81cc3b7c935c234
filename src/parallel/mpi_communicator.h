#pragma once

#include <memory>

#include "ops/communicator.h"
#include "parallel/ranks.h"

namespace tonic {

// Collectives through MPI, among ranks that have joined. A GPU's tensors pass through host memory, which lets
// ranks share a GPU. The back end and the ranks outlive it.
std::unique_ptr<Communicator> open_mpi_communicator(Backend& backend, const Ranks& ranks);

}  // namespace tonic
