#pragma once

// What the tensor-core kernels for attention's gradient share.

#include "backend/gpu/cuda/attention/online_softmax.cuh"

namespace tonic::gpu {

// Recomputes a weight from its score and its query's QueryStatistic::shift.
__device__ __forceinline__ float weight_of(float score, float scale, float shift) {
  return fast_exp2(fmaf(score, scale * kLog2E, shift));
}

// The statistics of a block of queries, in shared memory.
template <int kCount>
struct QueryStatistics {
  float shifts[kCount];
  float deltas[kCount];

  // Starts a cp.async of one query's, or of zeros from `count` on.
  __device__ __forceinline__ void start_copy(int query, const QueryStatistic* first, int count) {
    const QueryStatistic* source = first + min(query, count - 1);
    const int bytes = query < count ? 4 : 0;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shifts + query)),
                 "l"(&source->shift), "r"(bytes));
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(deltas + query)),
                 "l"(&source->delta), "r"(bytes));
  }
};

// Masks a warp's transposed scores. Its keys start at a place in their tile, and its queries at a position.
// Hidden keys are left to scale_key_rows().
template <int kRows, int kCols, class T>
__device__ __forceinline__ void mask_queries(WarpTile<kRows, kCols>& scores,
                                             const AttentionGradOperands<T>& op, const Tile& tile,
                                             int first_place, int first_query) {
  mask_edges(scores, first_query, [&](int row) { return op.queries_seeing(tile, first_place + row); });
}

// Turns them into weights.
template <int kRows, int kCols>
__device__ __forceinline__ void weigh_queries(WarpTile<kRows, kCols>& scores, float scale,
                                              const QueryStatistics<kCols>& statistics) {
  scores.for_each(
      [&](float& score, int, int j) { score = weight_of(score, scale, statistics.shifts[scores.col(j)]); });
}

// Scales a warp's rows of d_k or d_v. Those of hidden keys, which nothing masked, become zero.
template <int kRows, int kDim, class T>
__device__ __forceinline__ void scale_key_rows(WarpTile<kRows, kDim>& gradient, float factor,
                                               const AttentionGradOperands<T>& op, const Tile& tile,
                                               int first_place) {
#pragma unroll
  for (int i = 0; i < gradient.kMyRows; ++i) {
    const bool hidden = op.is_hidden(tile.first_row + min(first_place + gradient.row(i), tile.rows - 1));
#pragma unroll
    for (float& value : gradient.values[i]) value = hidden ? 0 : value * factor;
  }
}

}  // namespace tonic::gpu
