#pragma once

// Scores with their indices as single integers, so that choosing the best is one maximum.

#include "backend/gpu/platform.cuh"

namespace tonic::gpu {

// An integer that orders as the float does. Adding zero folds -0 into +0.
__device__ __forceinline__ uint32_t ordinal(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

// Larger for a higher score, then for a lower index. Never zero, even for NaN.
__device__ __forceinline__ uint64_t rank_of(float score, int index) {
  return uint64_t{ordinal(score)} << 32 | ~static_cast<uint32_t>(index);
}

__device__ __forceinline__ int index_of(uint64_t rank) { return ~static_cast<uint32_t>(rank); }

// For taking ranks from the best down: `rank` if it comes after `previous` (zero at first), or else zero.
__device__ __forceinline__ uint64_t rank_after(uint64_t previous, uint64_t rank) {
  return previous == 0 || rank < previous ? rank : 0;
}

}  // namespace tonic::gpu
