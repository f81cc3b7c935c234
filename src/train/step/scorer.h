#pragma once

#include <span>
#include <vector>

#include "program/executable.h"
#include "train/step/loss_batch.h"

namespace tonic {

struct Score {
  int64_t targets = 0;
  double nats = 0;

  double loss() const { return nats / static_cast<double>(targets); }

  void operator+=(const Score& other) {
    targets += other.targets;
    nats += other.nats;
  }
};

// For each of some excerpts, a value for each of its trained targets.
template <class Value>
using PerTarget = std::vector<std::vector<Value>>;

// Shares a pass's scores out among its excerpts.
void append_by_excerpt(std::span<const TargetScore> found, std::span<const Excerpt> excerpts,
                       PerTarget<TargetScore>& scores);

Score total_score(const PerTarget<TargetScore>& scores);

// Log-probabilities of excerpts, from the trainer's forward pass.
class Scorer {
 public:
  // A batch has `rows` tokens.
  Scorer(Pool& pool, const Model& model, int64_t rows, const LossHead& head = {},
         const PromptSharing& sharing = {});

  const LossBatch& batch() const { return batch_; }

  // The caller gives them an arena.
  Executable& executable() { return executable_; }
  Executable* teacher_pass() { return batch_.teacher_pass(); }

  // Counts the targets that are trained, and appends a log-probability for each of all to `logprobs`, if
  // given. No excerpt is longer than a batch, and no prompts are shared.
  Score score(std::span<const Excerpt> excerpts, std::vector<float>* logprobs = nullptr);

  // One run of the program, even on no excerpts. They fit in a batch.
  std::vector<TargetScore> score_targets(std::span<const Excerpt> batch);

 private:
  Score score_batch(std::span<const Excerpt> batch, std::vector<float>* logprobs);

  Backend& backend_;
  LossBatch batch_;
  Executable executable_;
};

// A scorer with memory of its own, for a model that is on its device.
struct AllocatedScorer {
  AllocatedScorer(const Model& model, int64_t rows);

  Pool pool;
  Scorer scorer;
  DeviceMemory arena;
};

}  // namespace tonic
