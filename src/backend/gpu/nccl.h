#pragma once

#include <array>
#include <functional>
#include <memory>

#include "ops/communicator.h"

namespace tonic::gpu {

// How the ranks of one communicator find each other.
using NcclId = std::array<char, 128>;

// Collectives through NCCL, or on AMD through RCCL. Every rank calls this, and `share` returns the id that
// rank 0 gave it. The back end is a GPU's, and outlives the communicator.
std::unique_ptr<Communicator> open_nccl(Backend& backend, int rank, int size,
                                        const std::function<NcclId(const NcclId&)>& share);

}  // namespace tonic::gpu
