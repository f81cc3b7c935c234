// Activations to FP8 with a scale for each token. A block takes a row.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads) quantize(Matrix<T> x, Matrix<Fp8> out, float* scales) {
  begin_kernel();
  const int row = blockIdx.x;
  float abs_max = 0;
  for_my_columns<N>(x.cols, [&](int column) {
    for (const float value : load<N>(x[row] + column).values) abs_max = fmaxf(abs_max, fabsf(value));
  });
  const float scale = fp8_scale(block_reduce(abs_max, Max{}));

  if (threadIdx.x == 0) scales[row] = scale;
  for_my_columns<N>(x.cols, [&](int column) {
    const Floats<N> values = load<N>(x[row] + column);
    store(out[row] + column, each<N>([&](int i) { return values[i] / scale; }));
  });
}

}  // namespace

Kernel prepare(const Device& device, const Quantize& op) {
  return for_packing(op.x.dtype, op.x.cols, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("quantize", device, quantize<T, N>, block_per_row<N>(op.x), op.x, op.out, op.scales);
  });
}

}  // namespace tonic::gpu
