#pragma once

#include "backend/gpu/device.h"
#include "ops/backend.h"

namespace tonic::gpu {

// One multiprocessor takes too long over more logits than this. The vocabulary alone picks the kernel, since
// top-p's sums depend on it.
constexpr int64_t kMostLogitsInBlock = 1 << 15;

Kernel prepare_cluster_sample(const Device& device, const Sample& op);
Kernel prepare_cluster_sample(const Device& device, const TopTokens& op);

}  // namespace tonic::gpu
