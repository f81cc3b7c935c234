#pragma once

// A DeltaNet on a GPU is three stages, and its gradient the same three backwards:
//
//   inputs    the convolution, the norms on queries and keys, and the gates    inputs.cu
//   rule      the recurrence                                                   a DeltaRule
//   outputs   the gated norm                                                   outputs.cu
//
// Only the rule has a form for matrix cores.

#include <functional>
#include <string_view>

#include "backend/gpu/device.h"
#include "backend/gpu/steps.h"

namespace tonic::gpu {

constexpr int kMaxKeyDim = 128;
constexpr int kMaxValueDim = 256;

// An op, and what its stages hand to one another. A tensor has a row for each token unless it is staged: then
// it also has rows for the positions that a span repeats, as SequenceSpan::staged_row_of() says.
struct DeltaProblem {
  DeltaNet op;
  Tensor qkv;    // Staged, by channel.
  Tensor gates;  // Staged f32: each head's ln(decay) and strength.
  Tensor mixed;  // S^T q

  // Only for a gradient.
  DeltaNetGrad grad{};
  Tensor updates;
  Tensor d_mixed;
  Tensor d_values;
  Tensor d_keys;   // Each value head's d_q and d_k.
  Tensor d_gates;  // f32: each head's gradient of ln(decay), and d_v . update.

  // For a kernel whose blocks go through the spans or the chunks. Without states the lists may be as long as
  // the batch, but seldom are.
  int64_t span_blocks() const { return std::min<int64_t>(op.spans.rows, op.states ? kTallestGrid : 32); }
  int64_t chunk_blocks() const {
    return std::min({op.chunks.rows, span_blocks() + op.projected.rows / SequenceSpan::kChunk, kTallestGrid});
  }

  static constexpr int64_t kTallestGrid = 65535;
};

struct DeltaRule {
  std::string_view name;

  // Adds the steps from `qkv` and `gates` to `mixed`, and calls add_outputs(). For a gradient it goes on from
  // `d_mixed` to the last three tensors.
  void (*add)(Steps& steps, const Device& device, const DeltaProblem& problem,
              const std::function<void()>& add_outputs);
};

Kernel prepare(const Device& device, const DeltaNet& op, const DeltaRule& rule);
Kernel prepare(const Device& device, const DeltaNetGrad& op, const DeltaRule& rule);

// The stages.
void add_delta_inputs(Steps& steps, const Device& device, const DeltaProblem& problem);
void add_delta_inputs_grad(Steps& steps, const Device& device, const DeltaProblem& problem);
void add_delta_outputs(Steps& steps, const Device& device, const DeltaProblem& problem);
void add_delta_outputs_grad(Steps& steps, const Device& device, const DeltaProblem& problem);

// A token at a time, for any shape and dtype.
void add_recurrent_rule(Steps& steps, const Device& device, const DeltaProblem& problem,
                        const std::function<void()>& add_outputs);

}  // namespace tonic::gpu
