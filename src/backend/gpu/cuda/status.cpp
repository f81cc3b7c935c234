#include "backend/gpu/cuda/status.h"

#include "core/error.h"

namespace tonic::gpu {

void require_success(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA could not {}: {}", action, cudaGetErrorString(status));
}

}  // namespace tonic::gpu
