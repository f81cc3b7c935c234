// A GEMM's input on its way to FP8, through the norm if it has one. A block takes a row.

#include "backend/gpu/cuda/gemm/input_row.cuh"
#include "backend/gpu/cuda/gemm/kernels.h"

namespace tonic::gpu {
namespace {

__global__ void __launch_bounds__(kMostNormThreads)
    quantize_input(const __grid_constant__ InputRows rows, Matrix<Fp8> out, float* scales) {
  InputRow<kNormRuns> row(rows);
  begin_kernel();
  row.take(blockIdx.x, &shared_memory<Bf16>(), /*stores=*/true);
  const float scale =
      row.quantize([&](int column, uint2 run) { *reinterpret_cast<uint2*>(out[blockIdx.x] + column) = run; });
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
}

}  // namespace

bool fits_quantize_input(const Quantize& op) { return fits_input_row(op.x); }

Kernel prepare_quantize_input(const Device& device, const QuantizedNorm& op) {
  const Tensor& x = op.quantize.x;
  return bind_kernel("quantize_input", device, quantize_input,
                     {blocks(x.rows), norm_threads(x.cols), static_cast<int>(op.pre_norm.x().row_bytes())},
                     FusedLinear{op.pre_norm, op.quantize}, op.quantize.out, op.quantize.scales);
}

}  // namespace tonic::gpu
