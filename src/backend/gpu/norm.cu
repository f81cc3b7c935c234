// The RMS and layer norms and their gradient. A block takes a row. Each sum runs along a thread's runs and
// then up block_reduce's tree.
//
// With y = x * r * gain, where x has lost its mean if it is centered and r = 1 / sqrt(mean(x^2) + eps):
//   d_gain = d_y * x * r        d_x = r * g - r^3 * mean(g * x) * x,  where g = d_y * gain
// and a centered norm also takes d_x's mean, r * mean(g), from it.
//
// The gradient's blocks stay resident, with the sums for d_gain and d_bias in registers. Where a row is too
// wide for that, each block keeps to one strip of its columns, and reads the others only for the means. The
// strips' blocks run side by side, so the L2 cache serves those reads.

#include "backend/gpu/column_sums.cuh"
#include "backend/gpu/held_row.cuh"
#include "backend/gpu/kernels.h"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kHeldRuns = 4;
constexpr int kMostStrips = 8;  // Each strip reads the whole row.

template <int N, int kRuns, bool kCentered, class Input>
__device__ __forceinline__ float centre_of(int width, const Input& input) {
  if (!kCentered) return 0;
  float sum = 0;
  for_my_runs<N, kRuns>(width, [&](Run run) { sum += sum_of(input(run)); });
  return block_reduce(sum, Sum{}) / width;
}

// The residual is added before the norm if there is a `sum`, and otherwise after it.
template <class T, int N, int kRuns, bool kCentered>
__global__ void __launch_bounds__(kMaxThreads)
    norm(Matrix<T> x, Matrix<T> gain, const T* bias, Matrix<T> residual, Matrix<T> sum, Matrix<T> out,
         float eps, int64_t ahead) {
  begin_kernel();
  const int width = x.cols;
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
    const auto own = hold_row<N, kRuns>(x, row, width);
    const auto other = hold_row<N, kRuns>(residual, row, width);
    prefetch_row<N>(x, row + ahead, width);
    prefetch_row<N>(residual, row + ahead, width);
    const auto stored =
        hold<N, kRuns>(width, [&](Run run) { return Stored<T, N>(sum ? own(run) + other(run) : own(run)); });
    const auto input = [&](Run run) { return stored(run).widened(); };
    const auto gains = hold_row<N, kRuns>(gain, 0, width);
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
      if (residual && !sum) result = rounded<T>(result) + load<N>(residual[row] + run.column);
      store(out[row] + run.column, result);
    });
  }
}

// Block (x, y) takes every gridDim.x-th row of strip y. A row of partials is d_gain's, and if centered then
// d_bias's.
template <class T, int N, int kRuns, bool kCentered>
__global__ void __launch_bounds__(kSummingThreads)
    norm_grad(Matrix<T> d_out, Matrix<T> x, const T* gain, Matrix<T> addend, Matrix<T> d_x, float* partials,
              float eps, int strip_width) {
  begin_kernel();
  const int row_width = x.cols;
  const int first = blockIdx.y * strip_width;
  const int width = min(strip_width, row_width - first);
  const auto with_gain = [&](const Floats<N>& values, int column) {
    return gain == nullptr ? values : values * load<N>(gain + column);
  };
  ColumnSums<N, kRuns> d_gain(partials + first, (kCentered ? 2 : 1) * row_width);
  ColumnSums<N, kRuns> d_bias(partials + row_width + first, 2 * row_width);
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
    const auto input = hold_row<N, kRuns>(x, row, width, first);
    const auto d_y = hold_row<N, kRuns>(d_out, row, width, first);
    for (const Matrix<T>& matrix : {x, d_out, addend}) prefetch_row<N>(matrix, row + gridDim.x, width, first);

    // The strip's mean is near enough to the row's for sums about it to lose little by cancellation.
    const float pivot = centre_of<N, kRuns, kCentered>(width, input);
    Floats<kCentered ? 4 : 2> totals{};  // Of x^2, g * x, g and x.
    const auto add_to_totals = [&](const Floats<N>& values, const Floats<N>& g) {
      totals[0] = add_dot(totals[0], values, values);
      totals[1] = add_dot(totals[1], g, values);
      if constexpr (kCentered) {
        totals[2] += sum_of(g);
        totals[3] += sum_of(values);
      }
    };
    for_my_runs<N, kRuns>(
        width, [&](Run run) { add_to_totals(input(run) - pivot, with_gain(d_y(run), first + run.column)); });
    for_my_columns<N>(row_width - width, [&](int elsewhere) {
      const int column = elsewhere < first ? elsewhere : elsewhere + width;
      add_to_totals(load<N>(x[row] + column) - pivot, with_gain(load<N>(d_out[row] + column), column));
    });
    const auto other = hold_row < N, kCentered ? 0 : kRuns > (addend, row, width, first);

    auto means = block_reduce(totals, Sum{}) * (1.0F / row_width);
    float centre = 0;
    if constexpr (kCentered) {
      centre = pivot + means[3];
      means[0] -= means[3] * means[3];
      means[1] -= means[3] * means[2];
    }
    const float r = rsqrtf(means[0] + eps);

    for_my_runs<N, kRuns>(width, [&](Run run) {
      const Floats<N> normalised = (input(run) - centre) * r;
      Floats<N> g = with_gain(d_y(run), first + run.column);
      if constexpr (kCentered) g = g - means[2];
      store(d_x[row] + first + run.column, (g - normalised * (r * means[1])) * r + other(run));
      d_gain.add(row, run.index, run.column, d_y(run) * normalised);
      if constexpr (kCentered) d_bias.add(row, run.index, run.column, d_y(run));
    });
  }
  for_my_runs<N, kRuns>(width, [&](Run run) {
    d_gain.flush(run.index, run.column);
    if constexpr (kCentered) d_bias.flush(run.index, run.column);
  });
}

template <class T, int N, int kRuns>
Kernel norm_grad_in_strips(const Device& device, const NormGrad& op, int64_t strips) {
  const int64_t width = op.x.cols;
  const int64_t strip_width = round_up(ceil_div(width, strips), N);
  const int threads = std::min(threads_for(ceil_div(strip_width, kHeldRuns * N)), kSummingThreads);
  const int64_t count = std::max<int64_t>(persistent_blocks(device, op.x.rows * strips, threads) / strips, 1);
  const Partials gains{count, (op.centered ? 2 : 1) * width, 0, width};

  std::vector kernels = {
      bind_kernel(op.centered ? "layer_norm_grad" : "rms_norm_grad", device,
                  op.centered ? norm_grad<T, N, kRuns, true> : norm_grad<T, N, kRuns, false>,
                  {blocks(count, strips), threads}, op.d_out, op.x, op.gain, op.addend, op.d_x, Workspace{},
                  op.eps, strip_width)};
  if (op.d_gain) kernels.push_back(add_partials(device, gains, op.d_gain));
  if (op.d_bias) {
    kernels.push_back(op.centered ? add_partials(device, {count, gains.width, width, width}, op.d_bias)
                                  : prepare(device, BiasGrad{op.d_out, op.d_bias}));
  }
  return in_turn(std::max(gains.bytes(), kernels.back().workspace_bytes), kernels);
}

}  // namespace

Kernel prepare(const Device& device, const Norm& op) {
  return for_row_holding<kHeldRuns>(op.x, [&]<class T, int N, int kRuns>(Holding<T, N, kRuns>, int threads) {
    return bind_kernel(op.centered ? "layer_norm" : "rms_norm", device,
                       op.centered ? norm<T, N, kRuns, true> : norm<T, N, kRuns, false>,
                       grid_of_rows(op.x, threads), op.x, op.gain, op.bias,
                       op.sum ? op.add_before : op.add_after, op.sum, op.out, op.eps, rows_ahead(op.x));
  });
}

Kernel prepare(const Device& device, const NormGrad& op) {
  return for_dtype<Dtypes::library>(op.x.dtype, [&]<class T>(T) {
    constexpr int N = 16 / sizeof(T);
    const int64_t strips = ceil_div(op.x.cols, kSummingThreads * kHeldRuns * N);
    if (op.x.cols % N == 0 && strips <= kMostStrips)
      return norm_grad_in_strips<T, N, kHeldRuns>(device, op, strips);
    return norm_grad_in_strips<T, 1, 0>(device, op, 1);
  });
}

}  // namespace tonic::gpu
