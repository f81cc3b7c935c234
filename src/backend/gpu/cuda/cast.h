#pragma once

#include "backend/gpu/device.h"
#include "ops/backend.h"

namespace tonic::gpu {

// From bf16.
Kernel prepare_cast(const Device& device, const Cast& op);

}  // namespace tonic::gpu
