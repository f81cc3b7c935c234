// The RMS norm and its gradient. A block takes a row, and reads it twice: the second time from its own cache.
// The sum of squares runs along each thread's columns and then up block_reduce's tree.

#include "backend/gpu/kernels.h"
#include "backend/gpu/reduce.cuh"
#include "backend/gpu/rms.cuh"

namespace tonic::gpu {
namespace {

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    norm(Matrix<T> x, const T* gain, Matrix<T> add_before, Matrix<T> add_after, Matrix<T> sum, Matrix<T> out,
         float eps) {
  begin_kernel();
  const int row = blockIdx.x;
  const auto input = [&](int column) {
    const Floats<N> values = load<N>(x[row] + column);
    return add_before ? rounded<T>(values + load<N>(add_before[row] + column)) : values;
  };

  float squares = 0;
  for_my_columns<N>(x.cols, [&](int column) {
    const Floats<N> values = input(column);
    squares = add_dot(squares, values, values);
  });
  const float factor = inverse_rms(block_reduce(squares, Sum{}), x.cols, eps);

  for_my_columns<N>(x.cols, [&](int column) {
    const Floats<N> values = input(column);
    Floats<N> result = values * factor * load<N>(gain + column);
    if (add_after) result = rounded<T>(result) + load<N>(add_after[row] + column);
    if (add_before) store(sum[row] + column, values);
    store(out[row] + column, result);
  });
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    norm_grad(Matrix<T> d_out, Matrix<T> x, const T* gain, Matrix<T> addend, Matrix<T> d_x, float* partials,
              float eps) {
  begin_kernel();
  ColumnSums<N> d_gain(partials, x.cols, threadIdx.x * N);
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
    RmsGradient::Totals totals{};
    for_my_columns<N>(x.cols, [&](int column) {
      totals = RmsGradient::add(totals, load<N>(d_out[row] + column), load<N>(x[row] + column),
                                load<N>(gain + column));
    });
    const RmsGradient rule(block_reduce(totals, Sum{}), x.cols, eps);

    for_my_columns<N>(x.cols, [&](int column) {
      const Floats<N> d_y = load<N>(d_out[row] + column);
      const Floats<N> values = load<N>(x[row] + column);
      const Floats<N> gradient = rule.d_x(d_y, values, load<N>(gain + column));
      store(d_x[row] + column, addend ? gradient + load<N>(addend[row] + column) : gradient);
      d_gain.add(row, column, rule.d_gain(d_y, values));
    });
  }
  d_gain.flush();
}

// A block sums a strip of columns, each of its threads taking every kDepth-th row of one of them.
constexpr int kStrip = 16;
constexpr int kDepth = kMaxThreads / kStrip;

__global__ void __launch_bounds__(kMaxThreads)
    sum_columns(const float* partials, int count, int width, Matrix<float> d_gain) {
  begin_kernel();
  __shared__ float sums[kDepth][kStrip];
  const int column = blockIdx.x * kStrip + threadIdx.x % kStrip;
  const int depth = threadIdx.x / kStrip;
  float sum = 0;
  if (column < d_gain.cols) {
#pragma unroll 8
    for (int64_t row = depth; row < count; row += kDepth) sum += partials[row * width + column];
  }
  sums[depth][threadIdx.x % kStrip] = sum;
  __syncthreads();
  if (depth > 0 || column >= d_gain.cols) return;
  for (int other = 1; other < kDepth; ++other) sum += sums[other][threadIdx.x];
  d_gain[0][column] += sum;
}

}  // namespace

Kernel add_partials(const Device& device, int count, int width, int first_column, const Tensor& d_gain) {
  return bind("sum_columns", device, sum_columns, {blocks(ceil_div(d_gain.cols, kStrip)), kMaxThreads},
              Workspace{first_column * size_of(DType::f32)}, count, width, d_gain);
}

Kernel prepare(const Device& device, const Norm& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind("rms_norm", device, norm<T, N>, {blocks(op.x.rows), threads_for(op.x.cols / N)}, op.x,
                op.gain, op.add_before, op.add_after, op.sum, op.out, op.eps);
  });
}

Kernel prepare(const Device& device, const NormGrad& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    const int threads = threads_for(op.x.cols / N);
    const int count = persistent_blocks(device, op.x.rows, threads);
    return in_turn(count * op.d_gain.bytes(),
                   {bind("rms_norm_grad", device, norm_grad<T, N>, {blocks(count), threads}, op.d_out, op.x,
                         op.gain, op.addend, op.d_x, Workspace{}, op.eps),
                    add_partials(device, count, op.x.cols, 0, op.d_gain)});
  });
}

}  // namespace tonic::gpu
