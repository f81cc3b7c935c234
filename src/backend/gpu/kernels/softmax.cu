// Softmax and its gradient. A block takes a row. The maximum and each sum run along a thread's runs and then
// up block_reduce's tree.
//
//   d_x = out * (d_out - d_out . out)

#include <cfloat>

#include "backend/gpu/kernels/held_row.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kSoftmaxRuns = 4;

template <class T, int N, int kRuns>
__global__ void __launch_bounds__(kMaxThreads) softmax(Matrix<T> x, Matrix<T> out, int64_t ahead) {
  begin_kernel();
  const int width = x.cols;
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
    const auto input = hold_row<N, kRuns>(x, row, width);
    prefetch_rows<kRuns>(row + ahead, width, 0, x);

    float largest = -FLT_MAX;  // Finite, so that a row of minus infinities has weights of zero.
    for_my_runs<N, kRuns>(width, [&](Run run) {
      for (const float value : input(run).values) largest = fmaxf(largest, value);
    });
    largest = block_reduce(largest, Max{}, -FLT_MAX);

    const auto weights = hold<N, kRuns>(width, [&](Run run) {
      const Floats<N> below = input(run) - largest;
      return each<N>([&](int i) { return exp_for<T>(below[i]); });
    });
    float sum = 0;
    for_my_runs<N, kRuns>(width, [&](Run run) { sum += sum_of(weights(run)); });
    sum = block_reduce(sum, Sum{});

    const float factor = sum == 0 ? 0 : 1 / sum;
    for_my_runs<N, kRuns>(width, [&](Run run) { store(out[row] + run.column, weights(run) * factor); });
  }
}

template <class T, int N, int kRuns>
__global__ void __launch_bounds__(kMaxThreads) softmax_grad(Matrix<T> d_out, Matrix<T> out, Matrix<T> d_x) {
  begin_kernel();
  const int width = out.cols;
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < out.rows; row += gridDim.x) {
    const auto weights = hold_row<N, kRuns>(out, row, width);
    const auto d_weights = hold_row<N, kRuns>(d_out, row, width);

    float mean = 0;
    for_my_runs<N, kRuns>(width, [&](Run run) { mean = add_dot(mean, d_weights(run), weights(run)); });
    mean = block_reduce(mean, Sum{});
    for_my_runs<N, kRuns>(
        width, [&](Run run) { store(d_x[row] + run.column, weights(run) * (d_weights(run) - mean)); });
  }
}

}  // namespace

Kernel prepare(const Device& device, const Softmax& op) {
  return for_row_holding<kSoftmaxRuns>(
      op.x, [&]<class T, int N, int kRuns>(Holding<T, N, kRuns>, int threads) {
        return bind_kernel("softmax", device, softmax<T, N, kRuns>, grid_of_rows(op.x, threads), op.x, op.out,
                           rows_ahead(op.x));
      });
}

Kernel prepare(const Device& device, const SoftmaxGrad& op) {
  return for_row_holding<kSoftmaxRuns>(
      op.out, [&]<class T, int N, int kRuns>(Holding<T, N, kRuns>, int threads) {
        return bind_kernel("softmax_grad", device, softmax_grad<T, N, kRuns>, grid_of_rows(op.out, threads),
                           op.d_out, op.out, op.d_x);
      });
}

}  // namespace tonic::gpu
