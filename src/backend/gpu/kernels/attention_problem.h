#pragma once

// The model's attention ops and the library's, and their gradients, in the one form that kernels take.

#include "backend/gpu/device.h"
#include "backend/gpu/steps.h"

namespace tonic::gpu {

// Wider heads than this have only the general kernels.
constexpr int kWidestHead = 512;

// Queries, keys or values. The layout is always given.
struct HeadTensor {
  Tensor tensor;
  HeadLayout layout;
  int64_t rows = 0;
  int32_t heads = 0;
  int32_t dim = 0;
};

// Positions count a sequence's keys from zero, and its last query has the last key's. The rest is as in
// Attention and Attend.
struct AttentionProblem {
  HeadTensor q;
  HeadTensor k;  // With a cache, there are no k and v.
  HeadTensor v;  // The rows of hidden keys are zero in both.
  Tensor cache;
  Tensor page_table;
  Tensor key_mask;
  Tensor sinks;
  Tensor out;
  Tensor log_sums;

  // Listed tiles serve queries and keys alike. Without them, the sequences are all of one size.
  Tensor tiles;
  Tensor tile_count;
  int64_t sequences = 0;
  bool is_decoding = false;
  bool skips_single_rows = false;  // With a cache those tiles are listed last, and may be another kernel's.

  Heads heads;
  float scale;
  bool causal = true;
  int32_t window = 0;

  // For a gradient. The rows of d_q, d_k and d_v may be wider than their heads.
  HeadTensor d_out;
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  Tensor statistics;  // QueryStatistic records, as [query heads, queries].

  bool is_gradient() const { return static_cast<bool>(d_q); }
};

AttentionProblem problem_of(const Attention& op);

// These add to `steps` whatever must come before the attention kernels.
inline AttentionProblem problem_of(Steps&, const Device&, const Attention& op) { return problem_of(op); }
AttentionProblem problem_of(Steps& steps, const Device& device, const AttentionGrad& op);
AttentionProblem problem_of(Steps& steps, const Device& device, const Attend& op);
AttentionProblem problem_of(Steps& steps, const Device& device, const AttendGrad& op);

// Fills a gradient's statistics, for kernels that do not find them on their way.
void add_query_statistics(Steps& steps, const Device& device, const AttentionProblem& problem);

// Without tensor cores: the output or the gradient of any problem.
void add_general_attention(Steps& steps, const Device& device, const AttentionProblem& problem);

}  // namespace tonic::gpu
