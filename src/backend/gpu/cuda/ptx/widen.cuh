#pragma once

// Narrow floats to pairs of bf16, exactly. A code's sign goes on bf16's sign and the rest across the start of
// bf16's exponent. That gives the value, subnormals included, times a power of two, which one product undoes.

#include <cstdint>

namespace tonic::gpu {

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  constexpr uint32_t kNegativeZeros = 0x80008000;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(kNegativeZeros));
#endif
  return a;
}

// Two of the eight bytes of a and b, each extended by its sign to sixteen bits.
__device__ __forceinline__ uint32_t signed_bytes(uint32_t a, uint32_t b, int low, int high) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x8080 + low * 0x11 + high * 0x1100));
  return a;
}

// Two of a word's four FP8 values. NaN becomes a finite number.
template <int kLow, int kHigh>
__device__ __forceinline__ uint32_t widen_fp8(uint32_t codes) {
  constexpr uint32_t kTwoTo120 = 0x7b807b80;
  return multiply_pairs(signed_bytes(codes, 0, kLow, kHigh) << 4 & 0x87f087f0, kTwoTo120);
}

__device__ __forceinline__ uint4 widen_eight_fp8(uint32_t low, uint32_t high) {
  return {widen_fp8<0, 1>(low), widen_fp8<2, 3>(low), widen_fp8<0, 1>(high), widen_fp8<2, 3>(high)};
}

// The two FP4 values in one of a word's bytes, still times 2^-126.
__device__ __forceinline__ uint32_t widen_fp4(uint32_t codes, int byte) {
  return signed_bytes(codes << 4, codes, byte, 4 + byte) << 2 & 0x81c081c0;
}

}  // namespace tonic::gpu
