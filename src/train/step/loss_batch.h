#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "data/excerpt.h"
#include "model/passes.h"
#include "program/executable.h"
#include "train/step/shared_prompts.h"

namespace tonic {

// What a pass finds for one trained target.
struct TargetScore {
  float score;    // What training raises: see LossHead::logprobs.
  float logprob;  // The model's own, as the engine reports it.
};

// Excerpts on the device, end to end: the decoder's inputs, and the targets and results of the loss.
class LossBatch {
 public:
  // `head` has the loss's settings, and gets its tensors here. No prompts are shared under a teacher.
  LossBatch(Pool& pool, const Model& model, int64_t rows, const LossHead& head = {},
            const PromptSharing& sharing = {});

  int64_t rows() const { return head_.targets.rows; }
  BatchInputs inputs() const;
  const LossHead& head() const { return head_; }

  // Null without a teacher. The caller gives it an arena.
  Executable* teacher_pass() { return teacher_pass_ ? &*teacher_pass_ : nullptr; }

  // As many of the first excerpts as it holds.
  std::span<const Excerpt> first_batch(std::span<const Excerpt> excerpts) const;

  // Rows past the excerpts have no target. Any teacher's decoder runs on them now.
  void upload(std::span<const Excerpt> excerpts);

  // Spreads a weight for each trained target over `column`, which has a value for each row.
  void upload_weights(const Tensor& column, std::span<const float> weights) const;

  // Waits for a pass over this batch.
  std::vector<TargetScore> download_scores() const;

 private:
  Backend& backend_;
  Batch batch_;
  LossHead head_;
  std::optional<SharedPrompts> shared_;
  std::optional<BlockBatch> blocks_;
  std::unique_ptr<LossBatch> teacher_batch_;
  std::optional<Executable> teacher_pass_;
  std::vector<Piece> pieces_;
  std::vector<int32_t> targets_;
};

}  // namespace tonic
