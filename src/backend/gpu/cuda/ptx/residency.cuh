#pragma once

#include "backend/gpu/platform.cuh"

namespace tonic::gpu {

// A multiprocessor divides its memory between shared memory and cache to suit the kernel that finds it idle,
// and cannot change that while it is busy. This makes a kernel leave room for the blocks of others beside its
// own.
template <class... Parameters>
void leave_shared_for_others(void (*kernel)(Parameters...)) {
  require_success(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                       cudaSharedmemCarveoutMaxShared),
                  "reserve shared memory");
}

}  // namespace tonic::gpu
