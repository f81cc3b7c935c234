#pragma once

// Hopper's kernels for attention and sampling. Whether an op goes to them depends on dtypes and widths alone,
// and attention kernels that share an op give the same bits.

#include "backend/gpu/kernels/attention_problem.h"

namespace tonic::gpu {

// For head dimensions that are a multiple of eight, up to 128, in f16 too. The scale is positive.
void add_mma_attention(Steps& steps, const Device& device, const AttentionProblem& problem);

// For head dimensions 64 and 128.
Kernel prepare_decode_attention(const Device& device, const Attention& op);
void add_wgmma_attention(Steps& steps, const Device& device, const AttentionProblem& problem);
void add_wgmma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem);

// One multiprocessor takes too long over more logits than this. The vocabulary alone picks the kernel, since
// top-p's sums depend on it.
constexpr int64_t kMostLogitsInBlock = 1 << 15;

Kernel prepare_cluster_sample(const Device& device, const Sample& op);
Kernel prepare_cluster_sample(const Device& device, const TopTokens& op);

}  // namespace tonic::gpu
