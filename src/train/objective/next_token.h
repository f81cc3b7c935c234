#pragma once

#include "train/objective/objective.h"

namespace tonic {

// Fine-tuning takes rows of at least this many tokens, if they fit.
constexpr int64_t kFineTuningRow = 1024;

// Pretraining, supervised fine-tuning and distillation on data: packed rows, whose targets all weigh the
// same.
std::unique_ptr<Objective> next_token_objective(TrainingJob& job, DataParallel& replicas);

}  // namespace tonic
