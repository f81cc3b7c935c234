#pragma once

#include "backend/gpu/launch.cuh"

namespace tonic::gpu {

// Kernels that take either kind of cache get it a second time if it is FP8.
inline Tensor if_fp8(const Tensor& cache) { return cache.dtype == DType::fp8 ? cache : Tensor{}; }

// A page holds the key heads and then the value heads, each [kPageTokens, dim]. `head` counts through both.
template <class T>
__device__ __forceinline__ T* cached_head(Matrix<T> cache, int dim, int page, int head, int place) {
  return cache[page] + (head * kPageTokens + place) * dim;
}

}  // namespace tonic::gpu
