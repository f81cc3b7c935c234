// Log-probabilities and their gradient. A block takes a row. Each thread keeps a running maximum and sum over
// its own columns, and block_reduce merges them. The gradient's pass finds the row still in the L2 cache.

#include <cfloat>

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

// Calls visit(column, values) as for_my_columns would, with several loads in flight ahead of it.
template <int N, class T, class Visit>
__device__ __forceinline__ void stream_row(const T* row, int width, Visit visit) {
  constexpr int kAhead = 2;
  constexpr int kStride = kMaxThreads * N;
  for (int first = threadIdx.x * N; first < width; first += kAhead * kStride) {
    Stored<T, N> loaded[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i * kStride < width)
        loaded[i] = *reinterpret_cast<const Stored<T, N>*>(row + first + i * kStride);
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i * kStride < width) visit(first + i * kStride, loaded[i].widened());
    }
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, kResidentLargestBlocks)
    cross_entropy(Matrix<T> logits, const int32_t* targets, Matrix<float> gradient_scale, float* logprobs,
                  float* log_sums, float z_loss, float sharpness) {
  begin_kernel();
  T* row = logits[blockIdx.x];
  const int target = targets[blockIdx.x];
  const bool is_class = target >= 0 && target < logits.cols;
  const float target_logit = threadIdx.x == 0 && is_class ? static_cast<float>(row[target]) : NAN;

  float largest = -FLT_MAX;
  float sum = 0;
  stream_row<N>(row, logits.cols, [&](int, const Floats<N>& x) {
    const float previous = largest;
    for (const float value : x.values) largest = fmaxf(largest, value);
    sum *= exp_for<T>((previous - largest) * sharpness);
    for (const float value : x.values) sum += exp_for<T>((value - largest) * sharpness);
  });
  const float row_largest = block_reduce(largest, Max{}, -FLT_MAX);
  const float row_sum = block_reduce(sum * exp_for<T>((largest - row_largest) * sharpness), Sum{});

  const float log_sum = row_largest * sharpness + logf(row_sum);
  if (threadIdx.x == 0) {
    logprobs[blockIdx.x] = target < 0 ? 0 : target_logit * sharpness - log_sum;
    if (log_sums != nullptr) log_sums[blockIdx.x] = log_sum;
  }
  if (!gradient_scale) return;

  const float row_scale = *gradient_scale[gradient_scale.rows == 1 ? 0 : blockIdx.x];
  const float scale = is_class ? row_scale * sharpness : target < 0 ? 0 : NAN;
  const float factor = scale * fmaf(2 * z_loss, log_sum, 1) / row_sum;
  stream_row<N>(row, logits.cols, [&](int column, const Floats<N>& x) {
    store(row + column, each<N>([&](int i) {
            return fmaf(exp_for<T>((x[i] - row_largest) * sharpness), factor,
                        column + i == target ? -scale : 0);
          }));
  });
}

}  // namespace

Kernel prepare(const Device& device, const CrossEntropy& op) {
  return for_packing<Dtypes::library>(op.logits.dtype, op.logits.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("cross_entropy", device, cross_entropy<T, N>, {blocks(op.logits.rows), kMaxThreads},
                       op.logits, op.targets, op.gradient_scale, op.logprobs, op.log_sums, op.z_loss,
                       1 / op.temperature);
  });
}

}  // namespace tonic::gpu
