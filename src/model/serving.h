#pragma once

// The decoder with the head that chooses tokens. It takes their log-probabilities from the same ops as the
// heads of passes.h, which is why the server's equal the trainer's.

#include "model/batch.h"
#include "model/drafter/serving.h"
#include "model/kv_cache.h"
#include "model/model.h"
#include "program/program.h"

namespace tonic {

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

// The inputs of AdjustLogits, for up to `outputs` outputs that have up to `edits` edits between them.
struct LogitAdjustments {
  Tensor controls;
  Tensor edits;
  Tensor masks;

  static LogitAdjustments in(Pool& pool, int64_t vocabulary, int64_t outputs, int64_t edits);
};

// Extends the cache by the batch. A head with no rows, for the middle of a long prompt, yields nothing else.
// Adjustments affect which tokens are chosen, and never the log-probabilities.
Program serving_program(const Model& model, const BatchInputs& batch, const KvCache& cache,
                        const SamplingHead& head, const LogitAdjustments* adjustments = nullptr,
                        const DrafterState* drafter = nullptr);

}  // namespace tonic
