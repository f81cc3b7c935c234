#pragma once

// A job of several GPUs, one for each process.

#include <array>
#include <functional>
#include <memory>

#include "ops/communicator.h"

namespace tonic::gpu {

// Chooses the GPU that this thread's back end will open, counting round and round those that are visible.
void select_device(int index);

// Its place on the PCI bus, which tells it from the machine's other GPUs.
std::array<char, 32> bus_address();

// How the ranks of one communicator find each other.
using NcclId = std::array<char, 128>;

// Collectives through NCCL, or on AMD through RCCL. Every rank calls this, and `share` returns the id that
// rank 0 gave it. The back end is a GPU's, and outlives the communicator.
std::unique_ptr<Communicator> open_nccl(Backend& backend, int rank, int size,
                                        const std::function<NcclId(const NcclId&)>& share);

}  // namespace tonic::gpu
