// The RMS and layer norms and their gradient. A block takes a row, and after the first pass reads it from its
// own cache. Each sum runs along a thread's columns and then up block_reduce's tree.
//
// With y = x * r * gain, where x has lost its mean if it is centered and r = 1 / sqrt(mean(x^2) + eps):
//   d_gain = d_y * x * r        d_x = r * g - r^3 * mean(g * x) * x,  where g = d_y * gain
// and a centered norm also takes d_x's mean, r * mean(g), from it.

#include "backend/gpu/column_sums.cuh"
#include "backend/gpu/kernels.h"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

template <int N, bool kCentered, class Input>
__device__ __forceinline__ float centre_of(int width, Input input) {
  if (!kCentered) return 0;
  float sum = 0;
  for_my_columns<N>(width, [&](int column) { sum += sum_of(input(column)); });
  return block_reduce(sum, Sum{}) / width;
}

template <int N, class T>
__device__ __forceinline__ Floats<N> with_gain(const Floats<N>& x, const T* gain, int column) {
  return gain == nullptr ? x : x * load<N>(gain + column);
}

template <class T, int N, bool kCentered>
__global__ void __launch_bounds__(kMaxThreads)
    norm(Matrix<T> x, const T* gain, const T* bias, Matrix<T> add_before, Matrix<T> add_after, Matrix<T> sum,
         Matrix<T> out, float eps) {
  admit_next_kernel();
  if (gain != nullptr && threadIdx.x * N < x.cols) prefetch(gain + threadIdx.x * N);
  wait_for_earlier_kernels();
  const int row = blockIdx.x;
  const auto input = [&](int column) {
    const Floats<N> values = load<N>(x[row] + column);
    return add_before ? rounded<T>(values + load<N>(add_before[row] + column)) : values;
  };
  const float centre = centre_of<N, kCentered>(x.cols, input);

  float squares = 0;
  for_my_columns<N>(x.cols, [&](int column) {
    if (add_after) prefetch(add_after[row] + column);
    const Floats<N> values = input(column) - centre;
    squares = add_dot(squares, values, values);
  });
  const float factor = rsqrtf(block_reduce(squares, Sum{}) / x.cols + eps);

  for_my_columns<N>(x.cols, [&](int column) {
    const Floats<N> values = input(column);
    Floats<N> result = with_gain((values - centre) * factor, gain, column);
    if (bias != nullptr) result = result + load<N>(bias + column);
    if (add_after) result = rounded<T>(result) + load<N>(add_after[row] + column);
    if (add_before) store(sum[row] + column, values);
    store(out[row] + column, result);
  });
}

template <class T, int N, bool kCentered>
__global__ void __launch_bounds__(kMaxThreads)
    norm_grad(Matrix<T> d_out, Matrix<T> x, const T* gain, Matrix<T> addend, Matrix<T> d_x, float* partials,
              float eps) {
  begin_kernel();
  ColumnSums<N> d_gain(partials, x.cols, threadIdx.x * N);
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x) {
    // The barriers below would leave the memory idle, so the next row is always on its way.
    if (const int64_t next = row + gridDim.x; next < x.rows) {
      for_my_columns<N>(x.cols, [&](int column) {
        prefetch(d_out[next] + column);
        prefetch(x[next] + column);
        if (addend) prefetch(addend[next] + column);
      });
    }
    const float centre =
        centre_of<N, kCentered>(x.cols, [&](int column) { return load<N>(x[row] + column); });

    Floats<kCentered ? 3 : 2> totals{};  // Of x^2, g * x and g.
    for_my_columns<N>(x.cols, [&](int column) {
      const Floats<N> values = load<N>(x[row] + column) - centre;
      const Floats<N> g = with_gain(load<N>(d_out[row] + column), gain, column);
      totals[0] = add_dot(totals[0], values, values);
      totals[1] = add_dot(totals[1], g, values);
      if constexpr (kCentered) totals[2] += sum_of(g);
    });
    const auto means = block_reduce(totals, Sum{}) * (1.0F / x.cols);
    const float r = rsqrtf(means[0] + eps);

    for_my_columns<N>(x.cols, [&](int column) {
      const Floats<N> values = load<N>(x[row] + column) - centre;
      const Floats<N> d_y = load<N>(d_out[row] + column) * r;
      Floats<N> gradient = with_gain(d_y, gain, column) - values * (r * r * r * means[1]);
      if constexpr (kCentered) gradient = gradient - r * means[2];
      store(d_x[row] + column, addend ? gradient + load<N>(addend[row] + column) : gradient);
      d_gain.add(row, column, d_y * values);
    });
  }
  d_gain.flush();
}

}  // namespace

Kernel prepare(const Device& device, const Norm& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel(op.centered ? "layer_norm" : "rms_norm", device,
                       op.centered ? norm<T, N, true> : norm<T, N, false>,
                       {blocks(op.x.rows), threads_for(op.x.cols / N)}, op.x, op.gain, op.bias, op.add_before,
                       op.add_after, op.sum, op.out, op.eps);
  });
}

Kernel prepare(const Device& device, const NormGrad& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    const int threads = threads_for(op.x.cols / N);
    const Partials partials{persistent_blocks(device, op.x.rows, threads), op.x.cols};
    std::vector kernels = {bind_kernel(op.centered ? "layer_norm_grad" : "rms_norm_grad", device,
                                       op.centered ? norm_grad<T, N, true> : norm_grad<T, N, false>,
                                       {blocks(partials.rows), threads}, op.d_out, op.x, op.gain, op.addend,
                                       op.d_x, Workspace{}, op.eps)};
    if (op.d_gain) kernels.push_back(add_partials(device, partials, op.d_gain));
    return in_turn(partials.bytes(), kernels);
  });
}

}  // namespace tonic::gpu
