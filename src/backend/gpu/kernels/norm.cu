// The RMS and layer norms. A block takes a row. Sums run along a thread's runs, then up block_reduce's tree.

#include "backend/gpu/kernels/held_row.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kHeldRuns = 4;

// The residual is added before the norm if there is a `sum`, and otherwise after it.
template <class T, int N, int kRuns, bool kCentered>
__global__ void __launch_bounds__(kMaxThreads)
    norm(Matrix<T> x, const T* gain, const T* bias, Matrix<T> residual, Matrix<T> sum, Matrix<T> out,
         float gain_offset, float eps, int64_t ahead) {
  // The gain is read last, for want of registers. In a step of few rows, nothing else has cached it.
  if (kRuns > 0 && gain != nullptr && blockIdx.x == 0 && threadIdx.x == 0) prefetch(gain, x.cols * sizeof(T));
  begin_kernel();
  const int width = x.cols;
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
    const auto own = hold_row<N, kRuns>(x, row, width);
    const auto other = hold_row<N, kRuns>(residual, row, width);
    prefetch_rows<kRuns>(row + ahead, width, 0, x, residual);
    const auto input = hold<N, kRuns>(width, [&](Run run) {
      if (!sum) return own(run);
      const Floats<N> both = rounded<T>(own(run) + other(run));
      store(sum[row] + run.column, both);
      return both;
    });

    float centre = 0;
    if constexpr (kCentered) {
      for_my_runs<N, kRuns>(width, [&](Run run) { centre += sum_of(input(run)); });
      centre = block_reduce(centre, Sum{}) / width;
    }
    const auto centred = hold<N, kRuns>(width, [&](Run run) { return input(run) - centre; });
    float squares = 0;
    for_my_runs<N, kRuns>(width, [&](Run run) { squares = add_dot(squares, centred(run), centred(run)); });
    const float factor = rsqrtf(block_reduce(squares, Sum{}) / width + eps);

    for_my_runs<N, kRuns>(width, [&](Run run) {
      Floats<N> result = centred(run) * factor;
      if (gain != nullptr) result = result * (load<N>(gain + run.column) + gain_offset);
      if (bias != nullptr) result = result + load<N>(bias + run.column);
      if (residual && !sum) result = rounded<T>(result) + load<N>(residual[row] + run.column);
      store(out[row] + run.column, result);
    });
  }
}

}  // namespace

Kernel prepare(const Device& device, const Norm& op) { return prepare(device, ResidualNorm{.norm = op}); }

Kernel prepare(const Device& device, const ResidualNorm& fused) {
  const Norm& op = fused.norm;
  return for_row_holding<kHeldRuns>(op.x, [&]<class T, int N, int kRuns>(Holding<T, N, kRuns>, int threads) {
    return bind_kernel(op.centered ? "layer_norm" : "rms_norm", device,
                       op.centered ? norm<T, N, kRuns, true> : norm<T, N, kRuns, false>,
                       grid_of_rows(op.x, threads), fused.x(), op.gain, op.bias, fused.residual(),
                       fused.before.out, fused.out(), op.gain_offset, op.eps,
                       rows_ahead(op.x) / (fused.residual() ? 4 : 1));
  });
}

}  // namespace tonic::gpu
