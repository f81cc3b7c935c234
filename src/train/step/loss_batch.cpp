#include "train/step/loss_batch.h"

namespace tonic {

LossBatch::LossBatch(Pool& pool, const Model& model, int64_t rows, const LossHead& head,
                     const PromptSharing& sharing)
    : backend_(model.backend()), batch_(pool, rows, Batch::Extras::of(model.spec())), head_(head) {
  if (sharing.any()) shared_.emplace(pool, model, rows, sharing);
  head_.targets = pool.add(DType::i32, rows, 1);
  head_.logprobs = pool.add(DType::f32, rows, 1);
  // A CPU's products are at full speed on far fewer rows than a GPU's, so its logits need less memory.
  if (backend_.info().is_host) head_.chunk_logits = int64_t{1} << 26;

  const Model* teacher = head.teacher.model;
  if (head.temperature != 1 || teacher != nullptr) head_.own_logprobs = pool.add(DType::f32, rows, 1);
  if (teacher == nullptr) return;
  teacher_batch_ = std::make_unique<LossBatch>(pool, *teacher, rows);
  head_.teacher.hidden = pool.add(teacher->format().activations, rows, teacher->spec().hidden);
  const BatchInputs inputs = teacher_batch_->inputs();
  if (model.spec().drafter) head_.blocks = blocks_.emplace(pool, model, rows).inputs();
  teacher_pass_.emplace(
      backend_, blocks_ ? target_states_program(model, *teacher, inputs, head_.blocks, head_.teacher.hidden)
                        : hidden_state_program(*teacher, inputs, head_.teacher.hidden));
}

BatchInputs LossBatch::inputs() const {
  return shared_ ? shared_->completing(batch_.inputs(rows())) : batch_.inputs(rows());
}

std::span<const Excerpt> LossBatch::first_batch(std::span<const Excerpt> excerpts) const {
  return shared_ ? shared_->first_batch(excerpts) : tonic::first_batch(excerpts, rows());
}

void LossBatch::upload(std::span<const Excerpt> excerpts) {
  const std::vector<int64_t> borrowed =
      shared_ ? shared_->upload(excerpts) : std::vector<int64_t>(excerpts.size());
  pieces_.clear();
  targets_.clear();
  for (size_t index = 0; index < excerpts.size(); ++index) {
    const Excerpt own = excerpts[index].slice(borrowed[index], excerpts[index].size() - borrowed[index]);
    pieces_.push_back({.tokens = own.tokens, .first_position = static_cast<int32_t>(borrowed[index])});
    targets_.insert(targets_.end(), own.targets.begin(), own.targets.end());
  }
  batch_.upload(backend_, pieces_, rows());
  targets_.resize(rows(), kNoTarget);
  if (blocks_) blocks_->upload(pieces_, targets_);
  backend_.upload(head_.targets, targets_.data());
  if (!teacher_pass_) return;
  teacher_batch_->upload(excerpts);
  teacher_pass_->run();
}

void LossBatch::upload_weights(const Tensor& column, std::span<const float> weights) const {
  std::vector<float> spread(rows());
  for (int64_t row = 0, next = 0; row < rows(); ++row) {
    if (targets_[row] != kNoTarget) spread[row] = weights[next++];
  }
  backend_.upload(column, spread.data());
}

std::vector<TargetScore> LossBatch::download_scores() const {
  std::vector<float> scores(rows());
  backend_.download(head_.logprobs, scores.data());
  std::vector<float> logprobs = scores;
  if (head_.own_logprobs) backend_.download(head_.own_logprobs, logprobs.data());
  std::vector<TargetScore> trained;
  for (int64_t row = 0; row < rows(); ++row) {
    if (targets_[row] != kNoTarget) trained.push_back({scores[row], logprobs[row]});
  }
  return trained;
}

}  // namespace tonic
