#pragma once

// NVIDIA's side of backend/gpu/platform.cuh, for compute capability 8.0 and later.

#include <cstdint>

#include <cuda_runtime.h>

#include "backend/gpu/cuda/card.h"
#include "backend/gpu/cuda/status.h"
#include "backend/gpu/device.h"
#include "core/floats.h"

namespace tonic::gpu {

constexpr int kWave = 32;

// How many blocks of 1,024 threads fit on an SM. Most consumer cards hold 1,536 threads.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int kResidentLargestBlocks = 2;
#else
constexpr int kResidentLargestBlocks = 1;
#endif

__device__ __forceinline__ uint32_t shuffle(uint32_t word, int lane) { return __shfl_sync(~0U, word, lane); }
__device__ __forceinline__ uint32_t shuffle_xor(uint32_t word, int mask) {
  return __shfl_xor_sync(~0U, word, mask);
}

__device__ __forceinline__ uint64_t ballot(bool vote) { return __ballot_sync(~0U, vote); }

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ uint32_t pack_fp8(float a, float b, float c, float d) {
#if __CUDA_ARCH__ < 890
  return Fp8(a).bits | Fp8(b).bits << 8 | Fp8(c).bits << 16 | Fp8(d).bits << 24;
#else
  uint32_t word;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
#endif
}

__device__ __forceinline__ uint32_t max_of_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same value, but the compiler cannot know it. What depends on it is then worked out where it is needed,
// instead of being held in registers throughout a loop.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

#if __CUDA_ARCH__ >= 900

__device__ __forceinline__ void prefetch(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Programmatic dependent launch. Every kernel waits, so waiting for the last one waits for them all.
__device__ __forceinline__ void wait_for_earlier_kernels() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}
__device__ __forceinline__ void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

#else

// One thread would take longer to ask for each line than it saves. Device::overlaps is false for this code.
__device__ __forceinline__ void prefetch(const void* /*address*/, int /*bytes*/) {}
__device__ __forceinline__ void wait_for_earlier_kernels() {}
__device__ __forceinline__ void admit_next_kernel() {}

#endif

template <class... Parameters>
void allow_shared(void (*kernel)(Parameters...), int bytes) {
  reserve_shared(reinterpret_cast<const void*>(kernel), bytes);
}

// A multiprocessor divides its memory between shared memory and cache to suit the kernel that finds it idle,
// and cannot change that while it is busy. This makes a kernel leave room for other kernels' blocks.
template <class... Parameters>
void leave_shared_for_others(void (*kernel)(Parameters...)) {
  require_success(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                       cudaSharedmemCarveoutMaxShared),
                  "reserve shared memory");
}

template <class... Parameters>
void enqueue(const Device& device, void (*kernel)(Parameters...), dim3 blocks, int threads, int shared_bytes,
             Parameters... arguments) {
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = device.overlaps;
  const cudaLaunchConfig_t config{.gridDim = blocks,
                                  .blockDim = dim3(threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                  .stream = static_cast<cudaStream_t>(device.stream),
                                  .attrs = &overlap,
                                  .numAttrs = 1};
  require_success(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace tonic::gpu
