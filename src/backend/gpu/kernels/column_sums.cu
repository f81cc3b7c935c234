// Sums over rows: the second stage of every gain's gradient, and the gradients of biases and sinks.

#include "backend/gpu/kernels/column_sums.cuh"
#include "backend/gpu/kernels/gemm.cuh"
#include "backend/gpu/kernels/kernels.h"

namespace tonic::gpu {
namespace {

// A block sums a strip of columns, each of its threads taking every kDepth-th row of one of them.
constexpr int kStrip = 16;
constexpr int kDepth = kMaxThreads / kStrip;

__global__ void __launch_bounds__(kMaxThreads)
    sum_columns(const float* workspace, Partials partials, float* first, float* next, int64_t count) {
  begin_kernel();
  float* gradient = blockIdx.y == 0 ? first : next;
  if (gradient == nullptr) return;
  workspace += partials.first_column + blockIdx.y * partials.columns;
  __shared__ float sums[kDepth][kStrip];
  const int64_t column = int64_t{blockIdx.x} * kStrip + threadIdx.x % kStrip;
  const int depth = threadIdx.x / kStrip;
  float sum = 0;
  for (int64_t source = column; column < count && source < partials.columns; source += count) {
#pragma unroll 8
    for (int64_t row = depth; row < partials.rows; row += kDepth) {
      sum += workspace[row * partials.width + source];
    }
  }
  sums[depth][threadIdx.x % kStrip] = sum;
  __syncthreads();
  if (depth > 0 || column >= count) return;
  for (int other = 1; other < kDepth; ++other) sum += sums[other][threadIdx.x];
  gradient[column] += sum;
}

// Block (x, y) takes every gridDim.x-th row of expert y.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    bias_grad(Matrix<T> d_out, const int32_t* offsets, float* partials) {
  begin_kernel();
  const RowRun run = rows_of_expert(offsets, blockIdx.y, d_out.rows);
  for_my_columns<N>(d_out.cols, [&](int column) {
    Floats<N> sum{};
#pragma unroll 4
    for (int row = blockIdx.x; row < run.count; row += gridDim.x)
      sum = sum + load<N>(d_out[run.first + row] + column);
    store(partials + (blockIdx.x * gridDim.y + blockIdx.y) * d_out.cols + column, sum);
  });
}

constexpr int kSinkThreads = 256;

// Block (x, y) takes a run of tokens for head y, with a thread for each.
template <class T, int N>
__global__ void sink_grad(Matrix<T> d_out, Matrix<T> out, Matrix<float> log_sums, const T* sinks,
                          float* partials) {
  begin_kernel();
  const int head = blockIdx.y;
  const int dim = out.cols / log_sums.cols;
  float gradient = 0;
  if (const int64_t row = blockIdx.x * kSinkThreads + threadIdx.x; row < out.rows) {
    for (int column = head * dim; column < (head + 1) * dim; column += N) {
      gradient = add_dot(gradient, load<N>(d_out[row] + column), load<N>(out[row] + column));
    }
    gradient *= -expf(static_cast<float>(sinks[head]) - log_sums[row][head]);
  }
  gradient = block_reduce(gradient, Sum{});
  if (threadIdx.x == 0) partials[blockIdx.x * log_sums.cols + head] = gradient;
}

}  // namespace

Kernel add_partials(const Device& device, const Partials& partials, const Tensor& gradient,
                    const Tensor& next) {
  const int64_t count = std::max(gradient.count(), next.count());
  return bind_kernel("sum_columns", device, sum_columns,
                     {blocks(ceil_div(count, kStrip), next ? 2 : 1), kMaxThreads}, Workspace{}, partials,
                     gradient, next, count);
}

Kernel prepare(const Device& device, const BiasGrad& op) {
  return for_packing<Dtypes::library>(op.d_out.dtype, op.d_out.cols, [&]<class T, int N>(Packing<T, N>) {
    const int threads = threads_for(op.d_out.cols / N);
    const int64_t experts = op.d_bias.count() / op.d_out.cols;
    const Partials partials{ceil_div(std::min<int64_t>(op.d_out.rows, 4 * device.multiprocessors), experts),
                            op.d_bias.count()};
    return in_turn(partials.bytes(),
                   {bind_kernel("bias_grad", device, bias_grad<T, N>,
                                {blocks(partials.rows, experts), threads}, op.d_out, op.offsets, Workspace{}),
                    add_partials(device, partials, op.d_bias)});
  });
}

Kernel prepare(const Device& device, const SinkGrad& op) {
  return for_packing<Dtypes::library>(
      op.out.dtype, op.out.cols / op.sinks.cols, [&]<class T, int N>(Packing<T, N>) {
        const Partials partials{ceil_div(op.out.rows, kSinkThreads), op.sinks.cols};
        return in_turn(partials.bytes(), {bind_kernel("sink_grad", device, sink_grad<T, N>,
                                                      {blocks(partials.rows, partials.width), kSinkThreads},
                                                      op.d_out, op.out, op.log_sums, op.sinks, Workspace{}),
                                          add_partials(device, partials, op.d_sinks)});
      });
}

}  // namespace tonic::gpu
