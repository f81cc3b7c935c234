#pragma once

// Reductions over a wave or a block. Each is a fixed tree, and every thread receives the result.

#include <array>
#include <bit>

#include "backend/gpu/platform.cuh"

namespace tonic::gpu {

struct Sum {
  template <class T>
  __device__ T operator()(const T& a, const T& b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Over each aligned group of kLanes lanes.
template <int kLanes = kWave, class T, class Combine>
__device__ __forceinline__ T wave_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(value);
    for (uint32_t& word : words) word = shuffle_xor(word, distance);
    value = combine(value, std::bit_cast<T>(words));
  }
  return value;
}

template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine, T identity = {}) {
  __shared__ T of_wave[kMaxThreads / kWave];
  value = wave_reduce(value, combine);
  if (blockDim.x == kWave) return value;
  __syncthreads();  // The last call's readers are done.
  if (lane_index() == 0) of_wave[wave_index()] = value;
  __syncthreads();
  return wave_reduce(lane_index() < blockDim.x / kWave ? of_wave[lane_index()] : identity, combine);
}

// The sum of this lane's value and those of the lanes before it.
__device__ __forceinline__ int wave_prefix_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWave; distance *= 2) {
    const int earlier = shuffle(value, max(lane_index() - distance, 0));
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The same over a block. Once in a kernel.
__device__ __forceinline__ int block_prefix_sum(int value) {
  __shared__ int of_wave[kMaxThreads / kWave];
  value = wave_prefix_sum(value);
  if (lane_index() == kWave - 1) of_wave[wave_index()] = value;
  __syncthreads();
  return value + wave_reduce(lane_index() < wave_index() ? of_wave[lane_index()] : 0, Sum{});
}

}  // namespace tonic::gpu
