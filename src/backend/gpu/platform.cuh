#pragma once

// What the kernels in this folder know of the GPU. A vendor's header supplies, in tonic::gpu:
//
//   kWave                      lanes that run in lockstep
//   kResidentLargestBlocks     how many blocks of kMaxThreads a multiprocessor holds
//   shuffle, shuffle_xor       one 32-bit word from another lane
//   ballot                     a bit from each lane
//   pack_bf16, pack_f16        two floats, rounded into one word
//   pack_fp8                   four floats likewise
//   max_of_halves              of two words, each taken as two unsigned 16-bit numbers
//   prefetch                   asks for whole 16-byte units to be brought into the L2 cache
//   fast_exp2, fast_reciprocal one instruction each; subnormals count as zero
//   wait_for_earlier_kernels   until their writes are visible
//   admit_next_kernel          lets it start, up to its own wait
//   enqueue, allow_shared      the host's side of a launch
//
// It may also supply an Fp8 and an F16 of its own, so kernels never look inside those. They have 64 KB of
// shared memory.

#include <cstddef>

#ifdef TONIC_WITH_HIP
#include "backend/gpu/hip/platform.cuh"
#else
#include "backend/gpu/cuda/platform.cuh"
#endif

namespace tonic::gpu {

constexpr int kMaxThreads = 1024;

// The first statement of a kernel. The next kernel's launch, and any of its loads that do not depend on this
// one, then overlap this kernel's work.
__device__ __forceinline__ void begin_kernel() {
  admit_next_kernel();
  wait_for_earlier_kernels();
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWave; }
__device__ __forceinline__ int wave_index() { return threadIdx.x / kWave; }

// The block's Grid::shared_bytes.
template <class Layout>
__device__ __forceinline__ Layout& shared_memory() {
  extern __shared__ __align__(128) std::byte dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

}  // namespace tonic::gpu
