#pragma once

// The kernels for attention, DeltaNets and sampling. Whether an op goes to a family of them depends on dtypes
// and widths alone, and the kernels of one family give the same bits.

#include "backend/gpu/delta_net/problem.h"
#include "backend/gpu/kernels/attention_problem.h"

namespace tonic::gpu {

// On any card, for heads of up to kWidestHead that are a multiple of 16 bytes, in f16 too. The scale is
// positive.
Kernel prepare_mma_decoding(const Device& device, const Attention& op);
void add_mma_attention(Steps& steps, const Device& device, const AttentionProblem& problem);
void add_mma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem);

// A DeltaRule on any card's tensor cores.
bool suits_chunked_rule(const DeltaNet& op);
void add_chunked_rule(Steps& steps, const Device& device, const DeltaProblem& problem,
                      const std::function<void()>& add_outputs);

// The rest are only for a Hopper. These take head dimensions that are multiples of 16.
Kernel prepare_wgmma_decoding(const Device& device, const Attention& op);
void add_wgmma_attention(Steps& steps, const Device& device, const AttentionProblem& problem);
void add_wgmma_attention_grad(Steps& steps, const Device& device, const AttentionProblem& problem);

// One multiprocessor takes too long over more logits than this. The vocabulary alone picks the kernel, since
// top-p's sums depend on it.
constexpr int64_t kMostLogitsInBlock = 1 << 15;

Kernel prepare_cluster_sample(const Device& device, const Sample& op);
Kernel prepare_cluster_sample(const Device& device, const TopTokens& op);

}  // namespace tonic::gpu
