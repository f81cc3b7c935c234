// Sampling and the likeliest tokens for a large vocabulary, with a cluster of eight blocks for each row.

#include <cooperative_groups.h>

#include "backend/gpu/cuda/kernels.h"
#include "backend/gpu/kernels/sampling.cuh"

namespace tonic::gpu {
namespace {

class RowCluster {
 public:
  static constexpr int kBlocks = 8;
  static constexpr int kThreads = 512;

  // Each block writes its result to all of them, so none reads from a block that may have left. Results
  // alternate between two places, since a block can be one reduction ahead of another.
  template <class T, class Combine>
  __device__ T reduce(T value, Combine combine) {
    __shared__ T of_block[2][kBlocks];
    const auto cluster = cooperative_groups::this_cluster();
    T* results = of_block[reductions_ % 2];
    value = block_reduce(value, combine);
    if (reductions_++ == 0) cluster.sync();  // Every block has started.
    if (threadIdx.x < kBlocks) *cluster.map_shared_rank(results + cluster.block_rank(), threadIdx.x) = value;
    cluster.sync();
    return wave_reduce<kBlocks>(results[lane_index() % kBlocks], combine);
  }

 private:
  int reductions_ = 0;
};

template <class T, int N>
__global__ void __launch_bounds__(RowCluster::kThreads) __cluster_dims__(RowCluster::kBlocks)
    cluster_sample(Matrix<T> logits, const SamplingControls* controls, int32_t* tokens) {
  sample_row<T, N, RowCluster>(logits, controls, tokens);
}

template <class T, int N>
__global__ void __launch_bounds__(RowCluster::kThreads) __cluster_dims__(RowCluster::kBlocks)
    cluster_top_tokens(Matrix<T> logits, const float* log_sums, const SamplingControls* controls,
                       Matrix<int32_t> tokens, Matrix<float> logprobs) {
  list_top_tokens<T, N, RowCluster>(logits, log_sums, controls, tokens, logprobs);
}

Grid cluster_grid(const Tensor& logits) {
  return {blocks(logits.rows * RowCluster::kBlocks), RowCluster::kThreads};
}

}  // namespace

Kernel prepare_cluster_sample(const Device& device, const Sample& op) {
  return for_packing(op.logits.dtype, op.logits.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("cluster_gumbel_max", device, cluster_sample<T, N>, cluster_grid(op.logits), op.logits,
                       op.controls, op.tokens);
  });
}

Kernel prepare_cluster_sample(const Device& device, const TopTokens& op) {
  return for_packing(op.logits.dtype, op.logits.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("cluster_top_tokens", device, cluster_top_tokens<T, N>, cluster_grid(op.logits),
                       op.logits, op.log_sums, op.controls, op.tokens, op.logprobs);
  });
}

}  // namespace tonic::gpu
