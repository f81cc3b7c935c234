#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>

#include "ops/communicator.h"

namespace tonic::gpu {

// How the ranks of one communicator find each other.
using NcclId = std::array<char, 128>;

// What a communicator needs of the ranks' hosts. All ranks call the first two together.
struct NcclHosts {
  int rank;
  int size;
  std::function<NcclId(const NcclId& own)> leaders_id;
  std::function<bool(bool own)> on_any_rank;
  std::function<void(const std::string& cause)> end_job;  // From any thread.
};

// Collectives through NCCL, or RCCL on AMD. Every rank calls this, with a GPU back end that outlives them.
std::unique_ptr<Communicator> open_nccl(Backend& backend, NcclHosts hosts);

}  // namespace tonic::gpu
