#pragma once

#include <cuda_runtime_api.h>

#define GPU_API(name) cuda##name

namespace tonic::gpu {

// Throws an Error of the form "CUDA could not ACTION: cause".
void require_success(cudaError_t status, const char* action);

}  // namespace tonic::gpu
