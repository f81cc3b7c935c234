#pragma once

// A drafter's two programs in serving. It follows every step of its target, to keep a cache of its own up to
// date, and it drafts in steps of its own. It draws with the target's noise, so the two agree as often as
// their distributions do.
//
// The drafter is a model with a DrafterSpec, or any smaller model with the same tokens.

#include <span>
#include <vector>

#include "model/decoder.h"

namespace tonic {

struct DrafterState {
  const Model& model;
  const KvCache& cache;

  // For EAGLE and MTP: the features at the row of each output of the target's last step.
  Tensor features;

  // Optional i32 [the target's vocabulary, 1]: each token's place among the drafter's logits, or negative.
  Tensor logit_columns;
};

// Comes after the target's own ops for a batch, sampling included.
void emit_following(Program& program, const DrafterState& drafter, const Model& target,
                    const BatchInputs& batch, const Taps& taps, const Tensor& output_rows);

// For `drafts` drafts of each of some sequences. Whatever has a row for each draft lists all the sequences'
// first drafts, then their second, and so on.
struct DraftInputs {
  int64_t drafts;

  // A block drafter has one, of blocks. The others have one for each draft, and take their tokens from the
  // draft before.
  std::vector<BatchInputs> passes;

  Tensor controls;    // SamplingControls records, for each draft.
  Tensor newest;      // i32 [sequences, 1]: each one's newest token.
  Tensor block_rows;  // The row of the blocks that predicts each draft.
  Tensor
      source_rows;  // For each sequence: its row of `features`, or a smaller model's last in the first pass.

  Tensor order;  // Picks the drafts a sequence at a time,
  Tensor out;    // into this.
};

Program drafting_program(const DrafterState& drafter, const Model& target, const DraftInputs& inputs);

}  // namespace tonic
