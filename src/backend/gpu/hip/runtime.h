#pragma once

// AMD's side of backend/gpu/runtime.h.

#include <hip/hip_runtime_api.h>

#define GPU_API(name) hip##name

namespace tonic::gpu {

// Throws an Error of the form "HIP could not ACTION: cause".
void require_success(hipError_t status, const char* action);

}  // namespace tonic::gpu
