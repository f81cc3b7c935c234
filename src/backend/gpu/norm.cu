// The RMS and layer norms and their gradient. A block takes a row. Each sum runs along a thread's runs and
// then up block_reduce's tree.
//
// With y = x * r * gain, where x has lost its mean if it is centered and r = 1 / sqrt(mean(x^2) + eps):
//   d_gain = d_y * x * r        d_x = r * g - r^3 * mean(g * x) * x,  where g = d_y * gain
// and a centered norm also takes d_x's mean, r * mean(g), from it.

#include "backend/gpu/column_sums.cuh"
#include "backend/gpu/held_row.cuh"
#include "backend/gpu/kernels.h"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kHeldRuns = 4;

template <int N, int kRuns, bool kCentered, class Input>
__device__ __forceinline__ float centre_of(int width, const Input& input) {
  if (!kCentered) return 0;
  float sum = 0;
  for_my_runs<N, kRuns>(width, [&](Run run) { sum += sum_of(input(run)); });
  return block_reduce(sum, Sum{}) / width;
}

// The residual is added before the norm if there is a `sum`, and otherwise after it.
template <class T, int N, int kRuns, bool kCentered>
__global__ void __launch_bounds__(kSummingThreads)
    norm(Matrix<T> x, Matrix<T> gain, const T* bias, Matrix<T> residual, Matrix<T> sum, Matrix<T> out,
         float eps) {
  begin_kernel();
  const int width = x.cols;
#pragma unroll 1
  for (int row = blockIdx.x; row < x.rows; row += gridDim.x) {
    const auto own = hold_row<N, kRuns>(x, row, width);
    const auto other = hold_row<N, kRuns>(residual, row, width);
    const auto gains = hold_row<N, kRuns>(gain, 0, width);
    const auto input =
        hold<N, kRuns>(width, [&](Run run) { return sum ? rounded<T>(own(run) + other(run)) : own(run); });
    const float centre = centre_of<N, kRuns, kCentered>(width, input);

    float squares = 0;
    for_my_runs<N, kRuns>(width, [&](Run run) {
      if (sum) store(sum[row] + run.column, input(run));
      squares = add_dot(squares, input(run) - centre, input(run) - centre);
    });
    const float factor = rsqrtf(block_reduce(squares, Sum{}) / width + eps);

    for_my_runs<N, kRuns>(width, [&](Run run) {
      Floats<N> result = (input(run) - centre) * factor;
      if (gain) result = result * gains(run);
      if (bias != nullptr) result = result + load<N>(bias + run.column);
      store(out[row] + run.column, residual && !sum ? rounded<T>(result) + other(run) : result);
    });
  }
}

template <class T, int N, int kRuns, bool kCentered>
__global__ void __launch_bounds__(kSummingThreads)
    norm_grad(Matrix<T> d_out, Matrix<T> x, const T* gain, Matrix<T> addend, Matrix<T> d_x, float* partials,
              float eps) {
  begin_kernel();
  const int width = x.cols;
  const auto with_gain = [&](const Floats<N>& values, Run run) {
    return gain == nullptr ? values : values * load<N>(gain + run.column);
  };
  ColumnSums<N, kRuns> d_gain(partials, width);
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
    const auto input = hold_row<N, kRuns>(x, row, width);
    const auto d_y = hold_row<N, kRuns>(d_out, row, width);
    const auto other = hold_row<N, kRuns>(addend, row, width);
    const float centre = centre_of<N, kRuns, kCentered>(width, input);

    Floats<kCentered ? 3 : 2> totals{};  // Of x^2, g * x and g.
    for_my_runs<N, kRuns>(width, [&](Run run) {
      const Floats<N> values = input(run) - centre;
      const Floats<N> g = with_gain(d_y(run), run);
      totals[0] = add_dot(totals[0], values, values);
      totals[1] = add_dot(totals[1], g, values);
      if constexpr (kCentered) totals[2] += sum_of(g);
    });
    const auto means = block_reduce(totals, Sum{}) * (1.0F / width);
    const float r = rsqrtf(means[0] + eps);

    for_my_runs<N, kRuns>(width, [&](Run run) {
      const Floats<N> values = input(run) - centre;
      const Floats<N> scaled = d_y(run) * r;
      Floats<N> gradient = with_gain(scaled, run) - values * (r * r * r * means[1]);
      if constexpr (kCentered) gradient = gradient - r * means[2];
      store(d_x[row] + run.column, gradient + other(run));
      d_gain.add(row, run.index, run.column, scaled * values);
    });
  }
  for_my_runs<N, kRuns>(width, [&](Run run) { d_gain.flush(run.index, run.column); });
}

}  // namespace

Kernel prepare(const Device& device, const Norm& op) {
  return for_holding<kHeldRuns, kSummingThreads>(
      op.x.dtype, op.x.cols, op.x.cols, [&]<class T, int N, int kRuns>(Holding<T, N, kRuns>, int threads) {
        // Blocks of a single wave would finish faster than the GPU can start them.
        const int64_t count = threads == kWave && op.x.rows > 8192 ? op.x.rows / 4 : op.x.rows;
        return bind_kernel(op.centered ? "layer_norm" : "rms_norm", device,
                           op.centered ? norm<T, N, kRuns, true> : norm<T, N, kRuns, false>,
                           {blocks(count), threads}, op.x, op.gain, op.bias,
                           op.sum ? op.add_before : op.add_after, op.sum, op.out, op.eps);
      });
}

Kernel prepare(const Device& device, const NormGrad& op) {
  return for_holding<kHeldRuns, kSummingThreads>(
      op.x.dtype, op.x.cols, op.x.cols, [&]<class T, int N, int kRuns>(Holding<T, N, kRuns>, int threads) {
        const Partials partials{persistent_blocks(device, op.x.rows, threads), op.x.cols};
        std::vector kernels = {
            bind_kernel(op.centered ? "layer_norm_grad" : "rms_norm_grad", device,
                        op.centered ? norm_grad<T, N, kRuns, true> : norm_grad<T, N, kRuns, false>,
                        {blocks(partials.rows), threads}, op.d_out, op.x, op.gain, op.addend, op.d_x,
                        Workspace{}, op.eps)};
        if (op.d_gain) kernels.push_back(add_partials(device, partials, op.d_gain));
        if (op.d_bias) kernels.push_back(prepare(device, BiasGrad{op.d_out, op.d_bias}));
        return in_turn(std::max(partials.bytes(), kernels.back().workspace_bytes), kernels);
      });
}

}  // namespace tonic::gpu
