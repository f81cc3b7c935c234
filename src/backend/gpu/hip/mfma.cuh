#pragma once

// The matrix cores. Every kernel uses the 16 x 16 instructions, in which lane l holds
//
//   of a and of b:   line l % 16, at the (l / 16)-th quarter of the depth
//   of the sums:     a's lines 4 (l / 16) to 4 (l / 16) + 3, with b's line l % 16

#include <array>
#include <bit>

#include "backend/gpu/platform.cuh"

namespace tonic::gpu {

constexpr int kMfmaLines = 16;
constexpr int kQuarters = kWave / kMfmaLines;

// What a lane moves at once.
using Chunk = uint32_t __attribute__((vector_size(16)));
constexpr int kChunkBytes = sizeof(Chunk);

using Sums = float __attribute__((vector_size(16)));

__device__ __forceinline__ int my_line() { return threadIdx.x % kMfmaLines; }
__device__ __forceinline__ int my_quarter() { return lane_index() / kMfmaLines; }

// Moves a value that every lane has to scalar registers, so that branches and addresses using it are cheap.
template <class T>
__device__ __forceinline__ T uniform(const T& value) {
  auto words = std::bit_cast<std::array<int, sizeof(T) / 4>>(value);
  for (int& word : words) word = __builtin_amdgcn_readfirstlane(word);
  return std::bit_cast<T>(words);
}

// The compiler moves no load or matrix instruction across this. Otherwise it delays loads to save registers.
__device__ __forceinline__ void keep_order() {
  constexpr int kVectorAndScalarAlu = 2 | 4;
  __builtin_amdgcn_sched_barrier(kVectorAndScalarAlu);
}

// Waits for this wave's loads from global memory.
__device__ __forceinline__ void finish_loads() {
  constexpr int kOnlyVmcnt = 0x0f70;
  __builtin_amdgcn_s_waitcnt(kOnlyVmcnt);
}

// sums + a b', over 64 bytes of depth. An instruction takes eight bytes from a lane, so the first has the low
// half of every chunk and the second the high half.
template <class T>
__device__ __forceinline__ Sums multiply_add(Chunk a, Chunk b, Sums sums) {
  using Halves = int64_t __attribute__((vector_size(16)));
  using Bf16s = int16_t __attribute__((vector_size(8)));
  using F16s = F16 __attribute__((vector_size(8)));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t x = std::bit_cast<Halves>(a)[half];
    const int64_t y = std::bit_cast<Halves>(b)[half];
    if constexpr (std::is_same_v<T, Fp8>) {
      sums = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(x, y, sums, 0, 0, 0);
    } else if constexpr (std::is_same_v<T, F16>) {
      sums = __builtin_amdgcn_mfma_f32_16x16x16f16(std::bit_cast<F16s>(x), std::bit_cast<F16s>(y), sums, 0, 0,
                                                   0);
    } else {
      sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(std::bit_cast<Bf16s>(x), std::bit_cast<Bf16s>(y), sums,
                                                       0, 0, 0);
    }
  }
  return sums;
}

// On gfx942 these are single instructions.
template <class T>
__device__ __forceinline__ T load_unaligned(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
__device__ __forceinline__ void store_unaligned(void* target, const T& value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// The low (0) or high (1) halves of two words, as one word.
__device__ __forceinline__ uint32_t halves_of(uint32_t first, uint32_t second, int half) {
  return __builtin_amdgcn_perm(second, first, half == 0 ? 0x05040100 : 0x07060302);
}

// The card deals blocks in turn to its eight dies, each with its own L2 cache. This renumbers them so that a
// die gets runs of 32, about as many as it works on at once, and neighbours share what they read.
__device__ __forceinline__ int block_by_die() {
  constexpr int kDies = 8;
  constexpr int kRound = 32 * kDies;
  const int first = blockIdx.x / kRound * kRound;
  const int count = min(kRound, static_cast<int>(gridDim.x) - first);
  const int die = blockIdx.x % kDies;
  return first + die * (count / kDies) + min(die, count % kDies) + blockIdx.x % kRound / kDies;
}

}  // namespace tonic::gpu
