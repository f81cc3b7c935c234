// Sampling and the likeliest tokens, with a block for each row.

#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/kernels/sampling.cuh"

namespace tonic::gpu {
namespace {

struct OneBlock {
  static constexpr int kBlocks = 1;
  static constexpr int kThreads = kMaxThreads;

  __device__ auto reduce(auto value, auto combine) const { return block_reduce(value, combine); }
};

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    sample(Matrix<T> logits, const SamplingControls* controls, int32_t* tokens) {
  sample_row<T, N, OneBlock>(logits, controls, tokens);
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    top_tokens(Matrix<T> logits, const float* log_sums, const SamplingControls* controls,
               Matrix<int32_t> tokens, Matrix<float> logprobs) {
  list_top_tokens<T, N, OneBlock>(logits, log_sums, controls, tokens, logprobs);
}

}  // namespace

Kernel prepare(const Device& device, const Sample& op) {
  return for_packing(op.logits.dtype, op.logits.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("gumbel_max", device, sample<T, N>, {blocks(op.logits.rows), kMaxThreads}, op.logits,
                       op.controls, op.tokens);
  });
}

Kernel prepare(const Device& device, const TopTokens& op) {
  return for_packing(op.logits.dtype, op.logits.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("top_tokens", device, top_tokens<T, N>, {blocks(op.logits.rows), kMaxThreads},
                       op.logits, op.log_sums, op.controls, op.tokens, op.logprobs);
  });
}

}  // namespace tonic::gpu
