#pragma once

// Our GEMMs on the tensor cores. Each kernel says which ops it can run at all, and a family's table says
// which one is worth running. Those that can run the same op give the same bits, so the number of rows may
// choose among them.

#include "backend/gpu/kernels/gemm_problem.h"

namespace tonic::gpu {

// Up to this many tokens, a GEMM is bound by reading its weights.
constexpr int64_t kSkinnyRows = 64;

// Whether these operands can be copied 16 bytes at a time, and multiplied as they are.
inline bool are_direct(const Tensor& x, const Tensor& weight, const Tensor& out) {
  return out.dtype == DType::bf16 && x.dtype == weight.dtype && x.row_bytes() % 16 == 0 &&
         weight.row_bytes() % 16 == 0;
}

// Whether the weight can be copied so, and is encoded, beside bf16 activations.
inline bool is_widened(const Linear& op) {
  return op.weight.scales && op.x.dtype == DType::bf16 && op.weight.row_bytes() % 16 == 0;
}

// For any card.

// A weight that is widened, or a bf16 one with few tokens. It takes SwiGLU, and with few tokens any part of a
// FusedLinear.
bool fits_streaming_gemm(const FusedLinear& op);
Kernel prepare_streaming_gemm(const Device& device, const FusedLinear& op);

// Both factors in bf16, or both in FP8, with rows of a multiple of 16 bytes.
bool fits_mma_gemm(const GemmProblem& problem);
Kernel prepare_mma_gemm(const Device& device, const GemmProblem& problem);

// The rest are only for a Hopper. They take direct operands, unless they say otherwise.

// Dense, with few tokens. It takes any part of a FusedLinear.
bool fits_skinny_gemm(const FusedLinear& op);
Kernel prepare_skinny_gemm(const Device& device, const FusedLinear& op);

// A weight that is widened, dense, with one token. It takes any part of a FusedLinear.
bool fits_widening_one(const FusedLinear& op);
Kernel prepare_widening_one(const Device& device, const FusedLinear& op);

// A weight that is widened, with any number of tokens and an even number of outputs. It takes SwiGLU, and if
// dense a norm.
bool fits_widening_many(const FusedLinear& op);
Kernel prepare_widening_many(const Device& device, const FusedLinear& op);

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
