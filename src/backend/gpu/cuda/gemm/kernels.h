#pragma once

// Our GEMMs on Hopper's tensor cores, all with results in bf16. Each kernel says which ops it can run at all,
// and table.cpp says which one is worth running. Those that can run the same op give the same bits, so the
// number of rows may choose among them.

#include "backend/gpu/device.h"
#include "ops/backend.h"

namespace tonic::gpu {

// Up to this many tokens, a GEMM is bound by reading its weights.
constexpr int64_t kSkinnyRows = 64;

// Dense, with that few tokens. It takes any part of a FusedLinear.
bool fits_skinny_gemm(const FusedLinear& op);
Kernel prepare_skinny_gemm(const Device& device, const FusedLinear& op);

// An encoded weight beside bf16 activations, with any number of tokens. It takes SwiGLU.
bool fits_widening_gemm(const FusedLinear& op);
Kernel prepare_widening_gemm(const Device& device, const FusedLinear& op);

// Whether TMA can copy these operands, and wgmma multiply them as they are. The rest need that.
inline bool are_direct(const Tensor& x, const Tensor& weight, const Tensor& out) {
  return out.dtype == DType::bf16 && x.dtype == weight.dtype && x.row_bytes() % 16 == 0 &&
         weight.row_bytes() % 16 == 0;
}

// Any number of tokens, with no other part.
Kernel prepare_tiled_gemm(const Device& device, const Linear& op);

// Whether a dense GEMM has no more tiles of 64 x 64 than there are SMs.
bool fits_one_wave(const Device& device, const Linear& op);

// Many tokens, with results in multiples of eight columns. It takes SwiGLU and its gradient, but no addend,
// and a weight's gradient only for experts.
Kernel prepare_large_gemm(const Device& device, const FusedLinear& op);
Kernel prepare_large_gemm(const Device& device, const GluInputGrad& op);
Kernel prepare_large_gemm(const Device& device, const LinearWeightGrad& op);

// The share of the GPU that its tiles keep usefully busy on a result of this size.
double large_gemm_occupancy(const Device& device, int64_t rows, int64_t cols);

// A GEMM's prologue alone, for any number of tokens. The norm may be absent.
bool fits_quantize_input(const Quantize& op);
Kernel prepare_quantize_input(const Device& device, const QuantizedNorm& op);

}  // namespace tonic::gpu
