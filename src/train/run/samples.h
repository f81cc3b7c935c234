#pragma once

#include <span>
#include <vector>

#include "train/report/progress.h"
#include "train/report/step_record.h"
#include "train/run/data_parallel.h"

namespace tonic {

// Text from a model in training, so that a person can judge it as it goes. The random draws are the same each
// time, so samples differ only by what the model has learned.
class Samples {
 public:
  static constexpr size_t kMost = 4;

  // Both outlive it, and the trainers have been planned. It starts with any prompt that the user has given.
  Samples(const TrainingJob& job, DataParallel& replicas, bool has_chats);

  bool has_prompts() const { return !prompts_.empty(); }

  // Unless it has enough, takes a prompt from the first of the excerpts that has a suitable start: a few
  // words of text, or a chat up to its first answer.
  void offer(std::span<const Excerpt> excerpts);

  // Continues each prompt with the inference engine, on the model's own weights.
  void draw(StepRecord& record, Progress& progress);

  static void note_first(const StepRecord& record, Progress& progress);

 private:
  const TrainingJob& job_;
  DataParallel& replicas_;
  std::vector<std::vector<int32_t>> prompts_;
};

}  // namespace tonic
