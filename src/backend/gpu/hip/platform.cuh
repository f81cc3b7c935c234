#pragma once

// AMD's side of backend/gpu/platform.cuh, for gfx942.

#include <bit>
#include <cstdint>

#include <hip/hip_runtime.h>

#include "backend/gpu/device.h"
#include "backend/gpu/hip/runtime.h"
#include "core/floats.h"

namespace tonic::gpu {

constexpr int kWave = 64;
constexpr int kResidentLargestBlocks = 2;

// The instruction takes a byte address, and wraps it round the wave.
__device__ __forceinline__ uint32_t shuffle(uint32_t word, int lane) {
  return __builtin_amdgcn_ds_bpermute(lane * 4, word);
}
__device__ __forceinline__ uint32_t shuffle_xor(uint32_t word, int mask) {
  return shuffle(word, threadIdx.x ^ mask);
}

__device__ __forceinline__ uint64_t ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }

// A wave's lanes run in lockstep, so this only keeps the compiler from moving their accesses to LDS.
__device__ __forceinline__ void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

__device__ __forceinline__ float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
__device__ __forceinline__ float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// gfx942 has no instruction that rounds to bf16.
__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  return Bf16(low).bits | uint32_t{Bf16(high).bits} << 16;
}

// In kernels this stands in for tonic::F16, and converts in hardware.
using F16 = _Float16;

__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
  const F16 halves[] = {static_cast<F16>(low), static_cast<F16>(high)};
  return std::bit_cast<uint32_t>(halves);
}

// On the device, FP8 is the e4m3fnuz of half the value: see to_fnuz(). The instruction does not saturate.
__device__ __forceinline__ uint32_t pack_fp8(float a, float b, float c, float d) {
  constexpr float kMax = tonic::Fp8::kMax;
  const auto half = [](float value) { return (value > kMax ? kMax : value < -kMax ? -kMax : value) / 2; };
  const int low = __builtin_amdgcn_cvt_pk_fp8_f32(half(a), half(b), 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(half(c), half(d), low, true);
}

// In kernels this stands in for tonic::Fp8, and has the same values.
struct Fp8 {
  static constexpr float kMax = tonic::Fp8::kMax;

  uint8_t bits;

  Fp8() = default;
  __device__ explicit Fp8(float value) : bits(pack_fp8(value, 0, 0, 0)) {}
  __device__ explicit operator float() const { return 2 * __builtin_amdgcn_cvt_f32_fp8(bits, 0); }
};

__device__ __forceinline__ uint32_t max_of_halves(uint32_t a, uint32_t b) {
  using Halves = uint16_t __attribute__((vector_size(4)));
  const auto x = std::bit_cast<Halves>(a);
  const auto y = std::bit_cast<Halves>(b);
  return std::bit_cast<uint32_t>(x > y ? x : y);
}

__device__ __forceinline__ void prefetch(const void*, int) {}

// A kernel starts when the one before has finished.
__device__ __forceinline__ void wait_for_earlier_kernels() {}
__device__ __forceinline__ void admit_next_kernel() {}

// Any kernel may have all 64 KB.
template <class... Parameters>
void allow_shared(void (*)(Parameters...), int) {}

template <class... Parameters>
void enqueue(const Device& device, void (*kernel)(Parameters...), dim3 blocks, int threads, int shared_bytes,
             Parameters... arguments) {
  static_cast<void>(hipGetLastError());  // An earlier call's, which has been reported.
  hipLaunchKernelGGL(kernel, blocks, dim3(threads), shared_bytes, static_cast<hipStream_t>(device.stream),
                     arguments...);
  require_success(hipGetLastError(), "launch a kernel");
}

}  // namespace tonic::gpu
