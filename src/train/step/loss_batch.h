#pragma once

#include <span>
#include <vector>

#include "data/excerpt.h"
#include "model/passes.h"

namespace tonic {

// Excerpts on the device, end to end: the decoder's inputs, and the targets and results of the loss.
class LossBatch {
 public:
  LossBatch(Pool& pool, const Model& model, int64_t rows);

  int64_t rows() const { return head_.targets.rows; }
  BatchInputs inputs() const { return batch_.inputs(rows()); }
  const LossHead& head() const { return head_; }

  // Rows past the excerpts have no target.
  void upload(std::span<const Excerpt> excerpts);

 private:
  Backend& backend_;
  Batch batch_;
  LossHead head_;
  std::vector<Piece> pieces_;
  std::vector<int32_t> targets_;
};

}  // namespace tonic
