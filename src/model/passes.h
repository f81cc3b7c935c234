#pragma once

// The decoder with each of its heads. All three take a token's log-probability from the same ops, which is
// why the server's equal the trainer's.

#include <span>

#include "model/batch.h"
#include "model/kv_cache.h"
#include "model/model.h"
#include "program/backward.h"

namespace tonic {

struct LossHead {
  Tensor targets;   // i32 [rows, 1]; negative where a row has none.
  Tensor logprobs;  // wide [rows, 1]: each target's, or zero.

  // The logits of the whole batch never exist at once: rows are taken in chunks of at most this many logits.
  int64_t chunk_logits = int64_t{1} << 29;
};

Program scoring_program(const Model& model, const BatchInputs& batch, const LossHead& head);

// Also adds the gradient of (any balancing loss - logprob) x scale, over the targets, to `gradients`, which
// has a wide tensor for each parameter. `scale` is wide [1, 1].
Program gradient_program(const Model& model, const BatchInputs& batch, const LossHead& head,
                         const Tensor& scale, std::span<const Tensor> gradients, Recompute recompute);

// The tensors of Sample and TopTokens, with a row for each output.
struct SamplingHead {
  Tensor rows;  // i32 [outputs, 1]: the batch row whose logits each output takes.
  Tensor controls;
  Tensor tokens;
  Tensor logprobs;
  Tensor top_tokens;
  Tensor top_logprobs;

  // Declares the tensors for up to `outputs` outputs.
  static SamplingHead in(Pool& pool, const Model& model, int64_t outputs);

  SamplingHead first(int64_t outputs) const;
};

// Extends the cache by the batch. A head with no rows, for the middle of a long prompt, yields nothing else.
Program serving_program(const Model& model, const BatchInputs& batch, const KvCache& cache,
                        const SamplingHead& head);

}  // namespace tonic
