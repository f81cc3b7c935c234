#pragma once

#include "backend/gpu/launch.cuh"

namespace tonic::gpu {

// A page holds the key heads and then the value heads, each as [kPageTokens, dim]. `head` counts through
// both.
template <class T>
__device__ __forceinline__ T* cached_head(Matrix<T> cache, int dim, int page, int head, int place) {
  return cache[page] + (head * kPageTokens + place) * dim;
}

}  // namespace tonic::gpu
