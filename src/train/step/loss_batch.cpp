#include "train/step/loss_batch.h"

namespace tonic {

LossBatch::LossBatch(Pool& pool, const Model& model, int64_t rows)
    : backend_(model.backend()),
      batch_(pool, rows, Batch::Extras::of(model.spec())),
      head_{.targets = pool.add(DType::i32, rows, 1), .logprobs = pool.add(DType::f32, rows, 1)} {
  // A CPU's products are at full speed on far fewer rows than a GPU's, so its logits need less memory.
  if (backend_.info().is_host) head_.chunk_logits = int64_t{1} << 26;
}

void LossBatch::upload(std::span<const Excerpt> excerpts) {
  pieces_.clear();
  targets_.clear();
  for (const Excerpt& excerpt : excerpts) {
    pieces_.push_back({.tokens = excerpt.tokens});
    targets_.insert(targets_.end(), excerpt.targets.begin(), excerpt.targets.end());
  }
  batch_.upload(backend_, pieces_, rows());
  targets_.resize(rows(), kNoTarget);
  backend_.upload(head_.targets, targets_.data());
}

}  // namespace tonic
