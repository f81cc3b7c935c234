#pragma once

// Narrow floats to pairs of bf16, exactly. A code's sign goes on bf16's sign and the rest across the start of
// bf16's exponent. That gives the value, subnormals included, times a power of two, which one product undoes.

#include <cstdint>

namespace tonic::gpu {

__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  constexpr uint32_t kNegativeZeros = 0x80008000;
  return multiply_add_pairs(a, b, kNegativeZeros);
#endif
}

__device__ __forceinline__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  constexpr uint32_t kMinusOnes = 0xbf80bf80;
  return multiply_add_pairs(b, kMinusOnes, a);
}

// (bits & mask) | rest, in the one instruction that the compiler would not find with two constants.
__device__ __forceinline__ uint32_t merge_bits(uint32_t bits, uint32_t mask, uint32_t rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(rest));
  return bits;
}

// Bytes `first` and `first + 2`, each times the least bf16, 2^-133. As a bf16, an integer under 256 is either
// subnormal or has the least normal exponent, and those space their numbers alike.
__device__ __forceinline__ uint32_t spread_bytes(uint32_t bytes, int first) {
  return __byte_perm(bytes, 0, 0x4240 + 0x101 * first);
}

// The entries of a table of sixteen bytes that the low four nibbles name.
__device__ __forceinline__ uint32_t look_up_nibbles(uint64_t low, uint64_t high, uint32_t nibbles) {
  const auto in = [&](uint64_t half) { return __byte_perm(half, half >> 32, nibbles & 0x7777); };
  return __byte_perm(in(low), in(high), merge_bits(nibbles >> 1, 0x4444, 0x3210));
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
