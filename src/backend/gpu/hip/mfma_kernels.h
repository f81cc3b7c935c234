#pragma once

// Our matrix-core kernels. Those for one op give the same bits, so the number of rows may choose among them.

#include "backend/gpu/kernels/attention_problem.h"
#include "backend/gpu/kernels/gemm_problem.h"

namespace tonic::gpu {

// Offsets within a tile are 32 bits wide.
constexpr int64_t kMfmaRowBytesLimit = 8 << 20;

Kernel prepare_tiled_gemm(const Device& device, const GemmProblem& product);

// For what a Linear in bf16 can be.
Kernel prepare_skinny_gemm(const Device& device, const GemmProblem& product);

// For bf16 or f16, a positive scale, and head dimensions that are a multiple of eight, up to kWidestHead.
void add_mfma_attention(Steps& steps, const Device& device, const AttentionProblem& problem);
void add_mfma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem);

}  // namespace tonic::gpu
