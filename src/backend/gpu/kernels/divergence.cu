// Distillation's loss and its gradient. A block takes a row. Each thread sums the terms of its own columns,
// and block_reduce merges the sums. The gradient's pass computes each term again.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"
#include "ops/divergence.h"

namespace tonic::gpu {
namespace {

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    divergence(Matrix<T> logits, const float* log_sums, Matrix<T> teacher_logits,
               const float* teacher_log_sums, const int32_t* targets, Matrix<float> gradient_scale,
               float* scores, float beta, float sharpness) {
  begin_kernel();
  T* row = logits[blockIdx.x];
  if (targets[blockIdx.x] < 0) {
    if (threadIdx.x == 0) scores[blockIdx.x] = 0;
    if (gradient_scale)
      for_my_columns<1>(logits.cols, [&](int column) { row[column] = static_cast<T>(0.0F); });
    return;
  }
  const T* teacher_row = teacher_logits[blockIdx.x];
  const float log_sum = log_sums[blockIdx.x];
  const float teacher_log_sum = teacher_log_sums[blockIdx.x];
  const auto log_p = [&](int column) { return static_cast<float>(row[column]) * sharpness - log_sum; };
  const auto term = [&](int column) {
    const float log_q = static_cast<float>(teacher_row[column]) * sharpness - teacher_log_sum;
    return divergence_term(log_p(column), log_q, beta);
  };

  float value = 0;
  float slope = 0;
  for_my_columns<1>(logits.cols, [&](int column) {
    const DivergenceTerm one = term(column);
    value += one.value;
    slope += one.slope;
  });
  value = block_reduce(value, Sum{});
  slope = block_reduce(slope, Sum{});
  if (threadIdx.x == 0) scores[blockIdx.x] = -value;
  if (!gradient_scale) return;

  const float scale = *gradient_scale[gradient_scale.rows == 1 ? 0 : blockIdx.x] * sharpness;
  for_my_columns<1>(logits.cols, [&](int column) {
    row[column] = static_cast<T>(scale * (term(column).slope - expf(log_p(column)) * slope));
  });
}

}  // namespace

Kernel prepare(const Device& device, const Divergence& op) {
  return for_dtype(op.logits.dtype, [&]<class T>(T) {
    return bind_kernel("divergence", device, divergence<T>, block_per_row<1>(op.logits), op.logits,
                       op.log_sums, op.teacher_logits, op.teacher_log_sums, op.targets, op.gradient_scale,
                       op.scores, op.beta, 1 / op.temperature);
  });
}

}  // namespace tonic::gpu
