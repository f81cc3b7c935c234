#pragma once

// What flash attention's forward and backward kernels share.

#include <type_traits>

#include "backend/gpu/attention.cuh"
#include "backend/gpu/cuda/warp_tiles.cuh"

namespace tonic::gpu {

// Keys are taken in blocks of this many, counted from the start of their sequence.
constexpr int kKeyBlock = 64;

// Runs consume(block, stage) for each block from `first` up to `end`, in order, while load(block, stage)
// fetches the following ones. Copies that were started before the call land with the first block.
template <int kStages, class Load, class Consume>
__device__ __forceinline__ void pipeline(int first, int end, Load load, Consume consume) {
  const auto start = [&](int block) {
    if (block < end) load(block, block % kStages);
    commit_copies();
  };
  for (int i = 0; i < kStages - 1; ++i) start(first + i);
  for (int block = first; block < end; ++block) {
    await_copies<kStages - 2>();
    start(block + kStages - 1);
    consume(block, block % kStages);
  }
}

template <int kDim>
struct KeyBlock {
  SharedRow<kDim> keys[kKeyBlock];
  SharedRow<kDim> values[kKeyBlock];

  // Positions from `end` on become zeros, whatever their slots in the cache hold.
  template <int kThreads>
  __device__ __forceinline__ void copy(const KeysAndValues<Bf16>& source, int block, int end, int dim) {
    const int first = block * kKeyBlock;
    copy_rows<kThreads>(keys, end - first, dim, [&](int row) { return source.key(first + row); });
    copy_rows<kThreads>(values, end - first, dim, [&](int row) { return source.value(first + row); });
  }
};

// Sets to -infinity each score whose query cannot see its key. behind(row, column) is how far the key is
// behind the query; over the tile it is at least `nearest` and at most `farthest`.
template <class Scores, class Behind>
__device__ __forceinline__ void mask(Scores& scores, int window, int nearest, int farthest, Behind behind) {
  if (nearest >= 0 && farthest < window) return;
  scores.for_each([&](float& score, int i, int j) {
    if (static_cast<unsigned>(behind(Scores::row(i), Scores::col(j))) >= window) score = -INFINITY;
  });
}

// Calls build(std::integral_constant) with the smallest compiled dimension that holds `dim`.
template <class Build>
Kernel for_head_dim(int dim, const Build& build) {
  if (dim <= 32) return build(std::integral_constant<int, 32>{});
  if (dim <= 64) return build(std::integral_constant<int, 64>{});
  return build(std::integral_constant<int, 128>{});
}

}  // namespace tonic::gpu
