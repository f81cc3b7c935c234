#pragma once

// Our tensor-core kernels, all for bf16 activations. Whether an op goes to them depends on dtypes and widths
// alone, never on the number of rows, and those that share an op give the same bits. So a model has one
// arithmetic.

#include "backend/gpu/attention_problem.h"

namespace tonic::gpu {

// Up to this many tokens, a product is bound by reading its weights.
constexpr int64_t kSkinnyRows = 64;

// From this many tokens for the average expert on, the large product is the faster.
constexpr int64_t large_expert_rows(DType dtype) { return dtype == DType::fp8 ? 112 : 192; }

// Whether a dense product has no more tiles of 64 x 64 than there are multiprocessors.
bool is_small_product(const Device& device, const Linear& op);

// For rows of x whose length is a multiple of 16 bytes, which the tensor copy engine needs.
Kernel prepare_wgmma_product(const Device& device, const Linear& op);

// For many rows, with that need of every matrix. They take SwiGLU but no addend, and a weight's gradient only
// for experts.
Kernel prepare_large_product(const Device& device, const Linear& op);
Kernel prepare_large_product(const Device& device, const LinearInputGrad& op);
Kernel prepare_large_product(const Device& device, const LinearWeightGrad& op);

// The share of the GPU that its tiles keep usefully busy on a result of this size.
double large_product_occupancy(const Device& device, int64_t rows, int64_t cols);

// Its one epilogue is SwiGLU, with no `out`.
Kernel prepare_mxfp4_product(const Device& device, const Linear& op);

// For head dimensions that are a multiple of eight, up to 128, in f16 too. The scale is positive.
void add_mma_attention(Steps& steps, const Device& device, const AttentionProblem& problem);

// For head dimensions 64 and 128.
Kernel prepare_decode_attention(const Device& device, const Attention& op);
void add_wgmma_attention(Steps& steps, const Device& device, const AttentionProblem& problem);
void add_wgmma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem);

}  // namespace tonic::gpu
